"""A turn on each line, with an empty line between dialogues, as in GPT2-chitchat.

Any text has lines and paragraphs, so this is tried last, and much care goes into telling it from prose and code.
"""

import logging
import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from megaplato.errors import UserError
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.guessing import may_be_guessed
from megaplato.ingest.formats.lccc import unspaced_if_lccc
from megaplato.text.message import Message

log = logging.getLogger(__name__)

# Lists, markup, code, columns, settings, links and times.
_NO_SPEECH = re.compile(r"^\s\s|^[-*#>|<\[{]|^\d+[.)] |[\t={}`]|--|://|\d:\d\d|^\S+:( |$)|[,;|]\S+[,;|]|^[\W\d]+$")
_WRAPPED_WIDTH = 55
_QUESTION = re.compile("[?？؟吗呢]")
_QUESTION_SHARE = 0.03  # of the lines


def recognises(file: DialogueFile) -> bool:
    """Returns whether there are several dialogues, most have several lines, and nearly all lines look like speech."""
    if not may_be_guessed(file):
        return False
    lines = file.head.split("\n", 5000)[:5000]
    blocks = [list(block) for is_filled, block in groupby(lines, key=lambda text: bool(text.strip())) if is_filled]
    if len(blocks) < 2 or 4 * sum(len(block) > 1 for block in blocks) < 3 * len(blocks):
        return False
    texts = [text for block in blocks for text in block]
    odd = sum(bool(_NO_SPEECH.search(text[:500])) for text in texts)
    adjacent = [pair for block in blocks for pair in pairwise(block)]
    wrapped = sum(
        len(above) > _WRAPPED_WIDTH and above[-1] not in ".!?" and below[0].islower() for above, below in adjacent
    )
    return 5 * odd <= len(texts) and 4 * wrapped <= len(adjacent)


def read(file: DialogueFile) -> Iterator[Message]:
    if not file.reading.format:
        # Verse and lists have lines and paragraphs too, but hardly any questions.
        questions = sum(bool(_QUESTION.search(line.text)) for line in file.opening)
        if not file.is_named and questions < _QUESTION_SHARE * len(file.opening):
            raise UserError(
                f"{file.name} may be dialogue with a turn on each line, or other text. If it is dialogue, name the "
                "file itself or give --format lines. If not, move it out of the folder."
            )
        log.info("%s: reading each line as a turn, with empty lines between dialogues.", file.name)
    blocks = groupby(file.lines(blank=True), key=lambda line: bool(line.text.strip()))
    dialogues = (
        list(file.messages(block, lambda line: [utterance(line.text, line)])) for filled, block in blocks if filled
    )
    messages = threads_of_dialogues(filter(None, dialogues))
    return unspaced_if_lccc(messages, None, (line.text for line in file.opening))
