"""Runs one loaded model on its tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from megaplato.data.utterances import Utterance
from megaplato.evaluation.comparison.questions import Question
from megaplato.evaluation.comparison.tasks import ComparisonTasks
from megaplato.inference.options import DecodingOptions
from megaplato.inference.requests import request_for
from megaplato.inference.responder import Candidate, Responder, best, default_decoding
from megaplato.inference.scoring import reply_log_probabilities
from megaplato.terminal import with_progress

_ANSWER_TOKENS = 32
_REASONED_TOKENS = 2048


@dataclass(frozen=True)
class TaskResults:
    """One model's outputs on its tasks."""

    tasks: ComparisonTasks
    bits: list[float]  # the negative log2-likelihood of each of `tasks.scored`
    written: list[Candidate]  # generated in place of each of `tasks.rewritten`
    answers: list[str]  # to each of `tasks.questions`. A right one may end just after its answer

    @property
    def is_right(self) -> list[bool]:
        return [*map(Question.is_answered_by, self.tasks.questions, self.answers)]


def run_tasks(responder: Responder, tasks: ComparisonTasks, **options: Any) -> TaskResults:
    """Scores the held-out replies, generates replies in their place, and answers the questions.

    Replies are generated as `chat` would with these `DecodingOptions`, and `responder.decoding` is ignored. Questions
    are answered greedily and in the model's own sample layout, even if the conversations use another model's.
    """
    generator = responder.generator._replace(borrowed_layout=tasks.layout)
    laid_out = (each.utterance.scorable(generator.layout, generator.tokenizer) for each in tasks.scored)
    samples = dict(zip(tasks.scored, filter(None, laid_out), strict=True))
    found = reply_log_probabilities(generator, [*samples.values()])
    bits = [-value / math.log(2) for _, value in sorted(with_progress("Scoring", found, len(samples)))]

    # It reasons only if it is asked to, since that takes many times the tokens of a reply.
    most = max(_REASONED_TOKENS if options.get("think") else tasks.max_tokens, options.get("min_tokens") or 0)
    defaults = {**default_decoding(generator.spec), "seed": 0, "max_tokens": most, "think": False}
    writer = replace(responder, generator=generator, decoding=DecodingOptions.of(defaults, **options))
    order = sorted(tasks.rewritten, key=lambda each: samples[each].tokens)  # maximises prefix sharing
    candidates = with_progress("Replying", writer.candidates(each.utterance for each in order), len(order))
    written = dict(zip(order, map(best, candidates), strict=True))
    return TaskResults(tasks, bits, [written[each] for each in tasks.rewritten], _answers(responder, tasks.questions))


def _answers(responder: Responder, questions: Sequence[Question]) -> list[str]:
    defaults = default_decoding(responder.generator.spec)
    decoding = DecodingOptions.of(defaults, strategy="greedy", max_tokens=_ANSWER_TOKENS, think=False)
    responder = replace(responder, decoding=decoding)
    requests = [request_for([each.text], None, (), (), responder.usual_speaker) for each in questions]
    asked = {request.before: question for request, question in zip(requests, questions, strict=True)}

    def is_answered(request: Utterance, text: str) -> bool:
        """Returns whether generation can stop early, because the reply already has the right answer."""
        return asked[request.before].is_settled_by(text)

    candidates = responder.candidates(requests, is_answered if responder.writes_one_candidate else None)
    return [best(each).text for each in with_progress("Answering", candidates, len(requests))]
