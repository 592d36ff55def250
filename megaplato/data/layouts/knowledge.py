"""Lays out a reply's knowledge as one block: <s> sentence </s> sentence </s>."""

from collections.abc import Sequence

from megaplato.config import SampleLayout
from megaplato.text.tokenizers import Tokenizer


def knowledge_block(knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer) -> list[int]:
    limit = layout.max_knowledge
    if not (limit and knowledge):
        return []
    block = [tokenizer.opening]
    for sentence in reversed(knowledge) if layout.knowledge_order == "reversed" else knowledge:
        block += [*sentence, tokenizer.closing]
    if len(block) <= limit:
        return block
    if layout.knowledge_truncate == "right":
        return [*block[: limit - 1], tokenizer.closing]
    return [tokenizer.opening, *block[1 - limit :]]
