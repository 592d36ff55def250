"""The .conv files of Chinese chat corpora: a line E opens a dialogue, and each line `M text` is a turn."""

import re
from collections.abc import Iterator
from itertools import groupby

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.text.chinese import HAN
from megaplato.text.message import Message

_SEGMENTED = re.compile(f"[{HAN}]/[{HAN}]")


def recognises(file: DialogueFile) -> bool:
    marks = [line.text[:2].rstrip() for line in file.opening]
    return "E" in marks and "M" in marks and marks.count("E") + marks.count("M") > 0.9 * len(marks)


def read(file: DialogueFile) -> Iterator[Message]:
    turns = [line.text for line in file.opening if line.text.startswith("M")]
    is_segmented = 2 * sum(bool(_SEGMENTED.search(text)) for text in turns) > len(turns)  # with / between tokens

    def parse(line: Line) -> list[Message]:
        if line.text[:2].rstrip() != "M":
            raise ValueError("this line is neither E nor M and a turn")
        return [utterance(line.text[2:].replace("/", "") if is_segmented else line.text[2:], line)]

    blocks = groupby(file.lines(), key=lambda line: line.text.strip() == "E")
    dialogues = (list(file.messages(lines, parse)) for is_opening, lines in blocks if not is_opening)
    return threads_of_dialogues(filter(None, dialogues))
