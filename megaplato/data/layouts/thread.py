"""The layout for whole threads. Attention is causal, and nothing about a turn depends on what is said after it.

    <s> turn </s>    <s> turn </s>    <s> reply </s>

So the samples of one thread begin alike, and training feeds what they share only once (see data/threads/). Here a
reply is laid out alone. Its context is worked out from the root, a turn at a time, by `Context.followed_by`.
framing.py has what stands round each turn.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count, islice
from typing import Generic, NamedTuple

from megaplato.config import SampleLayout
from megaplato.data.layouts import plato2
from megaplato.data.layouts.framing import Framing, Said, Text, framing_of
from megaplato.data.sample import KNOWLEDGE, RESPONSE, Sample, Turn
from megaplato.text.tokenizers import Tokenizer

delimiters = plato2.delimiters  # which every layout must have


class Context(NamedTuple, Generic[Text]):
    """The turns that a reply sees, oldest first."""

    turns: tuple[Said[Text], ...] = ()
    tokens: int = 0
    is_cut: bool = False  # whether the newest turn has just pushed something out

    def next_turn(self, text: Text, length: int, speaker: Hashable | None, role: int | None, frame: int) -> Said[Text]:
        """A reply in this context. A speaker keeps their role, and a new one gets the lowest that is free.

        A `role` from the source only tells speakers apart. With neither, it is by the last speaker but one.
        """
        name = speaker
        if speaker is None and role is not None:
            speaker = ("role", role)
        if speaker is None:
            others = (turn.speaker for turn in reversed(self.turns) if turn.speaker != self.turns[-1].speaker)
            speaker = next(others, None)
        for turn in reversed(self.turns):
            if turn.speaker == speaker:
                return Said(text, length, turn.speaker, turn.role, name, frame)
        taken = {turn.role for turn in self.turns}
        free = next(number for number in count() if number not in taken)
        return Said(text, length, ("unnamed", free) if speaker is None else speaker, free, name, frame)

    def followed_by(self, turn: Said[Text], layout: SampleLayout) -> "Context[Text]":
        """The context of a reply to `turn`."""
        turns, tokens = (*self.turns, turn), self.tokens + turn.kept + turn.frame
        if tokens <= layout.max_context and len(turns) <= (layout.max_turns or len(turns)):
            return Context(turns, tokens)
        return _newer_half(turns, layout)


def _newer_half(turns: tuple[Said[Text], ...], layout: SampleLayout) -> Context[Text]:
    """The newest turns, until they reach half of either limit. The other half is room for the turns to come.

    A turn that does not fit loses its beginning.
    """
    half = (layout.max_context + 1) // 2
    kept: list[Said[Text]] = []
    tokens = 0
    for turn in islice(reversed(turns), layout.max_turns and (layout.max_turns + 1) // 2):
        room = layout.max_context - tokens - turn.frame
        if turn.kept > room:
            turn = turn._replace(kept=max(1, half - tokens - turn.frame) if kept else room)
        kept.append(turn)
        tokens += turn.kept + turn.frame
        if tokens >= half:
            break
    return Context(tuple(reversed(kept)), tokens, is_cut=True)


def last_pieces(pieces: list[int], kept: int) -> list[int]:
    return pieces[len(pieces) - kept :]


def said_in(context: Context[list[int]], turn: Turn, framing: Framing) -> Said[list[int]]:
    return context.next_turn(turn.pieces, len(turn.pieces), turn.speaker, turn.role, framing.frame(turn.speaker))


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample:
    framing = framing_of(layout, tokenizer)
    context: Context[list[int]] = Context()
    for turn in reversed(list(history)):
        context = context.followed_by(said_in(context, turn, framing), framing.limits)
    return sample_of(context.turns, said_in(context, reply, framing), knowledge, framing)


def sample_of(
    turns: Sequence[Said[list[int]]], reply: Said[list[int]], knowledge: Sequence[list[int]], framing: Framing
) -> Sample:
    """Every turn has the type RESPONSE, since any may be one."""
    *turn_roles, reply_role = framing.roles(turns, reply)
    blocks = [
        ([*framing.header(role, turn.name), *last_pieces(turn.text, turn.kept), *framing.closing], RESPONSE, role)
        for turn, role in zip(turns, turn_roles, strict=True)
    ]
    known = framing.knowledge(knowledge), KNOWLEDGE, 0
    blocks = [known, *blocks] if framing.has_knowledge_first else [*blocks, known]
    targets = [*reply.text, framing.closing[0]][: framing.limits.max_response - 1]
    blocks.append(([*framing.header(reply_role, reply.name), *targets], RESPONSE, reply_role))
    tokens, types, roles = [], [], []
    for block, token_type, role in blocks:
        tokens += block
        types += [token_type] * len(block)
        roles += [role] * len(block)
    length = len(tokens)
    return Sample(tokens, types, list(range(length)), roles, [0] * length, length - len(targets) - 1, is_causal=True)
