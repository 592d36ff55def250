"""Text with `__eou__` between utterances: DailyDialog's dialogue a line, or PLATO's context/response pairs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from megaplato.data.message import Message
from megaplato.data.readers.dialogues import threads_of_dialogues, threads_of_pairs, utterance
from megaplato.data.readers.lines import Line

EOU = "__eou__"


def _split(text: str) -> list[str]:
    return [piece.strip() for piece in text.strip().removesuffix(EOU).split(EOU)]


def read_eou_dialogues(lines: Iterable[Line]) -> Iterator[Message]:
    return threads_of_dialogues(map(_dialogue, lines))


def _dialogue(line: Line) -> list[Message]:
    if EOU not in line.text:
        raise line.error(f"there is no {EOU} in this line. Each line must be one whole dialogue.")
    return [utterance(text, line.source) for text in _split(line.text)]


def read_eou_pairs(lines: Iterable[Line]) -> Iterator[Message]:
    return threads_of_pairs(_pairs(lines))


def _pairs(lines: Iterable[Line]) -> Iterator[list[Message]]:
    width = None
    for line in lines:
        columns = line.text.split("\t")
        width = width or len(columns)
        if len(columns) != width or width not in (2, 3):
            raise line.error(
                f"this line has {len(columns)} tab-separated column(s). Every line must be context and response, "
                "or every line knowledge, context and response."
            )
        *knowledge, context, response = map(_split, columns)
        if len(response) > 1:
            raise line.error(f"the response, in the last column, has {EOU} inside it. It must be one utterance.")
        sentences = tuple(sentence for column in knowledge for sentence in column if sentence)
        reply = replace(utterance(response[0], line.source), knowledge=sentences)
        yield [*(utterance(text, line.source, target=False) for text in context), reply]
