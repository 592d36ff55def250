"""A dialogue on each line, with __eou__ (end of utterance) after each turn, as in DailyDialog."""

import logging
import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.text.message import Message

log = logging.getLogger(__name__)

EOU = "__eou__"
_LABELS = re.compile(rf"(?<={EOU}) *+(?:\t|[,;]\d+[,;])[\d\s,;]*+$")  # XDailyDialog's topic, acts and emotions


def without_labels(line: str) -> str:
    return _LABELS.sub("", line).strip()


def recognises(file: DialogueFile) -> bool:
    """At least half of the lines have the delimiter."""
    return 2 * sum(EOU in line.text for line in file.opening) >= len(file.opening)


def read(file: DialogueFile) -> Iterator[Message]:
    for delimiter in "__eot__", "[SEP]", "\t":  # of other formats
        if line := next((line for line in file.opening if delimiter in without_labels(line.text)), None):
            log.warning("%s: %r means nothing in this format, and is read as part of the text.", line.source, delimiter)
    if not without_labels((first := file.opening[0]).text).endswith(EOU):
        log.warning("%s: reading each line as one dialogue. If it has columns, tabs must part them.", first.source)

    def parse(line: Line) -> list[Message]:
        if EOU not in line.text:
            raise ValueError(f"there is no {EOU} in this line. Each line must be one whole dialogue")
        return [utterance(text, line) for text in without_labels(line.text).removesuffix(EOU).split(EOU)]

    return threads_of_dialogues(file.each(file.lines(), parse))
