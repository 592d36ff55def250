"""Knover's samples as ids. A line has token, type, position and perhaps role ids, with semicolons between the lists.

The ids become text again, so that any limits and position style can be applied to them.
"""

import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from megaplato.data.sample import KNOWLEDGE
from megaplato.errors import UserError
from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_pairs, utterance
from megaplato.ingest.values import as_role
from megaplato.text.message import Message
from megaplato.text.tokenizers import Tokenizer

_LINE = re.compile(r"[\d ]+(;[\d ]+){2,3}")


def recognises(file: DialogueFile) -> bool:
    first = file.opening[0].text.strip()
    return bool(_LINE.fullmatch(first)) and " " in first


def read(file: DialogueFile) -> Iterator[Message]:
    if (tokenizer := file.reading.tokenizer) is None:
        raise UserError(
            f"{file.name} holds token ids, in Knover's numerical format. Name the model that they belong to with "
            "--tokenizer MODEL; `megaplato import knover` makes one."
        )
    return threads_of_pairs(file.each(file.lines(), partial(_parse, tokenizer)))


def _parse(tokenizer: Tokenizer, line: Line) -> list[Message]:
    if not _LINE.fullmatch(line.text.strip()):
        raise ValueError("this is not token ids; type ids; position ids, and perhaps; role ids")
    tokens, types, positions, *roles = (list(map(int, part.split())) for part in line.text.split(";"))
    if any(len(ids) != len(tokens) for ids in (types, positions, *roles)):
        raise ValueError("its lists of ids differ in length")
    openings = [place for place, token in enumerate(tokens) if token == tokenizer.opening]
    if len(openings) < 2 or max(tokens) >= tokenizer.size:
        raise ValueError("these are not a context and a response in the ids of --tokenizer")

    # Each run of ids between delimiters is an utterance. The one after the last opening id is the response.
    delimiters = (tokenizer.opening, tokenizer.closing)
    context: list[Message] = []
    knowledge: list[str] = []
    reply = utterance("", line)
    for is_delimiter, run in groupby(range(len(tokens)), key=lambda place: tokens[place] in delimiters):
        if is_delimiter:
            continue
        places = list(run)
        role = as_role("a role", roles[0][places[0]]) if roles else None
        said = utterance(tokenizer.decode([tokens[place] for place in places]), line, target=False, role=role)
        if places[0] > openings[-1]:
            reply = said
        elif types[places[0]] == KNOWLEDGE:
            knowledge.append(said.text)
        else:
            context.append(said)
    reply.knowledge = tuple(knowledge)
    reply.target = True
    return [*context, reply]
