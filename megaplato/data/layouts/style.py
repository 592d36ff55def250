"""The contract of a sample style: all that the rest of the code may ask about how a dialogue becomes ids.

A new style subclasses `SampleStyle`, writes `lay_out` and `prefix_lengths`, and overrides what else is not true of it.
The defaults describe a style that trains on one reply at a time, and whose context is read in both directions.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from megaplato.config import ModelConfig, SampleLayout
from megaplato.data.sample import Sample, Turn
from megaplato.data.trees import Indices
from megaplato.text.tokenizers import Tokenizer

if TYPE_CHECKING:  # these modules import the styles
    from megaplato.data.corpus import Corpus
    from megaplato.data.mixture import Mixture
    from megaplato.data.utterances import Utterance


class SampleStyle(ABC):
    """The rules of one value of `data.style`, applied to the limits and options in a `SampleLayout`."""

    # Whether the context's tokens, too, see only those before them.
    is_causal: ClassVar[bool] = False
    # Whether training takes excerpts of threads, in which shared tokens stand once, and not one reply at a time.
    trains_on_trees: ClassVar[bool] = False
    # Whether setting data.labels replaces this style with the tokenizer's chat template.
    takes_template: ClassVar[bool] = False
    # Whether the ids are a chat template's. No text is then cut, and a reply may use all that its prompt leaves.
    is_templated: ClassVar[bool] = False
    # Whether a role that the corpus gives is used as the role id, so that the role embedding must have room for it.
    keeps_source_roles: ClassVar[bool] = True
    # The size of the turn embedding, or 0 if the style does not number turns.
    turn_ids: ClassVar[int] = 0
    # The keys of `data` that, with max_response, decide `positions`.
    position_keys: ClassVar[tuple[str, ...]] = ("max_context", "max_knowledge")

    def __init__(self, layout: SampleLayout) -> None:
        self.layout = layout

    # What it needs of the model and the config.

    @property
    def positions(self) -> int:
        """How many position ids a sample can use."""
        return self.layout.longest

    @property
    def token_types(self) -> int:
        """The default size of the token-type embedding."""
        return 3 if self.layout.max_knowledge else 2

    @property
    def shows_names(self) -> bool:
        """Whether each turn is headed by its speaker's name."""
        return False

    def conflicts(self) -> Iterator[str]:
        """Yields a message for each value in the layout that this style cannot work with."""
        yield from ()

    def defaults(self, model: ModelConfig, fixed: set[str], corpora: Iterable[Corpus]) -> dict[str, Any]:
        """Returns the config keys, except the `fixed` ones, for which this style has a better default."""
        return {}

    # From token ids to a sample.

    def delimiters(self, tokenizer: Tokenizer) -> tuple[int, int]:
        """Returns the ids that open and close a response."""
        return tokenizer.opening, tokenizer.closing

    @abstractmethod
    def lay_out(
        self, history: Iterable[Turn], reply: Turn, knowledge: Sequence[list[int]], tokenizer: Tokenizer
    ) -> Sample | None:
        """Returns the sample for a reply, or None if no turn of its context fits.

        `history` runs from the newest turn backwards, so a style can stop reading it when the context is full.
        """

    # From a corpus, for training.

    def prefix_lengths(self, nodes: np.ndarray, replies: Indices) -> Indices:
        """Returns the `prefix` that `lay_out` would give each of a corpus's replies, or 0 for None. It reads no tokens.

        A style that trains on trees leaves this out, since its index has the lengths.
        """
        raise NotImplementedError

    def training_mixture(self, mixture: Mixture, start: float) -> Mixture:
        """Returns the mixture from which the loader takes samples. `start` is as `ExcerptMixture` takes it."""
        return mixture

    def corpus_sample(self, corpus: Corpus, reply: int, token_ids: list[int] | None) -> Sample | None:
        """Implements `Corpus.sample`."""
        path = self._path_to_root(corpus, reply)
        response = next(path)
        if token_ids is not None:
            response = response._replace(token_ids=token_ids)
        knowledge = corpus.knowledge(reply) if self.layout.max_knowledge else []
        return self.lay_out(path, response, knowledge, corpus.tokenizer)

    def _path_to_root(self, corpus: Corpus, reply: int) -> Iterator[Turn]:
        return corpus.path_to_root(reply)

    # From text, for inference and evaluation.

    def text_sample(self, reply: Utterance, tokenizer: Tokenizer) -> Sample | None:
        """Implements `Utterance.sample`."""
        knowledge = tokenizer.encode(reply.knowledge)
        return self.lay_out(reply.encoded_history(tokenizer), reply.encoded(tokenizer), knowledge, tokenizer)

    def fitted_sample(self, reply: Utterance, tokenizer: Tokenizer, token_ids: list[int] | None) -> Sample:
        """Implements `Utterance.fitted`."""
        reply, style, layout = reply.with_context(), self, self.layout
        response, knowledge = reply.encoded(tokenizer, token_ids), tokenizer.encode(reply.knowledge)
        history = reply.encoded_history(tokenizer)
        if reply.preamble and not layout.max_knowledge:
            preamble, max_turns = self._share_turns(tokenizer.encode(reply.preamble))
            history = _with_preamble(preamble, islice(history, max_turns), response, layout)
            style = type(self)(replace(layout, max_turns=None))
        last = next(history)
        sample = style.lay_out(chain([last], history), response, knowledge, tokenizer)
        if sample is None:
            end = last._replace(token_ids=last.token_ids[2 - layout.max_context :])
            sample = style.lay_out([end], response, knowledge, tokenizer)
        assert sample is not None
        return sample

    def _share_turns(self, preamble: list[list[int]]) -> tuple[list[list[int]], int | None]:
        """Returns the turns of a preamble that a context can hold, and the most turns of history beside them."""
        return preamble, self.layout.max_turns


def _with_preamble(
    preamble: list[list[int]], history: Iterator[Turn], reply: Turn, layout: SampleLayout
) -> Iterator[Turn]:
    """Yields the newest turns that fit, and then the preamble as the oldest. That gets up to half of the context."""
    room = layout.max_context - 1
    opening: list[Turn] = []
    for sentence in preamble:
        if token_ids := sentence[: max(0, room - layout.max_context // 2 - 2)]:
            opening.insert(0, Turn(token_ids, reply.speaker, 0))
            room -= len(token_ids) + 1
    last = next(history)
    for turn in chain([last._replace(token_ids=last.token_ids[1 - room :])], history):
        room -= len(turn.token_ids) + 1
        if room < 0:
            break
        yield turn
    yield from opening
