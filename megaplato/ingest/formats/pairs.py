"""The pairs of PLATO and LCCC, with no header: a context, a tab and a response, perhaps after knowledge and a tab."""

import logging
import re
from collections.abc import Iterator
from itertools import islice

from megaplato.errors import UserError
from megaplato.ingest.containers.delimited import rows
from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_pairs
from megaplato.ingest.formats.end_tokens import without_end_tokens
from megaplato.ingest.formats.eou import EOU, last_columns, without_labels
from megaplato.ingest.formats.guessing import holds_labels
from megaplato.ingest.formats.knover import pair
from megaplato.ingest.formats.lccc import unspaced_if_lccc
from megaplato.text.chinese import han_count
from megaplato.text.message import Message

log = logging.getLogger(__name__)

_WORD = re.compile(r"[A-Za-z_]{2,}")
_SPOKEN = re.compile(r"(?i)\b(?:i|you|we|what|how|why|who|where|hi|hello)\b|[你我吗呢]")  # as no name or label is
_ENDS_SENTENCE = re.compile(r"[^\W\d_] ?[.!?。！？]+\"?\s*$")


def recognises(file: DialogueFile) -> bool:
    """Returns whether half of the lines have columns, and something shows that those are dialogue and not labels."""
    texts = [line.text for line in file.opening]
    tabbed = [_unpadded(text) for text in texts if "\t" in text.strip() and not without_labels(text).endswith(EOU)]
    if 2 * len(tabbed) < len(texts):
        return False
    # After a last __eou__, only speech is a response. `eou.py` sees to labels, and to what may be either.
    columns = last_columns(file)
    if 2 * len(columns) >= len(texts) and not _are_replies(columns):
        return False
    if any(EOU in text or "[SEP]" in text for text in texts):
        return True
    return len(tabbed[0]) == 2 and all(map(holds_sentences, zip(*tabbed, strict=False)))


def _are_replies(columns: list[str]) -> bool:
    cells = [cell.rpartition("\t")[2] for cell in columns]
    return not holds_labels(cells) and 2 * sum(map(_is_sentence, cells)) > len(cells)


def _is_sentence(cell: str) -> bool:
    return bool(_ENDS_SENTENCE.search(cell[-9:])) or cell.count(" ") > 3 or han_count(cell) > 5


def _unpadded(text: str) -> list[str]:
    """Returns a line's cells, without the empty ones that a spreadsheet adds at its end."""
    return text.rstrip().split("\t")


def holds_sentences(column: tuple[str, ...]) -> bool:
    """Returns whether most cells are speech. Labels may have several words too, but repeat, and have no full stop."""
    ended = [cell for cell in column if _ENDS_SENTENCE.search(cell[-9:]) or cell.count(" ") > 3 or _SPOKEN.search(cell)]
    others = {cell for cell in column if " " in cell or han_count(cell) > 3} - set(ended)
    return 2 * (len(ended) + len(others)) > len(column)


def read(file: DialogueFile) -> Iterator[Message]:
    opening = [record.value for record in rows(file, iter(file.opening), "\t", may_be_raw=True)]
    widths = [_filled(cells) for cells in opening]
    width = max((2, 3), key=widths.count)
    title = next((number for number, found in enumerate(widths) if found > 1), 0)
    if title:
        log.warning("%s: this is taken for a title, so %d line(s) are not read.", file.opening[0].source, title)
    if file.reading.format is None:
        _refuse_stray_columns(file, [cells[:width] for cells in opening if _filled(cells) == width])
    names = ("knowledge", "context", "response")[-width:]

    def parse(record: Record) -> list[Message]:
        if len(record.value) < width or _filled(record.value) > width:
            raise ValueError(
                f"this line has {len(record.value)} tab-separated column(s). Every line must be context and response, "
                "or every line knowledge, context and response"
            )
        return pair(file, dict(zip(names, record.value, strict=False)), record)

    records = islice(rows(file, file.lines(blank=True), "\t", may_be_raw=True), title, None)
    messages = threads_of_pairs(without_end_tokens(file, file.each(records, parse)))
    return unspaced_if_lccc(messages, file.reading.format, (line.text for line in file.opening))


def _filled(cells: list[str]) -> int:
    """Returns how many cells there are, up to the last that is not empty."""
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _refuse_stray_columns(file: DialogueFile, opening: list[list[str]]) -> None:
    """Refuses a column of labels or numbers, which would be trained on as dialogue, and other doubtful layouts."""
    for number, cells in enumerate(zip(*opening, strict=True), 1):
        is_constant = number == len(opening[0]) and len(cells) > 2 and len({*cells}) == 1
        is_wordless = not any(character.isalpha() for cell in cells for character in cell)
        if is_constant or (is_wordless and (number > 1 or any(cells))):  # knowledge may be empty
            raise UserError(
                f"{file.opening[0].source}: column {number} is not dialogue: it holds {cells[0][:40]!r} and the like. "
                "The columns must be context and response, or knowledge, context and response; or add a header."
            )
    if opening and (doubt := _doubt(opening)):
        raise UserError(
            f"{file.opening[0].source}: {doubt}. If the columns are context and response, perhaps after knowledge, "
            "give --format pairs. If not, name them with a header and --column."
        )


def _doubt(opening: list[list[str]]) -> str | None:
    responses = [cells[-1].strip() for cells in opening]
    has_turns = any(EOU in cells[-2] or "[SEP]" in cells[-2] for cells in opening)
    if holds_labels(responses) or (has_turns and all(map(_WORD.fullmatch, responses))):
        return f"the last column may hold labels, such as {responses[0]!r}"
    if len(opening[0]) == 3 and not has_turns:
        return "the middle one of its three columns has no __eou__, so it may be no context"
    if all(_WORD.fullmatch(cell.strip()) for cell in opening[0]):
        return "this line may be a header"
    return None
