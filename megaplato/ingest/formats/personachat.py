"""Persona-Chat as JSON. Each speaker's persona is the knowledge of their turns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from megaplato.ingest.containers.file import Line, Record
from megaplato.ingest.containers.records import Records
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.roles import are_labelled
from megaplato.ingest.values import as_knowledge, as_list, as_object, as_text
from megaplato.text.message import Message

SILENCE = "__SILENCE__"  # stands in for the partner's turn when the other speaks first
PARTNER = "partner"
YOU = "you"

Personas = dict[str, tuple[str, ...]]  # each speaker's sentences


def recognises(record: Record) -> bool:
    exchanges = record.value["dialogue"] if record.has("dialogue") else None
    has_exchanges = isinstance(exchanges, list) and any(isinstance(each, list) for each in exchanges)
    return (has_exchanges and not are_labelled(exchanges)) or (
        record.is_typed and record.has("personality", "utterances")
    )


def read(file: DialogueFile, records: Records) -> Iterator[Message]:
    return threads_of_dialogues(file.each(records, partial(_parse, file)))


def _parse(file: DialogueFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    personas = {YOU: as_knowledge(fields.get("persona", fields.get("personality")))}
    if "utterances" in fields:  # each repeats the dialogue so far, and has the true reply as its last candidate
        utterances = as_list("utterances", fields["utterances"])
        last = as_object("the last of utterances", utterances[-1] if utterances else None)
        turns = as_list("history", last.get("history")) + as_list("candidates", last.get("candidates"))[-1:]
        exchanges = [turns[at : at + 2] for at in range(0, len(turns), 2)]
    else:
        exchanges = [as_list("an exchange", each) for each in as_list("dialogue", fields.get("dialogue"))]
    messages = [message for texts in exchanges for message in exchange(texts, personas, record)]
    for message in messages:
        message.target = file.chooses(fields)
    return messages


def exchange(texts: list[Any], personas: Personas, origin: Line | Record) -> list[Message]:
    """Returns the messages of the partner's turn and the reply to it."""
    if len(texts) != 2:
        raise ValueError(f"an exchange must be the partner's turn and the reply, and this has {len(texts)} part(s)")
    messages = []
    for speaker, text in zip((PARTNER, YOU), texts, strict=True):
        message = utterance(as_text("a turn", text), origin, speaker)
        message.knowledge = personas.get(speaker, ())
        if message.text != SILENCE:
            messages.append(message)
    return messages
