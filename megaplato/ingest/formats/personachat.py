"""Persona-Chat, as ParlAI's numbered lines or as JSON. Each speaker's persona is the knowledge of their turns."""

from typing import Any

from megaplato.ingest.containers.file import InputFile, Line, Record
from megaplato.ingest.formats.dialogues import utterance
from megaplato.ingest.values import as_knowledge, as_list, as_object, as_text
from megaplato.text.message import Message

_SILENCE = "__SILENCE__"  # stands in for the partner's turn when the other speaks first
PARTNER, YOU = "partner", "you"


def exchange(texts: list[Any], personas: dict[str, tuple[str, ...]], origin: Line | Record) -> list[Message]:
    if len(texts) != 2:
        raise ValueError(f"an exchange must be the partner's turn and the reply, and this has {len(texts)} part(s)")
    messages = [
        utterance(as_text("a turn", text), origin, who) for who, text in zip((PARTNER, YOU), texts, strict=True)
    ]
    for message in messages:
        message.knowledge = personas.get(message.speaker or "", ())
    return [message for message in messages if message.text != _SILENCE]


def is_personachat(fields: dict[str, Any]) -> bool:
    exchanges = fields.get("dialogue")
    has_exchanges = isinstance(exchanges, list) and any(isinstance(each, list) for each in exchanges)
    return has_exchanges or fields.keys() >= {"personality", "utterances"}


def personachat(file: InputFile, record: Record) -> list[Message]:
    fields = as_object("each record", record.value)
    personas = {YOU: as_knowledge(fields.get("persona", fields.get("personality")))}
    if "utterances" in fields:  # each repeats the dialogue so far, and has the true reply as its last candidate
        last = as_object("the last of utterances", (as_list("utterances", fields["utterances"]) or [None])[-1])
        turns = as_list("history", last.get("history")) + as_list("candidates", last.get("candidates"))[-1:]
        exchanges = [turns[at : at + 2] for at in range(0, len(turns), 2)]
    else:
        exchanges = [as_list("an exchange", each) for each in as_list("dialogue", fields.get("dialogue"))]
    messages = [message for texts in exchanges for message in exchange(texts, personas, record)]
    for message in messages:
        message.target = file.chooses(fields)
    return messages
