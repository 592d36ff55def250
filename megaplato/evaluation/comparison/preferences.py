"""Measures whether a model prefers the held-out replies that people chose, compared with its starting model.

A model that ranks replies judges a pair by its scores. Any other model judges by DPO's implicit rewards: beta times the
change in each reply's log-probability. Before training every pair is then a tie, which counts as half right.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from megaplato.data.comparisons.index import LabelIndex
from megaplato.data.corpus import Corpus
from megaplato.data.sample import Sample
from megaplato.data.utterances import Utterance
from megaplato.evaluation.comparison.describing import describe_interval
from megaplato.evaluation.comparison.intervals import Estimate, mean, ratio, share
from megaplato.evaluation.comparison.tasks import InputTokenCounter, fixed_shuffle
from megaplato.evaluation.dialogues import entries_of
from megaplato.inference.loading import LoadedModel
from megaplato.inference.scoring import coherences, reply_log_probabilities
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.terminal import table, with_progress

_MOST_READ = 20_000  # pairs
_MOST_OF_A_CONVERSATION = 64  # pairs, under a budget
_LABELS_FOR_A_PAIR = 4  # with more labels than this for each pair, a KTO model is measured on its labels instead
_LEAST_ODDS = 1e-15


class Pair(NamedTuple):
    conversation: str
    chosen: Utterance
    rejected: Utterance


@dataclass(frozen=True)
class HeldOutPairs:
    pairs: Sequence[Pair]  # those that are measured
    total: int
    are_siblings: bool  # if not, each is a good reply and a bad one to different messages


class PairScores(NamedTuple):
    """One model's scores for the pairs. Each array is [pairs, 2], for the chosen reply and then the rejected one."""

    log_probabilities: np.ndarray
    tokens: np.ndarray
    scores: np.ndarray | None  # if it ranks replies


def held_out_pairs(corpus: Corpus, split: str, readers: Sequence[StoredModel], budget: int | None) -> HeldOutPairs:
    """Returns the pairs of random conversations that all `readers` can score, up to a `budget` of input tokens.

    The last of the `readers` is the trained model.
    """
    siblings, labels = corpus.pairs[split], corpus.labels[split]
    trained_on_labels = objective_of(readers[-1].spec).comparisons is LabelIndex
    are_siblings = len(siblings) > (len(labels) / _LABELS_FOR_A_PAIR if trained_on_labels else 0)
    nodes = siblings[:_MOST_READ].tolist() if are_siblings else _good_against_bad(labels[:_MOST_READ])
    distinct = sorted({node for pair in nodes for node in pair})
    entries = dict(zip(distinct, entries_of(corpus, distinct), strict=True))
    # A reply of the rarer label is in several pairs, which are then not independent.
    side = int(len({rejected for _, rejected in nodes}) < len({chosen for chosen, _ in nodes}))
    pairs = [Pair(entries[pair[side]].thread, *(entries[node].utterance for node in pair)) for pair in nodes]
    pairs.sort(key=lambda pair: pair.conversation)
    conversations = [list(own) for _, own in groupby(pairs, lambda pair: pair.conversation)]
    most = budget and _MOST_OF_A_CONVERSATION
    drawn = (pair for own in fixed_shuffle(conversations) for pair in own[:most])
    total = len(siblings if are_siblings else nodes)
    return HeldOutPairs([*_within(budget or math.inf, drawn, readers)], total, are_siblings)


def _good_against_bad(labels: np.ndarray) -> list[tuple[int, int]]:
    """Pairs each reply of the commoner label with one of the rarer label, cycling through those."""
    good, bad = (labels["node"][labels["is_good"] == label].tolist() for label in (True, False))
    return [*islice(zip(cycle(good), cycle(bad)), max(len(good), len(bad)))]


def _within(budget: float, pairs: Iterator[Pair], readers: Sequence[StoredModel]) -> Iterator[Pair]:
    counter = InputTokenCounter(readers[-1])
    for pair in pairs:
        samples = [
            each.scorable(reader.spec.reading_layout, reader.tokenizer) for reader in readers for each in pair[1:]
        ]
        if all(samples):
            for sample in filter(None, samples[-2:]):
                budget -= counter.cost(sample)
                counter.add(sample)
            if budget < 0:
                return
            yield pair


def score_pairs(model: LoadedModel, held_out: HeldOutPairs) -> PairScores:
    replies = list(dict.fromkeys(reply for pair in held_out.pairs for reply in pair[1:]))
    samples: list[Sample] = [*filter(None, (reply.scorable(model.layout, model.tokenizer) for reply in replies))]
    places = {reply: place for place, reply in enumerate(replies)}
    pairs = np.array([[places[reply] for reply in pair[1:]] for pair in held_out.pairs])
    found = sorted(with_progress("Scoring pairs", reply_log_probabilities(model, samples), len(samples)))
    scores = None
    if model.objective.ranks_replies:
        probabilities = np.fromiter(coherences(model, samples), float).clip(_LEAST_ODDS, 1 - _LEAST_ODDS)
        scores = np.log(probabilities / (1 - probabilities))[pairs]
    tokens = np.array([len(sample.targets) for sample in samples])
    return PairScores(np.array([value for _, value in found])[pairs], tokens[pairs], scores)


def compare_preferences(held_out: HeldOutPairs, before: PairScores, after: PairScores, beta: float) -> dict[str, Any]:
    """Returns the preference metrics before and after training, as plain JSON with no users' text."""
    conversations = [pair.conversation for pair in held_out.pairs]

    def figure(old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
        return {"before": float(old.mean()), "after": mean(new, conversations)}

    def shares(old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
        """Returns the accuracy before and after, given each pair's old and new margin."""
        return {"before": float(_is_right(old).mean()), "after": _share_right(new, conversations)}

    old_rewards = np.zeros_like(before.log_probabilities) if before.scores is None else before.scores
    new_rewards = beta * (after.log_probabilities - before.log_probabilities) if after.scores is None else after.scores
    margins = [-np.diff(rewards)[:, 0] for rewards in (old_rewards, new_rewards)]
    per_token = [-np.diff(each.log_probabilities / each.tokens)[:, 0] for each in (before, after)]
    old_nll, new_nll = (
        ratio(-each.log_probabilities[:, 0], each.tokens[:, 0], conversations) for each in (before, after)
    )
    interval = new_nll["interval"] and [*map(math.exp, new_nll["interval"])]
    return {
        "pairs": len(conversations),
        "held_out_pairs": held_out.total,
        "conversations": len(set(conversations)),
        "are_siblings": held_out.are_siblings,
        "accuracy": shares(*margins),
        "margin": figure(*margins),
        "likelier_per_token": shares(*per_token),
        "chosen_perplexity": {
            "before": math.exp(old_nll["value"]),
            "after": Estimate(value=math.exp(new_nll["value"]), interval=interval),
        },
        "chosen_is_longer": float(_is_right(-np.diff(after.tokens)[:, 0]).mean()),
        "prefers_longer": float(_is_right(margins[1] * -np.diff(after.tokens)[:, 0]).mean()),
    }


def _is_right(margins: np.ndarray) -> np.ndarray:
    return (np.sign(margins) + 1) / 2


def _share_right(margins: np.ndarray, conversations: Sequence[str]) -> Estimate:
    """Estimates the accuracy, allowing for correlation between the pairs of a conversation.

    The interval is never narrower than it would be for independent pairs.
    """
    found = mean(_is_right(margins), conversations)
    least = share(round(_is_right(margins).sum()), len(margins))["interval"]
    if found["interval"] and least:
        found["interval"] = [max(0, min(found["interval"][0], least[0])), min(1, max(found["interval"][1], least[1]))]
    return found


def describe_preferences(figures: dict[str, Any], kind: str) -> Iterator[str]:
    """Yields the report's lines. `kind` is what it calls the pairs, such as "held-out"."""
    better = "chosen" if figures["are_siblings"] else "good"
    rows = [("", "before", "after", "95% interval")]
    for key, label, form in (
        ("accuracy", f"accuracy: pairs in which it prefers the {better} reply", ".0%"),
        ("margin", "mean margin", ".3f"),
        ("likelier_per_token", f"pairs in which the {better} reply is the likelier, per token", ".0%"),
        ("chosen_perplexity", f"perplexity of the {better} replies", ".4g"),
    ):
        before, after = figures[key]["before"], figures[key]["after"]
        rows.append((label, format(before, form), format(after["value"], form), describe_interval(after, form)))
    yield from table(rows).splitlines()

    basis = "{pairs:,} of {held_out_pairs:,} {} pairs, in {conversations:,} conversation(s)".format(kind, **figures)
    if interval := figures["accuracy"]["after"]["interval"]:
        verdict = (
            "better than" if interval[0] > 0.5 else "worse than" if interval[1] < 0.5 else "not clearly better than"
        )
        yield f"Its accuracy is {verdict} chance. That is measured on {basis}."
    else:
        yield f"That is measured on {basis}. An interval needs more conversations, so a change may be chance."
    if not figures["are_siblings"]:
        yield "Few messages have two rated replies, so each pair is a good reply and a bad one to different messages."
    yield (
        f"It prefers the longer reply in {figures['prefers_longer']:.0%} of the pairs, and the {better} one is the "
        f"longer in {figures['chosen_is_longer']:.0%}."
    )
