"""A dialogue on each line, with __eou__ (end of utterance) after each turn, as in DailyDialog."""

import re
from collections.abc import Iterator

from megaplato.errors import UserError
from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.guessing import holds_labels
from megaplato.text.message import Message

EOU = "__eou__"
_LABELS = re.compile(rf"(?<={EOU}) *+(?:\t|[,;]\d+[,;])[\d\s,;]*+$")  # XDailyDialog's topic, acts and emotions
_QUOTED = re.compile(rf'"((?:[^"]|"")*{EOU}) *"(?=$|[\t,;])')
_LAST_COLUMNS = re.compile(rf"(?<={EOU}) *+[\t,;|]((?:(?!{EOU}).)*)$")
_SEPARATOR = re.compile(r'[;|]|,["A-Za-z]|^\d+,\D|\D,\d+$')  # of columns, as it is not typed in a sentence


def without_labels(line: str) -> str:
    """Returns the line without its labels, and without the quotes that a spreadsheet may have put around it."""
    if line.startswith('"') and (quoted := _QUOTED.match(line)):
        line = quoted[1].replace('""', '"') + line[quoted.end() :].replace('"', "")
    return _LABELS.sub("", line).strip()


def last_columns(file: DialogueFile) -> list[str]:
    """Returns what follows the last __eou__ and a separator, in each of the first lines that has such a column."""
    found = (_LAST_COLUMNS.search(without_labels(line.text)) for line in file.opening)
    return [each[1] for each in found if each]


def recognises(file: DialogueFile) -> bool:
    """Returns whether at least half of the lines have the delimiter."""
    return 2 * sum(EOU in line.text for line in file.opening) >= len(file.opening)


def read(file: DialogueFile) -> Iterator[Message]:
    if not file.reading.format:
        _refuse_other_readings(file)

    def parse(line: Line) -> list[Message]:
        if EOU not in line.text:
            raise ValueError(f"there is no {EOU} in this line. Each line must be one whole dialogue")
        dialogue = without_labels(line.text)
        if not dialogue.endswith(EOU) and (labels := _LAST_COLUMNS.search(dialogue)):
            dialogue = dialogue[: labels.start()]
            file.notes.add_routine(f"line(s) have a label after their last {EOU}, which is not read", line.source)
        return [utterance(text, line) for text in dialogue.removesuffix(EOU).split(EOU)]

    return threads_of_dialogues(file.each(file.lines(), parse))


def _refuse_other_readings(file: DialogueFile) -> None:
    """Stops where the lines have more than turns and labels in them."""
    source = file.opening[0].source
    if (columns := last_columns(file)) and not holds_labels(columns):
        raise UserError(
            f"{source}: {columns[0][:40]!r} follows the last {EOU}. If it is a label, give --format eou. If it is the "
            "reply, a tab must come before it, and give --format pairs."
        )
    texts = [_LAST_COLUMNS.sub("", without_labels(line.text)) for line in file.opening]
    remedy = (
        "If each line is only a dialogue, give --format eou. If it is a context, a tab and a response, give --format "
        "pairs. Other columns need a header"
    )
    for delimiter in "__eot__", "[SEP]", "\t":  # of other formats
        for line, text in zip(file.opening, texts, strict=True):
            if delimiter in text:
                raise UserError(f"{line.source}: {delimiter!r} would become part of the text. {remedy}.")
    for end in 0, -1:
        if all(_SEPARATOR.search(text.split(EOU)[end]) for text in texts):
            raise UserError(f"{source}: a comma, semicolon or bar seems to part columns in every line. {remedy}.")
