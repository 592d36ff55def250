"""Decides whether a table's row is one message, or a context and its response. If it could be either, it is refused.

The names of the columns decide, unless there is one for a text and one for a response. Then the rows do:

| columns                              | is read as                                                   |
| message, response                    | pairs                                                        |
| speaker, message, response           | messages, if speakers take turns in a thread                 |
| speaker, text, prompt, reply         | messages, with notes on them                                 |
| instruction, output, text            | pairs, if the text repeats the output, as Alpaca's does      |
| question, context, answer            | pairs, whose context is a text to answer from, as in Dolly   |
| thread, speaker, context, utterance  | pairs, if the context changes in a thread, unlike a topic    |
"""

import shlex

from megaplato.errors import UserError
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.columns import Columns, candidates, fields_of
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.tables import Row, changes_in_a_thread, thread_count
from megaplato.ingest.options import OF_MESSAGES, OF_PAIRS
from megaplato.ingest.values import flag_of, plain, says_nothing

Kind = tuple[tuple[str, ...], Columns]  # a table's fields, and any column that was settled on the way


def choose_kind(file: DialogueFile, records: Records) -> Kind:
    given = file.reading.columns
    rows = records.rows
    by_names = fields_of(records.names, given, file.reading.needs_replies)
    found = {field: fits[0] for field in (*OF_MESSAGES, *OF_PAIRS) if (fits := candidates(field, records.names))}
    names = {plain(name): name for name in records.names}
    questions = [names[name] for name in ("instruction", "question", "query") if name in names]
    if by_names == OF_PAIRS and "context" in names and len(questions) == 1 and "context" not in given:
        return OF_PAIRS, {"context": questions[0], "knowledge": names["context"]}
    if given.keys() & {"text", "context", "response"} or not found.keys() >= {"text", "response"}:
        return by_names, {}
    found |= {field: given[field] for field in ("speaker", "thread") if given.get(field)}
    text = found["text"]
    response = found["response"]
    speaker = found.get("speaker")
    context = found.get("context")

    if by_names == OF_PAIRS:
        is_topic = "thread" in found and not changes_in_a_thread(rows, found, "context")
        if text == response and speaker and is_topic and thread_count(rows, found) < len(rows):
            raise _two_readings(file, text, context, response)
        return OF_PAIRS, {}
    if "parent" in found or plain(response) in ("target", "utterance") or not _holds_texts(rows, response):
        return OF_MESSAGES, {}
    if context in (None, speaker):  # `user` may name either
        if not speaker:
            return OF_PAIRS, {"context": text}
        if "thread" in found and changes_in_a_thread(rows, found, "speaker"):
            return OF_MESSAGES, {}
        raise _two_readings(file, text, text, response)
    if speaker:
        return OF_MESSAGES, {}
    if _repeats(rows, text, response):
        return OF_PAIRS, {}
    raise _two_readings(file, text, context, response)


def _two_readings(file: DialogueFile, text: str, context: str | None, response: str) -> UserError:
    return UserError(
        f"{file.name} can be read in two ways. If a row is one message, give {_option('text', text)}. If it is a "
        f"question and its answer, give {_option('context', context)} {_option('response', response)}."
    )


def _option(field: str, column: str | None) -> str:
    return f"--column {shlex.quote(f'{field}={column}')}"


def _holds_texts(rows: list[Row], column: str) -> bool:
    """Returns whether most rows have words there, and not a count, a flag or nothing."""
    cells = [cell for row in rows if isinstance(cell := row.get(column), str) and not says_nothing(cell)]
    return 2 * sum(any(map(str.isalpha, cell)) and flag_of(cell) is None for cell in cells) >= len(rows)


def _repeats(rows: list[Row], whole: str, part: str) -> bool:
    return 10 * sum(str(row.get(part)).strip() in str(row.get(whole)) for row in rows) >= 9 * len(rows)
