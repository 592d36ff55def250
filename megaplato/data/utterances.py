"""Dialogue as text, for a model to read with no corpus in between."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, takewhile
from typing import Any

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import Chat, Exchange, sample_of
from megaplato.data.sample import Sample, TextTurn, Turn
from megaplato.errors import UserError
from megaplato.text.message import NO_EXTRAS, Extras
from megaplato.text.templates.template import TemplateRefusalError, split_thought
from megaplato.text.tokenizers import Tokenizer

_RECENT_TURNS = 1000  # more than any context holds
_FRAMING = 2  # the tokens that a chat template adds to a turn, at least
_STEPS = 8  # a chat that outgrows its context loses turns in steps of about one part in so many of their room


class ContextTooLongError(UserError):
    """A prompt is longer than the model can read, even without its older turns."""


@dataclass(eq=False, repr=False)
class Utterance:
    """Holds one turn, linked to all that came before it. A reply that is yet to be written has no text."""

    text: str
    before: "Utterance | None" = None
    speaker: Hashable | None = None
    role: int | None = None
    knowledge: tuple[str, ...] = ()
    # Turns that open the context, for a model that has no place for knowledge.
    preamble: tuple[str, ...] = ()
    extras: Extras = NO_EXTRAS
    tools: tuple[str, ...] = ()  # as a Message has them
    must_call: tuple[str, ...] = ()  # if any, a reply that is yet to be written calls a tool with one of these names
    has_parallel_calls: bool = True  # whether such a reply may call several
    # About how many tokens the dialogue has up to this turn's end, and how many turns, by tokenizer.
    _totals: dict[Tokenizer, tuple[int, int]] = field(default_factory=dict, init=False)
    # What a style has worked out for the dialogue up to this turn, so that a long dialogue is gone through only once.
    style_cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def history(self) -> Iterator["Utterance"]:
        """Yields the earlier turns, newest first."""
        earlier = self.before
        while earlier:
            yield earlier
            earlier = earlier.before

    def encoded(self, tokenizer: Tokenizer, token_ids: list[int] | None = None) -> Turn:
        """Returns this turn as token ids. Given `token_ids`, they replace those of its text."""
        return Turn(tokenizer.encode([self.text])[0] if token_ids is None else token_ids, self.speaker, self.role)

    def encoded_history(self, tokenizer: Tokenizer) -> Iterator[Turn]:
        """Yields the earlier turns, newest first. Each is tokenized only when it is asked for."""
        return (each.encoded(tokenizer) for each in self.history())

    def with_context(self) -> "Utterance":
        """Returns this utterance. If only a system prompt comes before it, that is made into the turn before."""
        if self.before is None and self.preamble:
            return replace(self, before=Utterance(" ".join(self.preamble)), knowledge=(), preamble=())
        return self

    def sample(self, layout: SampleLayout, tokenizer: Tokenizer) -> Sample | None:
        """Returns the sample as training lays it out, or None if the last turn is too long or a template refuses it."""
        return style_of(layout).text_sample(self, tokenizer)

    def fitted(self, layout: SampleLayout, tokenizer: Tokenizer, token_ids: list[int] | None = None) -> Sample:
        """Returns a sample like `sample` does, but never None: of a turn before that does not fit, the end is kept.

        Given `token_ids`, they replace the utterance's own text. In a chat template the context is always a `prompt`.
        """
        return style_of(layout).fitted_sample(self, tokenizer, token_ids)

    def scorable(self, layout: SampleLayout, tokenizer: Tokenizer) -> Sample | None:
        """Returns the sample on which the reply is measured. Only a chat template skips any, since it cuts none."""
        return self.sample(layout, tokenizer) if style_of(layout).is_templated else self.fitted(layout, tokenizer)

    def chat(self, layout: SampleLayout, tokenizer: Tokenizer) -> Chat:
        """Returns the dialogue as a chat template takes it, without turns that are far too old to fit the context."""
        recent = self._recent(layout, tokenizer)
        if len(recent) > 1 and recent[0].before:  # the oldest may be a bad start, so let `Chat` choose where to begin
            layout = replace(layout, max_turns=min(layout.max_turns or len(recent), len(recent) - 1))
        *turns, reply = (TextTurn(each.text, each.speaker, each.role, each.extras) for each in [*recent, self])
        knowledge = self.knowledge if layout.max_knowledge or self.preamble else ()
        return Chat(turns, reply, knowledge, self.tools, layout, tokenizer)

    def prompt(
        self,
        layout: SampleLayout,
        tokenizer: Tokenizer,
        room: int = 1,
        thinks: bool | None = None,
        *,
        in_steps: bool = True,
    ) -> tuple[Sample, int]:
        """In a chat template, returns the sample of a reply that is yet to be written, and how many turns it drops.

        It drops the oldest until the reply has `room` tokens or, if that cannot be, until it has any. `in_steps` drops
        a few more, so that the next prompts of the chat begin alike and their keys and values can be kept. `thinks`
        asks for reasoning, and is by default as the model was trained.
        """
        thinks = layout.reasoning if thinks is None else thinks

        def fitted(chat: Chat) -> Exchange:
            try:
                return chat.fitted(partial(chat.prompt, thinks=thinks), layout.longest - room)
            except TemplateRefusalError as error:
                raise TemplateRefusalError(f"The model's chat template refuses this dialogue: {error}.") from None

        chat = self.chat(layout, tokenizer)
        found = fitted(chat)
        if found.length >= layout.longest:
            raise ContextTooLongError(
                f"The last message takes {found.length:,} tokens, with the system prompt, tools and calls, and the "
                f"model can read {layout.longest - 1:,}. Shorten it."
            )
        if in_steps and found.dropped and len(chat.turns) - found.dropped < (layout.max_turns or math.inf):
            kept = self._kept_in_steps(len(chat.turns) - found.dropped, layout.longest - room, layout.system, tokenizer)
            found = fitted(replace(chat, layout=replace(layout, max_turns=kept)))
        _, turns = self._totals_before(tokenizer)
        return sample_of(found.prompt.tolist(), [tokenizer.closing]), turns - len(chat.turns) + found.dropped

    def _kept_in_steps(self, most: int, limit: int, system: str | None, tokenizer: Tokenizer) -> int:
        """Returns how many of the `most` newest turns to keep, so that the context starts at a mark if one is near.

        The marks are evenly spaced in tokens from the dialogue's beginning, so they do not move as it grows.
        """
        fixed = sum(map(len, tokenizer.encode([*(self.knowledge or [system or ""]), *self.tools])))
        step = max(1, (limit - fixed) // _STEPS)
        oldest_first = [*islice(self.history(), most + 1)][::-1]
        before, *starts = (each._totals_before(tokenizer)[0] for each in oldest_first)
        mark = (before // step + 1) * step
        first = bisect_left(starts, mark)
        return most - first if first < most and starts[first] - starts[0] <= 2 * step else most

    def _recent(self, layout: SampleLayout, tokenizer: Tokenizer) -> list["Utterance"]:
        """Returns the turns before, oldest first, as far back as twice the context. That bounds what is rendered."""
        tokens, _ = self._totals_before(tokenizer)
        recent = []
        for each in self.history():
            recent.append(each)
            if tokens - each._totals[tokenizer][0] > 2 * layout.longest:
                break
        return recent[::-1]

    def _totals_before(self, tokenizer: Tokenizer) -> tuple[int, int]:
        """Returns the `_totals` of the turn before. Each turn remembers its own, so it is tokenized once."""
        unread = list(takewhile(lambda each: tokenizer not in each._totals, self.history()))[::-1]
        known = unread[0].before if unread else self.before
        tokens, turns = known._totals[tokenizer] if known else (0, 0)
        texts = [split_thought(each.text)[1] + "".join(call.arguments for call in each.extras.calls) for each in unread]
        for each, token_ids in zip(unread, tokenizer.encode(texts) if texts else (), strict=True):
            tokens, turns = each._totals[tokenizer] = tokens + len(token_ids) + _FRAMING, turns + 1
        return tokens, turns


def next_turn(last: Utterance) -> Utterance:
    """Returns an empty reply to `last`. It is by the last other speaker, and has their knowledge."""
    if last.role is not None:  # given roles are relative to the last speaker, so they are numbered afresh
        renumbered = None
        for each in reversed([last, *islice(last.history(), _RECENT_TURNS)]):
            renumbered = replace(each, before=renumbered, speaker=each.speaker or each.role, role=None)
        last = renumbered or last
    other = next((each for each in islice(last.history(), _RECENT_TURNS) if each.speaker != last.speaker), last.before)
    if other is None or (other.speaker is not None and other.speaker == last.speaker):
        return Utterance("", last, knowledge=last.knowledge)
    return Utterance("", last, other.speaker, knowledge=other.knowledge)
