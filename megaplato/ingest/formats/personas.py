"""Persona-Chat, as ParlAI's numbered lines or as JSON. Each speaker's persona is the knowledge of their turns."""

import re
from collections.abc import Iterator
from typing import Any

from megaplato.ingest.containers.file import InputFile, Line, Record
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.values import as_knowledge, as_list, as_object, as_text
from megaplato.text.message import Message

_NUMBERED = re.compile(r"(\d{1,9}) (.*)")
_PERSONA = re.compile(r"(your|partner's) persona:(.*)")
_SILENCE = "__SILENCE__"  # stands in for the partner's turn when the other speaks first
_PARTNER, _YOU = "partner", "you"


def is_parlai(file: InputFile) -> bool:
    lines = [found[2] for line in file.opening if (found := _NUMBERED.fullmatch(line.text))]
    is_numbered = file.opening[0].text.startswith("1 ") and len(lines) > 0.9 * len(file.opening)
    has_exchanges = "\n2 " in file.head and all("\t" in line for line in lines)
    return is_numbered and (has_exchanges or any(map(_PERSONA.match, lines)))


def read_parlai(file: InputFile) -> Iterator[Message]:
    return threads_of_dialogues(_parlai_dialogues(file))


def _parlai_dialogues(file: InputFile) -> Iterator[list[Message]]:
    finished: list[list[Message]] = []
    dialogue: list[Message] = []
    personas: dict[str, tuple[str, ...]] = {}

    def parse(line: Line) -> list[Message]:
        if not (numbered := _NUMBERED.fullmatch(line.text)):
            raise ValueError("this line does not begin with its number in the dialogue")
        if numbered[1] == "1":
            finished.extend([dialogue.copy()] if dialogue else [])
            dialogue.clear()
            personas.clear()
        if persona := _PERSONA.fullmatch(numbered[2]):
            owner = _YOU if persona[1] == "your" else _PARTNER
            personas[owner] = personas.get(owner, ()) + as_knowledge(persona[2])
            return []
        return _exchange(numbered[2].split("\t")[:2], personas, line)  # further columns are rewards and candidates

    for messages in file.each(file.lines(), parse):
        yield from finished
        finished.clear()
        dialogue += messages
    yield from filter(None, [*finished, dialogue])


def _exchange(texts: list[Any], personas: dict[str, tuple[str, ...]], origin: Line | Record) -> list[Message]:
    if len(texts) != 2:
        raise ValueError(f"an exchange must be the partner's turn and the reply, and this has {len(texts)} part(s)")
    messages = [
        utterance(as_text("a turn", text), origin, who) for who, text in zip((_PARTNER, _YOU), texts, strict=True)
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
    personas = {_YOU: as_knowledge(fields.get("persona", fields.get("personality")))}
    if "utterances" in fields:  # each repeats the dialogue so far, and has the true reply as its last candidate
        last = as_object("the last of utterances", (as_list("utterances", fields["utterances"]) or [None])[-1])
        turns = as_list("history", last.get("history")) + as_list("candidates", last.get("candidates"))[-1:]
        exchanges = [turns[at : at + 2] for at in range(0, len(turns), 2)]
    else:
        exchanges = [as_list("an exchange", each) for each in as_list("dialogue", fields.get("dialogue"))]
    messages = [message for texts in exchanges for message in _exchange(texts, personas, record)]
    for message in messages:
        message.target = file.chooses(fields)
    return messages
