"""A transcript: `Name: text`, with an empty line, a rule or a heading between conversations.

A line with no name continues the turn before it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats import chats
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.values import as_speaker
from megaplato.text.message import Message

# A name of up to four words, perhaps after a time or in bold. The colon is not that of a link or a time.
_NAME = r"#?[^\W\d_][\w.'’#-]{0,24}(?: [\w.'’()#-]{1,24}){0,3}"
LABEL = rf"(?:[\[(]?\d\d?:\d\d(?::\d\d)?[\])]? )?(?:\*\*)?({_NAME})(?:\*\*)? ?(?::(?!//|\d\d)|：)(?:\*\*)?"
_LABEL = re.compile(rf"\s?{LABEL}")
_BREAK = re.compile(
    r"(?i)[-=*_#]{3,}|[-=#* ]{0,40}(?:conversation|dialogue|dialog|chat|scene|session|对话) ?#?\d+[-=*:： ]{0,40}"
)
_TITLE_LINES = 3


def recognises(file: DialogueFile) -> bool:
    """Most lines have names. Unlike the keys of a settings file, those recur, or the user has named a short file."""
    lines = [line.text for line in file.opening if not _BREAK.fullmatch(line.text.strip())]
    names = Counter(found[1] for text in lines if (found := _LABEL.match(text)) and text[found.end() :].strip())
    if len(names) < 2 or not any(map(_LABEL.match, lines[:_TITLE_LINES])):
        return False
    if {as_speaker(name) for name in names} >= {"user", "assistant"}:  # whose answers may have many lines
        return True
    if 2 * names.total() < len(lines):
        return False
    if file.is_named:
        return names.total() > len(names) or not any(name.islower() for name in names)
    return 2 * names.total() >= 3 * len(names) and names.total() > 0.8 * len(lines)


def read(file: DialogueFile) -> Iterator[Message]:
    return threads_of_dialogues(_dialogues(file), file.reading.merge_turns)


def _dialogues(file: DialogueFile) -> Iterator[list[Message]]:
    spacing = _spacing(file)
    dialogue: list[Message] = []
    prompts: tuple[str, ...] = ()
    for passage in file.passages(lambda text: bool(_LABEL.match(text) or _BREAK.fullmatch(text.strip()))):
        label = _LABEL.match(passage.text)
        is_break = bool(_BREAK.fullmatch(passage.text.partition("\n")[0].strip()))
        if label and not is_break:
            for message in file.messages([passage], _parse):
                if message.speaker == "system" and not dialogue:
                    prompts += (message.text,)
                else:
                    message.knowledge = () if message.speaker in chats.ASKS else prompts
                    dialogue.append(message)
        elif not is_break or "\n" in passage.text.strip():
            file.notes.add("passage(s) have no speaker, and are not read", passage.source)
        if dialogue and (is_break or _empty_lines_after(passage.text) > spacing):
            yield dialogue
            dialogue = []
            prompts = ()
    if dialogue:
        yield dialogue


def _parse(passage: Line) -> list[Message]:
    _, name, text = _LABEL.split(passage.text, maxsplit=1)
    message = utterance(text, passage, as_speaker(name))
    message.in_log = True
    return [message] if message.text else []


def _empty_lines_after(text: str) -> int:
    return text.count("\n", len(text.rstrip()))


def _spacing(file: DialogueFile) -> int:
    """How many empty lines there usually are between the turns of a conversation."""
    lines = file.head.split("\n", 5000)[:5000]
    filled = [number for number, text in enumerate(lines) if text.strip()]
    gaps = Counter(below - above - 1 for above, below in pairwise(filled) if _LABEL.match(lines[below]))
    return min((gap for gap, count in gaps.items() if 3 * count >= gaps.total()), default=0)
