"""DuConv: a goal, triples of knowledge, and a `conversation` or a `history` and `response`. Its words are spaced."""

from collections.abc import Iterator
from functools import partial

from megaplato.ingest.containers.file import Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, threads_of_pairs, utterance
from megaplato.ingest.values import as_cell_text, as_list, as_object
from megaplato.text.chinese import without_spaces_in_chinese
from megaplato.text.message import Message


def recognises(record: Record) -> bool:
    if not (record.has("goal", "knowledge", "conversation") or record.has("goal", "knowledge", "history")):
        return False
    return isinstance(triples := record.value["knowledge"], list) and any(isinstance(each, list) for each in triples)


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    dialogues = file.each(records, partial(_parse, file))
    return threads_of_dialogues(dialogues) if "conversation" in records.names else threads_of_pairs(dialogues)


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    triples = (as_list("a triple", each) for each in as_list("knowledge", fields.get("knowledge")))
    knowledge = tuple(" ".join(map(_unspaced, triple)) for triple in triples)
    is_whole = "conversation" in fields
    if is_whole:
        turns = as_list("conversation", fields["conversation"])
    else:
        turns = [*as_list("history", fields.get("history")), fields.get("response")]
    messages = [utterance(_unspaced(turn), record, target=False) for turn in turns]
    for message in messages if is_whole else messages[-1:]:
        message.knowledge = knowledge
        message.target = file.chooses(fields)
    return messages


def _unspaced(value: object) -> str:
    return without_spaces_in_chinese(as_cell_text("a text", value))
