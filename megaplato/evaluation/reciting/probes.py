"""Chooses the replies to examine within a budget, from a model's tokenizer and layout alone.

Replies are taken riskiest first, and what their contexts share is fed once. If they do not all fit with their whole
contexts, those whose contexts would cost much keep only their last turns.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from megaplato.config import SampleLayout
from megaplato.data.sample import Sample
from megaplato.evaluation.comparison.tasks import FedTokens
from megaplato.evaluation.reciting.survey import Candidate, Survey
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.text.tokenizers import Tokenizer

_SHORT_CONTEXT = 96  # tokens that are not fed already
_FEWER_TURNS = 4, 2, 1
_MOST_MISFITS = 32  # replies that are tried in vain before a budget counts as spent


class Probe(NamedTuple):
    candidate: Candidate
    max_turns: int | None  # of its context, if that is shortened

    def sample(self, layout: SampleLayout, tokenizer: Tokenizer) -> Sample | None:
        if self.max_turns:
            layout = replace(layout, max_turns=min(self.max_turns, layout.max_turns or self.max_turns))
        return self.candidate.utterance.scorable(layout, tokenizer)


class Probes(NamedTuple):
    survey: Survey
    chosen: list[Probe]


def can_be_probed(spec: ModelSpec) -> bool:
    """A latent model would need a pass for each value of z."""
    objective = objective_of(spec)
    return objective.writes_replies and not objective.latents


def choose_probes(survey: Survey, model: StoredModel, budget: int) -> Probes:
    """`budget` bounds the tokens that the model is fed."""
    whole = [*_within(budget, survey, model, context=math.inf, misfits=1)]
    if None in whole:
        whole = [*_within(budget, survey, model, _SHORT_CONTEXT, _MOST_MISFITS)]
    return Probes(survey, [probe for probe in whole if probe])


def _within(budget: int, survey: Survey, model: StoredModel, context: float, misfits: int) -> Iterator[Probe | None]:
    """Yields None for a reply that does not fit, and ends after so many `misfits`."""
    fed, layout = FedTokens(model), model.spec.reading_layout
    for candidate in survey.candidates:
        for turns in None, *_FEWER_TURNS:
            probe = Probe(candidate, turns)
            sample = probe.sample(layout, model.tokenizer)
            if not sample or fed.cost(sample) - len(sample.targets) <= context:
                break
        if not sample:  # which training has left out too
            continue
        if (cost := fed.cost(sample)) <= budget:
            budget -= cost
            fed.add(sample)
            yield probe
        else:
            yield None
            if not (misfits := misfits - 1):
                return
