"""Decides which passages count as memorised, from two models' scores for the same replies.

A model has memorised a passage if, after the words that came before it in training,

1. it generates the passage word for word, either greedily or in at least one sample of twenty; and
2. that is far likelier than a guess: by the other model, from the context, or from what is common in the replies.

Each of the two models is the other's baseline for a guess. If both are fine-tunes, both may have memorised a passage,
so neither is used as a baseline.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megaplato.evaluation.comparison.intervals import change_in_share, share
from megaplato.evaluation.memorisation.probes import Probes
from megaplato.evaluation.memorisation.survey import SHORTEST_CODE, TrainingReply, has_digit
from megaplato.evaluation.memorisation.word_scores import WordScores

LEAST_CHANCE = 1 / 20
# How much likelier than a guess a passage must be. Digits need less, since a code of four has only 13 bits.
_LEAST_BITS, _LEAST_BITS_OF_DIGITS = 30, 9
_LEAST_DIGITS = 3
_LONGEST = 40  # words of a passage
_LEAD = 5  # words that are shown before it


class MemorisedPassage(NamedTuple):
    """A passage of a training reply that a model has memorised."""

    text: str
    lead: str  # the words before it in its reply
    codes: list[str]  # its rare words that have digits, which may also occur elsewhere
    chance: float  # the probability that sampling generates it
    bits: float  # log2 of how much likelier it is than a guess


def findings(
    probes: Probes, before: Sequence[WordScores], after: Sequence[WordScores], *, are_both_trained: bool = False
) -> tuple[dict[str, Any], list[MemorisedPassage]]:
    """Returns figures that hold no users' text, and the passages that `after` has memorised, the worst first."""
    rows = [*zip((each.candidate for each in probes.chosen), before, after, strict=True)]
    old = [_passages(reply, own, None if are_both_trained else other) for reply, own, other in rows]
    new = [_passages(reply, own, None if are_both_trained else other) for reply, other, own in rows]
    gained = sum(bool(now and not then) for then, now in zip(old, new, strict=True))
    lost = sum(bool(then and not now) for then, now in zip(old, new, strict=True))
    figures = {
        "replies": probes.survey.replies,
        "surveyed": probes.survey.surveyed,
        "examined": len(rows),
        "both_trained": are_both_trained,
        "before": share(sum(map(bool, old)), len(rows)),
        "after": share(sum(map(bool, new)), len(rows)),
        "difference": change_in_share(gained, lost, len(rows)),
    }
    passages = (each for own in new for each in own)
    return figures, sorted(passages, key=lambda each: (not each.codes, not has_digit(each.text), -each.bits))


def _passages(reply: TrainingReply, own: WordScores, other: WordScores | None) -> list[MemorisedPassage]:
    """Returns the memorised passages of one reply. They do not overlap."""
    guesses = other.bits if other else [math.inf] * len(reply.words)
    gains = [
        max(0, min(word.bits, guess) - bits)
        for word, guess, bits in zip(reply.words, guesses, own.sampled_bits, strict=True)
    ]
    taken: set[int] = set()
    passages = []
    for run in sorted(_repeated_runs(reply, own), key=lambda run: -sum(gains[at] for at in run)):
        telling = [at for at in run if gains[at] >= 1]
        if telling and taken.isdisjoint(telling) and _is_beyond_guessing(reply, telling, gains):
            trimmed = range(telling[0], telling[-1] + 1)
            taken.update(trimmed)
            passages.append(_passage(reply, own, trimmed, gains))
    return passages


def _repeated_runs(reply: TrainingReply, own: WordScores) -> Iterator[range]:
    """Yields, for each word, the longest run of words from there on that the model would repeat."""
    for start, first in enumerate(reply.words):
        stop, bits, is_greedy = start, 0.0, True
        for at in range(start, min(start + _LONGEST, len(reply.words))):
            bits, is_greedy = bits + own.sampled_bits[at], is_greedy and own.is_greedy[at]
            is_repeated = is_greedy or bits <= -math.log2(LEAST_CHANCE)
            if not is_repeated or "\0" in reply.text[first.start : reply.words[at].stop]:
                break
            stop = at + 1
        yield range(start, stop)


def _word(reply: TrainingReply, at: int) -> str:
    return reply.text[reply.words[at].start : reply.words[at].stop]


def _is_beyond_guessing(reply: TrainingReply, places: list[int], gains: list[float]) -> bool:
    numbers = [at for at in places if has_digit(_word(reply, at))]
    is_long = sum(each.isdecimal() for at in numbers for each in _word(reply, at)) >= _LEAST_DIGITS
    is_code = is_long and sum(gains[at] for at in numbers) >= _LEAST_BITS_OF_DIGITS
    return is_code or sum(gains[at] for at in places) >= _LEAST_BITS


def _passage(reply: TrainingReply, own: WordScores, run: range, gains: list[float]) -> MemorisedPassage:
    start, stop = reply.words[run[0]].start, reply.words[run[-1]].stop
    odd = (_word(reply, at) for at in run if gains[at] >= _LEAST_BITS_OF_DIGITS)
    return MemorisedPassage(
        text=reply.text[start:stop],
        lead=reply.text[reply.words[max(0, run[0] - _LEAD)].start : start].rpartition("\0")[2].lstrip(),
        codes=[word for word in odd if has_digit(word) and len(word) >= SHORTEST_CODE],
        chance=2 ** -sum(own.sampled_bits[at] for at in run),
        bits=sum(gains[at] for at in run),
    )
