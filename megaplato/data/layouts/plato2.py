"""The sample style of PLATO-2 and PLATO-XL: three blocks, each with its own opening token and token type.

<s> turn </s> turn </s>    <s> sentence </s> sentence </s>    <s> reply </s>
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.data.layouts.style import SampleStyle
from megaplato.data.sample import CONTEXT, KNOWLEDGE, RESPONSE, Sample, Turn
from megaplato.data.trees import NONE, Indices, climb
from megaplato.text.tokenizers import Tokenizer


class Plato2Style(SampleStyle):
    def lay_out(
        self, history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], tokenizer: Tokenizer
    ) -> Sample | None:
        layout = self.layout
        known = knowledge_block(knowledge, layout, tokenizer)
        # The context may use the room that the knowledge leaves.
        turns = _fitting_turns(history, layout.max_context + layout.max_knowledge - len(known) - 1, layout)
        if not turns:
            return None
        context = [tokenizer.opening]
        context_roles = [0]
        for turn, role in reversed(list(zip(turns, _roles(turns, reply), strict=True))):
            context += [*turn.token_ids, tokenizer.closing]
            context_roles += [role] * (len(turn.token_ids) + 1)
        response = [tokenizer.opening, *reply.token_ids, tokenizer.closing][: layout.max_response]

        blocks = [(context, CONTEXT, context_roles), (known, KNOWLEDGE, [0] * len(known))]
        if layout.knowledge_position == "before_context":
            blocks.reverse()
        blocks.append((response, RESPONSE, [reply.role or 0] * len(response)))
        tokens, types, roles = [], [], []
        for block, token_type, block_roles in blocks:
            tokens += block
            types += [token_type] * len(block)
            roles += block_roles

        prefix = len(tokens) - len(response)
        if layout.position_style == "relative":  # the response counts up from 0, and the prefix down towards it
            positions = [*reversed(range(layout.max_response, layout.max_response + prefix)), *range(len(response))]
        else:
            positions = list(range(len(tokens)))
        return Sample(tokens, types, positions, roles, [0] * len(tokens), prefix)

    def prefix_lengths(self, nodes: np.ndarray, replies: Indices) -> Indices:
        layout = self.layout
        known = np.zeros(len(replies), np.int64)
        if layout.max_knowledge:
            sentences, misfit = climb(
                nodes, nodes["knowledge"][replies], np.full(len(replies), layout.max_knowledge - 1)
            )
            known = np.where(sentences > 0, 1 + sentences, 0)
            known[misfit != NONE] = layout.max_knowledge  # too much knowledge is cut to fill its room
        room = layout.max_context + layout.max_knowledge - known - 1
        context, misfit = climb(nodes, nodes["parent"][replies], room, layout.max_turns)
        if layout.truncate_first_turn:
            is_cut = (misfit != NONE) & (nodes["parent"][misfit] == NONE) & (room - context >= 2)
            context = np.where(is_cut, room, context)
        return np.where(context > 0, 1 + context + known, 0)


def _fitting_turns(history: Iterable[Turn], room: int, layout: SampleLayout) -> list[Turn]:
    """Returns the newest turns that fit whole, newest first. Only the dialogue's very first turn may be cut."""
    older = iter(history)
    turns = []
    for turn in islice(older, layout.max_turns):
        if len(turn.token_ids) + 1 > room:
            if layout.truncate_first_turn and room >= 2 and next(older, None) is None:
                turns.append(turn._replace(token_ids=turn.token_ids[: room - 1]))
            break
        turns.append(turn)
        room -= len(turn.token_ids) + 1
    return turns


def _roles(turns: list[Turn], reply: Turn) -> list[int]:
    """Returns each turn's role id. The responder is 0, and others count up as they appear going back.

    Unnamed speakers are taken to alternate.
    """
    numbers: dict[Hashable, int] = {}
    roles = []
    for distance, turn in enumerate([reply, *turns]):
        speaker = ("unnamed", distance % 2) if turn.speaker is None else turn.speaker
        number = numbers.setdefault(speaker, len(numbers))
        roles.append(number if turn.role is None else turn.role)
    return roles[1:]
