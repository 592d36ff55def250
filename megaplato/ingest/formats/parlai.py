"""Persona-Chat as ParlAI's numbered lines.

The numbers restart at 1 with each dialogue. A line is a sentence of a persona, or a turn, a tab and the reply.
"""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues
from megaplato.ingest.formats.personachat import PARTNER, YOU, Personas, exchange
from megaplato.ingest.values import as_knowledge
from megaplato.text.message import Message

_NUMBERED = re.compile(r"(\d{1,9}) (.*)")
_PERSONA = re.compile(r"(your|partner's) persona:(.*)")


def recognises(file: DialogueFile) -> bool:
    lines = [found[2] for line in file.opening if (found := _NUMBERED.fullmatch(line.text))]
    is_numbered = file.opening[0].text.startswith("1 ") and len(lines) > 0.9 * len(file.opening)
    has_exchanges = "\n2 " in file.head and all("\t" in line for line in lines)
    return is_numbered and (has_exchanges or any(map(_PERSONA.match, lines)))


def read(file: DialogueFile) -> Iterator[Message]:
    return threads_of_dialogues(_dialogues(file))


def _dialogues(file: DialogueFile) -> Iterator[list[Message]]:
    finished: list[list[Message]] = []  # dialogues that a new line 1 has ended, until they are yielded
    dialogue: list[Message] = []
    personas: Personas = {}

    def parse(line: Line) -> list[Message]:
        if not (numbered := _NUMBERED.fullmatch(line.text)):
            raise ValueError("this line does not begin with its number in the dialogue")
        if numbered[1] == "1":
            if dialogue:
                finished.append(dialogue.copy())
            dialogue.clear()
            personas.clear()
        if persona := _PERSONA.fullmatch(numbered[2]):
            owner = YOU if persona[1] == "your" else PARTNER
            personas[owner] = personas.get(owner, ()) + as_knowledge(persona[2])
            return []
        return exchange(numbered[2].split("\t")[:2], personas, line)  # further columns are rewards and candidates

    for messages in file.each(file.lines(), parse):
        yield from finished
        finished.clear()
        dialogue += messages
    yield from finished
    if dialogue:
        yield dialogue
