"""A context and its response as Knover writes them, raw or tokenized. Every reader of pairs accepts this.

[SEP] parts the turns of a context. A turn may end with the byte 0x01 and the number of its role.
"""

import re
from typing import Any

from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import utterance
from megaplato.ingest.values import as_cell_text, as_role, as_sentences, without_eou
from megaplato.text.message import Message

_ROLE_DELIMITER = "\x01"


def is_tokenized(file: DialogueFile, contexts: list[Any]) -> bool:
    """Returns whether the texts are SentencePiece's tokens, with spaces between them."""
    if file.reading.format:
        return file.reading.format == "knover-tokenized"
    return 2 * sum(str(context).startswith("▁") for context in contexts) > len(contexts)


def pair(file: DialogueFile, cells: dict[str, Any], record: Record, tokenized: bool = False) -> list[Message]:
    """Returns the context's turns and the response, which is blank if there is none. `cells` are keyed by field."""

    def parse(piece: str) -> Message:
        text, delimiter, suffix = piece.partition(_ROLE_DELIMITER)
        if tokenized:
            text = text.replace(" ", "").replace("▁", " ")
        role = as_role("a role suffix", suffix.strip() or "?") if delimiter else None
        return utterance(text, record, target=False, role=role)

    turns = as_sentences("the context", cells["context"]) or [""]
    if details := as_cell_text("the input", cells.get("input")).strip():  # of an instruction
        turns[-1] += f"\n{details}"
    history = [turn for turn in as_sentences("the history", cells.get("history")) if turn]
    context = [parse(turn) for turn in history + turns]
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
    reply.knowledge = tuple(sentence.text for sentence in knowledge if sentence.text)
    if record.is_typed:  # JSON pads nothing
        for message, cell in (context[-1], cells["context"]), (reply, cells.get("response")):
            if isinstance(cell, str) and cell[:1].isspace() and message.text.startswith(cell.strip()):
                message.text = file.trimmed(cell) + message.text[len(cell.strip()) :]
        if isinstance(prompt := cells.get("knowledge"), str) and reply.knowledge == (prompt.strip(),):
            reply.knowledge = file.as_prompt(prompt)
    reply.target = True
    return [*context, reply]
