"""DialoGPT's TSV: `turn EOS turn<TAB>reply`. A turn may open with a weight, and is not learnt if that is 0.0."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_pairs, utterance
from megaplato.text.message import Message

_EOS = " EOS "
_WEIGHT = re.compile(r"\s*([01]\.\d+) ")


def recognises(file: DialogueFile) -> bool:
    rows = [line.text.split("\t") for line in file.opening if "\t" in line.text]
    if 2 * len(rows) < len(file.opening):
        return False
    return 2 * sum(bool(_WEIGHT.match(row[-1])) for row in rows) > len(rows) or _has_many_turns(rows)


def _has_many_turns(rows: list[list[str]]) -> bool:
    """A few contexts could be about a camera of that name."""
    return 5 * sum(_EOS in row[-2] for row in rows) > len(rows) and not any(_EOS in row[-1] for row in rows)


def read(file: DialogueFile) -> Iterator[Message]:
    has_weights = any(_WEIGHT.match(line.text.rpartition("\t")[2]) for line in file.opening[:3])

    def parse(line: Line) -> list[Message]:
        cells = line.text.split("\t")
        if len(cells) not in (2, 3):  # Reddit's ids may come first
            raise ValueError("this line is not a context, a tab and a reply")
        turns = [*cells[-2].split(_EOS), cells[-1]]
        messages = []
        for number, turn in enumerate(turns, 1):
            if has_weights and (weight := _WEIGHT.match(turn)):
                messages.append(utterance(turn[weight.end() :], line, target=float(weight[1]) > 0))
            else:
                messages.append(utterance(turn, line, target=number == len(turns)))
        return messages

    return threads_of_pairs(file.each(file.lines(), parse))
