"""DialoGPT's TSV: `turn EOS turn<TAB>reply`. A turn may open with a weight, and 0.0 masks it from the loss."""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.delimited import rows
from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_pairs, utterance
from megaplato.text.message import Message

_EOS = " EOS "
_WEIGHT = re.compile(r"\s*([01]\.\d+)(?:\s|$)")


def recognises(file: DialogueFile) -> bool:
    lines = [cells for cells in map(_cells, _opening(file)) if len(cells) > 1]
    if 2 * len(lines) < len(file.opening):
        return False
    # A few contexts could be about a camera named EOS, but that would not follow the end of a sentence.
    with_turns = [cells[-2] for cells in lines if _EOS in cells[-2]]
    is_between_turns = any(re.search(rf"[.!?。！？]{_EOS}", context) for context in with_turns) or len(with_turns) > 9
    return (5 * len(with_turns) > len(lines) and is_between_turns) or _has_weights(lines)


def read(file: DialogueFile) -> Iterator[Message]:
    has_weights = _has_weights([_cells(row) for row in _opening(file)])

    def parse(row: Record) -> list[Message]:
        cells = _cells(row)
        if len(cells) not in (2, 3):  # Reddit's ids may come first
            raise ValueError("this line is not a context, a tab and a reply")
        turns = [*cells[-2].split(_EOS), cells[-1]]
        if not has_weights:
            return [utterance(turn, row, target=number == len(turns)) for number, turn in enumerate(turns, 1)]
        messages = []
        for turn in turns:
            if not (weight := _WEIGHT.match(turn)):
                raise ValueError("a turn here does not open with its weight, as those of other lines do")
            messages.append(utterance(turn[weight.end() :], row, target=float(weight[1]) > 0))
        return messages

    return threads_of_pairs(file.each(rows(file, file.lines(blank=True), "\t", may_be_raw=True), parse))


def _opening(file: DialogueFile) -> Iterator[Record]:
    return rows(file, iter(file.opening), "\t", may_be_raw=True)


def _cells(row: Record) -> list[str]:
    return [cell for cell in row.value if cell.strip()]


def _has_weights(lines: list[list[str]]) -> bool:
    return 2 * sum(all(map(_WEIGHT.match, cells[-2:])) for cells in lines) >= len(lines)
