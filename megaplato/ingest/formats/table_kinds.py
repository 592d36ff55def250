"""Whether a table's row is one message, or a context and its response. Where it could be either, it is refused."""

import shlex
from typing import Any

from megaplato.errors import UserError
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.columns import OF_MESSAGES, OF_PAIRS, Columns, candidates, fields_of
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.values import is_flag, plain, says_nothing

Row = dict[str, Any]


def choose_kind(file: DialogueFile, records: Records) -> tuple[tuple[str, ...], Columns]:
    """The table's fields, and any column that was settled on the way."""
    given = file.reading.columns
    fields = fields_of(records.names, given, file.reading.needs_replies)
    found = {field: names[0] for field in (*OF_MESSAGES, *OF_PAIRS) if (names := candidates(field, records.names))}
    if given.keys() & {"text", "context", "response"} or "text" not in found or "response" not in found:
        return fields, {}
    text, response, context = found["text"], found["response"], found.get("context")
    has_speaker = "speaker" in given or found.get("speaker") not in (None, context)

    if fields == OF_PAIRS:  # it has a column named context
        if text != response or not has_speaker or not _is_note_on_thread(records.rows, found):
            return fields, {}
    elif "parent" in found or plain(response) in ("target", "utterance") or not _holds_texts(records.rows, response):
        return fields, {}
    elif context in (None, found.get("speaker")):  # message, response
        if not candidates("speaker", records.names):
            return OF_PAIRS, {"context": text}
        context = text
    elif has_speaker:  # beside a speaker's text, a prompt and a reply are notes on it
        return fields, {}
    elif _repeats(records.rows, text, response):  # as Alpaca's text is its other columns in a template
        return OF_PAIRS, {}
    raise UserError(
        f"{file.name} can be read in two ways. If a row is one message, give {_option('text', text)}. If it is a "
        f"question and its answer, give {_option('context', context)} {_option('response', response)}."
    )


def _option(field: str, column: str | None) -> str:
    return f"--column {shlex.quote(f'{field}={column}')}"


def _holds_texts(rows: list[Row], column: str) -> bool:
    """Whether most rows have words there, and not a count, a flag or nothing."""
    cells = [cell for row in rows if isinstance(cell := row.get(column), str) and not says_nothing(cell)]
    return 2 * sum(any(map(str.isalpha, cell)) and not is_flag(cell) for cell in cells) >= len(rows)


def _repeats(rows: list[Row], whole: str, part: str) -> bool:
    return 10 * sum(str(row.get(part)).strip() in str(row.get(whole)) for row in rows) >= 9 * len(rows)


def _is_note_on_thread(rows: list[Row], found: Columns) -> bool:
    """Whether the context stays the same through each thread, as a topic does."""
    if "thread" not in found:
        return False
    contexts = {(str(row.get(found["thread"])), str(row.get(found["context"]))) for row in rows}
    return len(contexts) == len({thread for thread, _ in contexts}) < len(rows)
