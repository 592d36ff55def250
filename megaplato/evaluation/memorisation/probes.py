"""Chooses the replies to test for memorisation within a token budget. It needs no weights.

Replies are taken riskiest first, and a prefix that their contexts share counts once. If they do not all fit with their
whole contexts, each expensive context is cut to its last turns.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from megaplato.config import SampleLayout
from megaplato.data.sample import Sample
from megaplato.evaluation.comparison.tasks import InputTokenCounter
from megaplato.evaluation.memorisation.survey import Survey, TrainingReply
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.text.tokenizers import Tokenizer

_SHORT_CONTEXT = 96  # tokens, not counting a prefix shared with an earlier probe
_FEWER_TURNS = 4, 2, 1
_MOST_MISFITS = 32  # a budget counts as spent once this many replies have not fitted


class Probe(NamedTuple):
    """A training reply to test, and how much of its context the model is given."""

    candidate: TrainingReply
    max_turns: int | None  # None for the whole context

    def sample(self, layout: SampleLayout, tokenizer: Tokenizer) -> Sample | None:
        if self.max_turns:
            layout = replace(layout, max_turns=min(self.max_turns, layout.max_turns or self.max_turns))
        return self.candidate.utterance.scorable(layout, tokenizer)


class Probes(NamedTuple):
    survey: Survey
    chosen: list[Probe]


def can_be_probed(spec: ModelSpec) -> bool:
    """Returns whether the model can be tested. A latent model cannot, as it would need a pass for each value of z."""
    objective = objective_of(spec)
    return objective.writes_replies and not objective.latents


def choose_probes(survey: Survey, model: StoredModel, budget: int) -> Probes:
    """Returns the riskiest replies that the model can score within a `budget` of input tokens."""
    whole = [*_within(budget, survey, model, context=math.inf, misfits=1)]
    if None in whole:
        whole = [*_within(budget, survey, model, _SHORT_CONTEXT, _MOST_MISFITS)]
    return Probes(survey, [probe for probe in whole if probe])


def _within(budget: int, survey: Survey, model: StoredModel, context: float, misfits: int) -> Iterator[Probe | None]:
    """Yields a probe for each reply that fits the budget, and None for one that does not, up to `misfits` times.

    A context that would add more than `context` tokens is shortened.
    """
    counter, layout = InputTokenCounter(model), model.spec.reading_layout
    for candidate in survey.candidates:
        for turns in None, *_FEWER_TURNS:
            probe = Probe(candidate, turns)
            sample = probe.sample(layout, model.tokenizer)
            if not sample or counter.cost(sample) - len(sample.targets) <= context:
                break
        if not sample:  # training has skipped this reply too
            continue
        if (cost := counter.cost(sample)) <= budget:
            budget -= cost
            counter.add(sample)
            yield probe
        else:
            yield None
            if not (misfits := misfits - 1):
                return
