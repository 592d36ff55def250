"""The sample style for whole threads. Attention is causal, and nothing about a turn depends on what is said after it.

    <s> turn </s>    <s> turn </s>    <s> reply </s>

So the samples of one thread begin alike, and training processes a shared prefix once (see data/threads/). Here a
reply is laid out alone. Its context is worked out from the root, a turn at a time, by `ThreadContext.followed_by`.
Only the role embedding tells the speakers apart. chat.py has the style that replaces this one in a chat template.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from megaplato.config import ModelConfig, SampleLayout
from megaplato.data.layouts.knowledge import knowledge_block
from megaplato.data.layouts.style import SampleStyle
from megaplato.data.sample import KNOWLEDGE, RESPONSE, Sample, Turn
from megaplato.data.threads.knowledge import cheaper_knowledge_position
from megaplato.text.tokenizers import Tokenizer

if TYPE_CHECKING:  # these modules import the styles
    from megaplato.data.corpus import Corpus
    from megaplato.data.mixture import Mixture
    from megaplato.data.utterances import Utterance

Text = TypeVar("Text")  # a turn's token ids, or the node of a corpus that has them
DELIMITERS = 2  # tokens of each turn: its opening and its closing one
_DEFAULT_ROLES = 16
_DEFAULT_CONTEXT = 896  # tokens
_DEEPEST = 1000  # turns. A corpus's reply that is laid out alone starts no higher than this, to stay quick


class ThreadStyle(SampleStyle):
    is_causal = True
    trains_on_trees = True
    takes_template = True
    keeps_source_roles = False

    def defaults(self, model: ModelConfig, fixed: set[str], corpora: Iterable[Corpus]) -> dict[str, Any]:
        layout = self.layout
        chosen: dict[str, Any] = {}
        if not (model.roles or "model.roles" in fixed):  # nothing else would tell the speakers apart
            chosen["model.roles"] = _DEFAULT_ROLES
        if "data.max_context" not in fixed:  # each cut of a context repeats tokens, so a long one is cheaper
            room = model.positions - layout.max_knowledge - layout.max_response if model.positions else _DEFAULT_CONTEXT
            layout = replace(layout, max_context=max(layout.max_context, min(room, _DEFAULT_CONTEXT)))
            chosen["data.max_context"] = layout.max_context
        if layout.max_knowledge and "data.knowledge_position" not in fixed:
            chosen["data.knowledge_position"] = cheaper_knowledge_position(corpora, layout)
        return chosen

    def lay_out(
        self, history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], tokenizer: Tokenizer
    ) -> Sample:
        context: ThreadContext[list[int]] = ThreadContext()
        for turn in reversed(list(history)):
            context = context.followed_by(_in_context(context, turn), self.layout)
        return _sample_of(context.turns, _in_context(context, reply), knowledge, self.layout, tokenizer)

    def training_mixture(self, mixture: Mixture, start: float) -> Mixture:
        from megaplato.data.threads.mixture import ThreadMixture  # which imports this file

        return ThreadMixture(mixture, self.layout, start)

    def _path_to_root(self, corpus: Corpus, reply: int) -> Iterator[Turn]:
        return islice(corpus.path_to_root(reply), 1 + _DEEPEST)

    def text_sample(self, reply: Utterance, tokenizer: Tokenizer) -> Sample | None:
        return self.fitted_sample(reply, tokenizer, None)

    def fitted_sample(self, reply: Utterance, tokenizer: Tokenizer, token_ids: list[int] | None) -> Sample:
        """A preamble is one turn of the responder's, which stays at the top and gets up to half of the context."""
        reply, layout = reply.with_context(), self.layout
        limits, preamble = layout, []
        if reply.preamble and not layout.max_knowledge:
            preamble = tokenizer.encode([" ".join(reply.preamble)])[0][: max(0, layout.max_context // 2 - DELIMITERS)]
        if preamble:
            limits = replace(layout, max_context=layout.max_context - len(preamble) - DELIMITERS)
        context = _context_of(reply, limits, tokenizer)
        as_reply = _in_context(context, reply.encoded(tokenizer, token_ids))
        turns = (as_reply._replace(text=preamble, kept=len(preamble)), *context.turns) if preamble else context.turns
        return _sample_of(turns, as_reply, tokenizer.encode(reply.knowledge), layout, tokenizer)


class ContextTurn(NamedTuple, Generic[Text]):
    """Holds a turn as it stands in a context, which may have cut its beginning."""

    text: Text
    kept: int  # how many of its tokens are there. They are its last ones
    speaker: Hashable  # which is inferred if the source gives none
    role: int  # numbers the speakers of its context


class ThreadContext(NamedTuple, Generic[Text]):
    """Holds the turns that a reply sees, oldest first."""

    turns: tuple[ContextTurn[Text], ...] = ()
    tokens: int = 0
    is_cut: bool = False  # whether the newest turn has just pushed something out

    def next_turn(self, text: Text, length: int, speaker: Hashable | None, role: int | None) -> ContextTurn[Text]:
        """Returns a reply in this context. A speaker keeps their role id, and a new one gets the lowest that is free.

        A `role` from the source only tells speakers apart. Without that or a speaker, the last speaker but one replies.
        """
        if speaker is None and role is not None:
            speaker = ("role", role)
        if speaker is None:
            others = (turn.speaker for turn in reversed(self.turns) if turn.speaker != self.turns[-1].speaker)
            speaker = next(others, None)
        for turn in reversed(self.turns):
            if turn.speaker == speaker:
                return ContextTurn(text, length, turn.speaker, turn.role)
        taken = {turn.role for turn in self.turns}
        free = next(number for number in count() if number not in taken)
        return ContextTurn(text, length, ("unnamed", free) if speaker is None else speaker, free)

    def followed_by(self, turn: ContextTurn[Text], layout: SampleLayout) -> ThreadContext[Text]:
        """Returns the context of a reply to `turn`."""
        turns, tokens = (*self.turns, turn), self.tokens + turn.kept + DELIMITERS
        if tokens <= layout.max_context and len(turns) <= (layout.max_turns or len(turns)):
            return ThreadContext(turns, tokens)
        return _newer_half(turns, layout)


def _newer_half(turns: tuple[ContextTurn[Text], ...], layout: SampleLayout) -> ThreadContext[Text]:
    """Returns the newest turns, until they reach half of either limit. The other half is room for the turns to come.

    A turn that does not fit loses its beginning.
    """
    half = (layout.max_context + 1) // 2
    kept: list[ContextTurn[Text]] = []
    tokens = 0
    for turn in islice(reversed(turns), layout.max_turns and (layout.max_turns + 1) // 2):
        room = layout.max_context - tokens - DELIMITERS
        if turn.kept > room:
            turn = turn._replace(kept=max(1, half - tokens - DELIMITERS) if kept else room)
        kept.append(turn)
        tokens += turn.kept + DELIMITERS
        if tokens >= half:
            break
    return ThreadContext(tuple(reversed(kept)), tokens, is_cut=True)


def last_tokens(token_ids: list[int], kept: int) -> list[int]:
    return token_ids[len(token_ids) - kept :]


def _in_context(context: ThreadContext[list[int]], turn: Turn) -> ContextTurn[list[int]]:
    return context.next_turn(turn.token_ids, len(turn.token_ids), turn.speaker, turn.role)


def _context_of(reply: Utterance, limits: SampleLayout, tokenizer: Tokenizer) -> ThreadContext[list[int]]:
    """Returns a reply's context, which depends on all turns from the root. Each turn caches the context after it."""
    key = limits.max_context, limits.max_turns, tokenizer
    unread = list(takewhile(lambda each: key not in each.style_cache, reply.history()))
    known = unread[-1].before if unread else reply.before
    context = known.style_cache[key] if known else ThreadContext()
    for each in reversed(unread):
        context = context.followed_by(_in_context(context, each.encoded(tokenizer)), limits)
        each.style_cache[key] = context
    return context


def _sample_of(
    turns: Sequence[ContextTurn[list[int]]],
    reply: ContextTurn[list[int]],
    knowledge: Sequence[list[int]],
    layout: SampleLayout,
    tokenizer: Tokenizer,
) -> Sample:
    """Returns the sample of a reply after these turns. Every turn has the type RESPONSE, since any may be one."""
    opening, closing = tokenizer.opening, tokenizer.closing
    blocks = [([opening, *last_tokens(turn.text, turn.kept), closing], RESPONSE, turn.role) for turn in turns]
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
