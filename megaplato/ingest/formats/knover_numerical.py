"""Knover's samples as token ids."""

import re
from collections.abc import Iterator
from itertools import groupby

from megaplato.data.layout import KNOWLEDGE
from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Line, Record
from megaplato.ingest.formats.dialogues import threads_of_pairs, utterance
from megaplato.ingest.values import as_role
from megaplato.text.message import Message

NUMERICAL = re.compile(r"[\d ]+(;[\d ]+){2,3}")


def read_numerical(file: InputFile) -> Iterator[Message]:
    """The ids become text again, so that any limits and position style can be applied to them."""
    if (tokenizer := file.reading.tokenizer) is None:
        raise UserError(
            f"{file.path} holds token ids, in Knover's numerical format. Name the model that they belong to with "
            "--tokenizer MODEL; `megaplato import knover` makes one."
        )

    def parse(line: Line) -> list[Message]:
        if not NUMERICAL.fullmatch(line.text.strip()):
            raise ValueError("this is not token ids; type ids; position ids, and perhaps; role ids")
        tokens, types, positions, *roles = ([*map(int, part.split())] for part in line.text.split(";"))
        if any(len(row) != len(tokens) for row in (types, positions, *roles)):
            raise ValueError("its lists of ids differ in length")
        if tokens.count(tokenizer.opening) < 2 or max(tokens) >= tokenizer.size:
            raise ValueError("these are not a context and a response in the ids of --tokenizer")
        start = len(tokens) - 1 - tokens[::-1].index(tokenizer.opening)
        marks, record = (tokenizer.opening, tokenizer.closing), Record(line.source, None)
        context, knowledge, reply = [], [], utterance("", record)
        for is_delimiter, run in groupby(range(len(tokens)), key=lambda at: tokens[at] in marks):
            if not is_delimiter:
                places = list(run)
                role = as_role("a role", roles[0][places[0]]) if roles else None
                said = utterance(tokenizer.decode([tokens[at] for at in places]), record, target=False, role=role)
                if places[0] > start:
                    reply = said
                elif types[places[0]] == KNOWLEDGE:
                    knowledge.append(said.text)
                else:
                    context.append(said)
        reply.knowledge, reply.target = tuple(knowledge), True
        return [*context, reply]

    return threads_of_pairs(file.each(file.lines(), parse))
