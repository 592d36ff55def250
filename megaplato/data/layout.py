"""Lays a dialogue out as the model reads it: tokens, with a type, a position and a role for each."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from megaplato.config import SampleLayout
from megaplato.data.tokenizers import Tokenizer

CONTEXT, RESPONSE, KNOWLEDGE = range(3)


class Turn(NamedTuple):
    pieces: list[int]
    speaker: Hashable | None = None
    role: int | None = None  # given by the source; otherwise numbered from the speakers


class Sample(NamedTuple):
    """The last token is only a label. The `prefix` first tokens are context and knowledge."""

    tokens: list[int]
    types: list[int]
    positions: list[int]
    roles: list[int]
    prefix: int


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample | None:
    """`history` runs from the newest turn backwards, and is read only as far as it fits. None if no turn does."""
    known = _knowledge_block(knowledge, layout, tokenizer)
    turns = _fitting_turns(history, layout.max_context + layout.max_knowledge - len(known) - 1, layout)
    if not turns:
        return None
    context, context_roles = [tokenizer.opening], [0]
    for turn, role in reversed(list(zip(turns, _roles(turns, reply), strict=True))):
        context += [*turn.pieces, tokenizer.closing]
        context_roles += [role] * (len(turn.pieces) + 1)
    response = [tokenizer.opening, *reply.pieces, tokenizer.closing][: layout.max_response]

    blocks = [(context, CONTEXT, context_roles), (known, KNOWLEDGE, [0] * len(known))]
    if layout.knowledge_position == "before_context":
        blocks.reverse()
    blocks.append((response, RESPONSE, [reply.role or 0] * len(response)))
    tokens, types, roles = [], [], []
    for block, kind, block_roles in blocks:
        tokens += block
        types += [kind] * len(block)
        roles += block_roles

    prefix = len(tokens) - len(response)
    if layout.position_style == "relative":
        positions = [*range(layout.max_response + prefix - 1, layout.max_response - 1, -1), *range(len(response))]
    else:
        positions = list(range(len(tokens)))
    return Sample(tokens, types, positions, roles, prefix)


def _knowledge_block(knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer) -> list[int]:
    limit = layout.max_knowledge
    if not (limit and knowledge):
        return []
    block = [tokenizer.opening]
    for sentence in reversed(knowledge) if layout.knowledge_order == "reversed" else knowledge:
        block += [*sentence, tokenizer.closing]
    if len(block) <= limit:
        return block
    return block[: limit - 1] + block[-1:] if layout.knowledge_truncate == "right" else block[:1] + block[1 - limit :]


def _fitting_turns(history: Iterable[Turn], room: int, layout: SampleLayout) -> list[Turn]:
    older, turns = iter(history), []
    for turn in islice(older, layout.max_turns):
        if len(turn.pieces) + 1 > room:
            if layout.truncate_first_turn and room >= 2 and next(older, None) is None:
                turns.append(turn._replace(pieces=turn.pieces[: room - 1]))
            break
        turns.append(turn)
        room -= len(turn.pieces) + 1
    return turns


def _roles(turns: list[Turn], reply: Turn) -> list[int]:
    """The responder is 0, and others count up as they appear going back. Unnamed speakers are taken to alternate."""
    numbers: dict[Hashable, int] = {}
    roles = []
    for distance, turn in enumerate([reply, *turns]):
        speaker = ("unnamed", distance % 2) if turn.speaker is None else turn.speaker
        number = numbers.setdefault(speaker, len(numbers))
        roles.append(number if turn.role is None else turn.role)
    return roles[1:]
