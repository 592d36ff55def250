"""Turns two models' results into figures, which are plain JSON with no users' text. docs/evaluation.md lists them."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from megaplato.evaluation.comparison.intervals import (
    LEAST_CONVERSATIONS,
    Estimate,
    change_in_share,
    cross_validated_mean,
    mean,
    ratio,
    share,
)
from megaplato.evaluation.comparison.results import TaskResults
from megaplato.evaluation.comparison.spotting import spotted
from megaplato.evaluation.comparison.tasks import HeldOutReply
from megaplato.evaluation.measures import reply_bytes
from megaplato.evaluation.text import without_punctuation, words_of
from megaplato.text.templates.template import split_thought

Figures = dict[str, Any]
Estimator = Callable[[np.ndarray, Sequence[str]], Estimate]  # from a value for each reply, and its conversation

_LOST_EXAMPLES = 3
_LEAST_TO_SPOT = 20  # replies. With fewer, the classifier learns nothing


def compare(before: TaskResults, after: TaskResults) -> Figures:
    """Returns the figures. Every "difference" is after minus before. A part with no replies to measure is None."""
    tasks = after.tasks
    assert (before.tasks.scored, before.tasks.questions) == (tasks.scored, tasks.questions)
    languages = dict.fromkeys(question.language for question in tasks.questions)
    return {
        "held_out_replies": len(tasks.held_out),
        "prediction": _prediction(before, after) if tasks.scored else None,
        "voice": _voice(before, after) if tasks.rewritten else None,
        "questions": {language: _questions(before, after, language) for language in languages},
    }


def lost_answers(before: TaskResults, after: TaskResults) -> list[dict[str, str]]:
    """Returns a few questions that only `before` had right, each with the new reply, which may hold users' text."""
    rows = zip(after.tasks.questions, after.answers, before.is_right, after.is_right, strict=True)
    lost = [{"question": each.text, "reply": reply} for each, reply, was, is_now in rows if was and not is_now]
    return lost[:: max(1, len(lost) // _LOST_EXAMPLES)][:_LOST_EXAMPLES]


def _counts(replies: Sequence[HeldOutReply]) -> Figures:
    return {"replies": len(replies), "conversations": len({each.conversation for each in replies})}


def _prediction(before: TaskResults, after: TaskResults) -> Figures:
    replies = after.tasks.scored
    sizes = [reply_bytes(each.utterance) for each in replies]
    bits_per_byte = {
        "before": sum(before.bits) / sum(sizes),
        "after": sum(after.bits) / sum(sizes),
        "difference": ratio(np.subtract(after.bits, before.bits), sizes, [each.conversation for each in replies]),
    }
    return _counts(replies) | {"bits_per_byte": bits_per_byte}


def _voice(before: TaskResults, after: TaskResults) -> Figures:
    replies = after.tasks.rewritten
    conversations = [each.conversation for each in replies]
    true = [split_thought(each.utterance.text)[1] for each in replies]
    old, new = ([split_thought(each.text)[1] for each in results.written] for results in (before, after))

    def means(estimate: Estimator, true: list[float], old: list[float], new: list[float]) -> Figures:
        return {
            "true": fmean(true),
            "before": fmean(old),
            "after": fmean(new),
            "difference": estimate(np.subtract(new, old), conversations),
            "after_less_true": estimate(np.subtract(new, true), conversations),
        }

    words = ([float(len(without_punctuation(words_of(text)))) for text in texts] for texts in (true, old, new))
    verdicts = (spotted(texts, true, conversations) for texts in (true, old, new))
    spotting = None
    if len(replies) >= _LEAST_TO_SPOT and len(set(conversations)) >= LEAST_CONVERSATIONS:
        spotting = means(cross_validated_mean, *verdicts)
    return _counts(replies) | {
        "words": means(mean, *words),
        "spotted": spotting,
        "cut_off": {
            "before": sum(not each.has_ended for each in before.written),
            "after": sum(not each.has_ended for each in after.written),
        },
    }


def _questions(before: TaskResults, after: TaskResults, language: str) -> Figures:
    is_own = [question.language == language for question in after.tasks.questions]
    was, is_now = (np.array(results.is_right)[is_own] for results in (before, after))
    old, new, kept = (int(each.sum()) for each in (was, is_now, was & is_now))
    return {
        "asked": len(was),
        "right_before": old,
        "right_after": new,
        "kept": kept,
        "kept_share": share(kept, old) if old else None,
        "difference": change_in_share(new - kept, old - kept, len(was)),
    }
