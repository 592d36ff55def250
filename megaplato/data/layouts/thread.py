"""The layout for whole threads. Attention is causal, and nothing about a turn depends on what is said after it.

    <s> turn </s>    <s> turn </s>    <s> reply </s>

So the samples of one thread begin alike, and training feeds what they share only once (see data/threads/). Here a
reply is laid out alone. Its context is worked out from the root, a turn at a time, by `Context.followed_by`.
Only the role table tells the speakers apart. chat.py has the layout in a chat template.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

from megaplato.config import SampleLayout
from megaplato.data.layouts import plato2
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.data.sample import KNOWLEDGE, RESPONSE, Sample, Turn
from megaplato.text.tokenizers import Tokenizer

delimiters = plato2.delimiters  # which every layout must have

Text = TypeVar("Text")  # a turn's pieces, or the node of a corpus that has them
FRAME = 2  # the tokens that stand round a turn


class Said(NamedTuple, Generic[Text]):
    """A turn as it stands in a context."""

    text: Text
    kept: int  # how many of its pieces are there. They are its last ones
    speaker: Hashable  # which is inferred if the source gives none
    role: int  # numbers the speakers of its context


class Context(NamedTuple, Generic[Text]):
    """The turns that a reply sees, oldest first."""

    turns: tuple[Said[Text], ...] = ()
    tokens: int = 0
    is_cut: bool = False  # whether the newest turn has just pushed something out

    def next_turn(self, text: Text, length: int, speaker: Hashable | None, role: int | None) -> Said[Text]:
        """A reply in this context. A speaker keeps their role, and a new one gets the lowest that is free.

        A `role` from the source only tells speakers apart. With neither, it is by the last speaker but one.
        """
        if speaker is None and role is not None:
            speaker = ("role", role)
        if speaker is None:
            others = (turn.speaker for turn in reversed(self.turns) if turn.speaker != self.turns[-1].speaker)
            speaker = next(others, None)
        for turn in reversed(self.turns):
            if turn.speaker == speaker:
                return Said(text, length, turn.speaker, turn.role)
        taken = {turn.role for turn in self.turns}
        free = next(number for number in count() if number not in taken)
        return Said(text, length, ("unnamed", free) if speaker is None else speaker, free)

    def followed_by(self, turn: Said[Text], layout: SampleLayout) -> "Context[Text]":
        """The context of a reply to `turn`."""
        turns, tokens = (*self.turns, turn), self.tokens + turn.kept + FRAME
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
        room = layout.max_context - tokens - FRAME
        if turn.kept > room:
            turn = turn._replace(kept=max(1, half - tokens - FRAME) if kept else room)
        kept.append(turn)
        tokens += turn.kept + FRAME
        if tokens >= half:
            break
    return Context(tuple(reversed(kept)), tokens, is_cut=True)


def last_pieces(pieces: list[int], kept: int) -> list[int]:
    return pieces[len(pieces) - kept :]


def said_in(context: Context[list[int]], turn: Turn) -> Said[list[int]]:
    return context.next_turn(turn.pieces, len(turn.pieces), turn.speaker, turn.role)


def lay_out(
    history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], layout: SampleLayout, tokenizer: Tokenizer
) -> Sample:
    context: Context[list[int]] = Context()
    for turn in reversed(list(history)):
        context = context.followed_by(said_in(context, turn), layout)
    return sample_of(context.turns, said_in(context, reply), knowledge, layout, tokenizer)


def sample_of(
    turns: Sequence[Said[list[int]]],
    reply: Said[list[int]],
    knowledge: Sequence[list[int]],
    layout: SampleLayout,
    tokenizer: Tokenizer,
) -> Sample:
    """Every turn has the type RESPONSE, since any may be one."""
    opening, closing = tokenizer.opening, tokenizer.closing
    blocks = [([opening, *last_pieces(turn.text, turn.kept), closing], RESPONSE, turn.role) for turn in turns]
    known = knowledge_block(knowledge, layout, tokenizer), KNOWLEDGE, 0
    blocks = [known, *blocks] if layout.knowledge_position == "before_context" else [*blocks, known]
    targets = [*reply.text, closing][: layout.max_response - 1]
    blocks.append(([opening, *targets], RESPONSE, reply.role))
    tokens, types, roles = [], [], []
    for block, token_type, role in blocks:
        tokens += block
        types += [token_type] * len(block)
        roles += [role] * len(block)
    length = len(tokens)
    return Sample(tokens, types, list(range(length)), roles, [0] * length, length - len(targets) - 1, is_causal=True)
