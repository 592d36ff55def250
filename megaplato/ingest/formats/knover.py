"""Knover's ways of writing a context and its response: raw, cut into pieces, or as ids."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from megaplato.data.layout import KNOWLEDGE
from megaplato.errors import UserError
from megaplato.ingest.containers.file import InputFile, Line, Record
from megaplato.ingest.formats.dialogues import threads_of_pairs, utterance
from megaplato.ingest.values import as_cell_text, as_role, as_sentences, without_eou
from megaplato.text.message import Message

NUMERICAL = re.compile(r"[\d ]+(;[\d ]+){2,3}")
_ROLE_MARK = "\x01"


def is_tokenized(file: InputFile, contexts: list[Any]) -> bool:
    if file.reading.format:
        return file.reading.format == "knover-tokenized"
    return 2 * sum(str(context).startswith("▁") for context in contexts) > len(contexts)


def pair(file: InputFile, cells: dict[str, Any], record: Record, tokenized: bool = False) -> list[Message]:
    """The context and then the response, which is empty if `cells` have none."""

    def parse(piece: str) -> Message:
        text, marked, suffix = piece.partition(_ROLE_MARK)
        if tokenized:
            text = text.replace(" ", "").replace("▁", " ")
        role = as_role("a role suffix", suffix.strip() or "?") if marked else None
        return utterance(text, record, target=False, role=role)

    turns = as_sentences("the context", cells["context"]) or [""]
    if details := as_cell_text("the input", cells.get("input")).strip():  # of an instruction
        turns[-1] += f"\n{details}"
    context = [parse(turn) for turn in (*filter(None, as_sentences("the history", cells.get("history"))), *turns)]
    if len({message.role is None for message in context}) > 1:
        raise ValueError("some utterances of the context have a role suffix and some have none. Give it to all or none")
    knowledge = [parse(piece) for piece in as_sentences("knowledge", cells.get("knowledge"))]
    if any(sentence.role for sentence in knowledge):
        file.notes.add("record(s) give knowledge a role, which is ignored: it always has role 0", record.source)
    response = as_cell_text("the response", cells.get("response")).strip().removesuffix("__eou__")
    if "__eot__" in str(cells["context"]):
        response = without_eou(response)
    if separator := re.search(r"\[SEP\]|__eou__", response):
        raise ValueError(f"the response has {separator[0]} inside it. It must be one utterance")
    reply = parse(response)
    reply.knowledge, reply.target = tuple(sentence.text for sentence in knowledge if sentence.text), True
    return [*context, reply]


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
