"""Turns two models' results into figures. They are plain JSON, and hold nobody's words. docs/evaluation.md has them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from megaplato.evaluation.comparison.intervals import change_in_share, ratio, share
from megaplato.evaluation.comparison.results import Results
from megaplato.evaluation.comparison.tasks import Reply
from megaplato.evaluation.comparison.wording import Wording
from megaplato.evaluation.measures import reply_bytes
from megaplato.evaluation.text import without_punctuation, words_of
from megaplato.text.templates.template import split_thought

Figures = dict[str, Any]

_LOST_EXAMPLES = 3


def compare(before: Results, after: Results) -> Figures:
    """Every "difference" is after less before. A part that had no replies to measure is None."""
    tasks = after.tasks
    assert (before.tasks.scored, before.tasks.questions) == (tasks.scored, tasks.questions)
    languages = dict.fromkeys(question.language for question in tasks.questions)
    return {
        "held_out_replies": len(tasks.held_out),
        "prediction": _prediction(before, after) if tasks.scored else None,
        "voice": _voice(before, after) if tasks.rewritten else None,
        "questions": {language: _questions(before, after, language) for language in languages},
    }


def lost_answers(before: Results, after: Results) -> list[dict[str, str]]:
    """Returns a few questions that only `before` had right, with the new reply. That may hold people's words."""
    rows = zip(after.tasks.questions, after.answers, before.is_right, after.is_right, strict=True)
    lost = [{"question": each.text, "reply": reply} for each, reply, was, is_now in rows if was and not is_now]
    return lost[:: max(1, len(lost) // _LOST_EXAMPLES)][:_LOST_EXAMPLES]


def _counts(replies: Sequence[Reply]) -> Figures:
    return {"replies": len(replies), "conversations": len({each.conversation for each in replies})}


def _paired(old: Sequence[float], new: Sequence[float], weights: Sequence[int], replies: Sequence[Reply]) -> Figures:
    return {
        "before": sum(old) / sum(weights),
        "after": sum(new) / sum(weights),
        "difference": ratio(np.subtract(new, old), weights, [each.conversation for each in replies]),
    }


def _prediction(before: Results, after: Results) -> Figures:
    replies = after.tasks.scored
    sizes = [reply_bytes(each.utterance) for each in replies]
    return _counts(replies) | {"bits_per_byte": _paired(before.bits, after.bits, sizes, replies)}


def _voice(before: Results, after: Results) -> Figures:
    tasks, replies = after.tasks, after.tasks.rewritten

    def means(measure: Callable[[str, str], float]) -> Figures:
        def of(texts: Sequence[str]) -> list[float]:
            pairs = zip(texts, replies, strict=True)
            return [measure(split_thought(text)[1], reply.conversation) for text, reply in pairs]

        old, new = (of([each.text for each in results.written]) for results in (before, after))
        true, ones = of([each.utterance.text for each in replies]), [1] * len(replies)
        gap = _paired(true, new, ones, replies)
        return {"true": gap["before"]} | _paired(old, new, ones, replies) | {"after_less_true": gap["difference"]}

    has_others = _counts(tasks.held_out)["conversations"] > 1
    cut_off = [sum(not each.has_ended for each in results.written) for results in (before, after)]
    return _counts(replies) | {
        "words": means(lambda text, _: len(without_punctuation(words_of(text)))),
        "wording": means(Wording(tasks.held_out).likeness) if has_others else None,
        "cut_off": dict(zip(("before", "after"), cut_off, strict=True)),
    }


def _questions(before: Results, after: Results, language: str) -> Figures:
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
