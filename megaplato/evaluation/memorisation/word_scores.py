"""Measures how likely one model is to generate each word of a reply, given the true words before it.

One teacher-forced forward pass gives that for all words at once, and more exactly than sampling would.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from megaplato.data.batch import Batch
from megaplato.errors import DivergedError
from megaplato.evaluation.memorisation.probes import Probes
from megaplato.evaluation.memorisation.survey import WORD
from megaplato.inference.loading import LoadedModel
from megaplato.inference.options import DecodingOptions
from megaplato.inference.responder import default_decoding
from megaplato.inference.scoring import reply_batches
from megaplato.terminal import with_progress
from megaplato.text.tokenizers import Tokenizer

_ROWS_AT_ONCE = 256  # rows of logits


class WordScores(NamedTuple):
    """One model's scores for a reply. Each list has an entry for each word."""

    bits: list[float]  # the word's surprisal under the model
    sampled_bits: list[float]  # the same at the temperature and top-k with which `chat` samples
    is_greedy: list[bool]  # whether each of its tokens is the likeliest


def score_words(model: LoadedModel, probes: Probes) -> list[WordScores]:
    """Scores each probe's words. A word that the model truncates or skips gets an infinite surprisal."""
    samples = [probe.sample(model.layout, model.tokenizer) for probe in probes.chosen]
    numbers = [number for number, sample in enumerate(samples) if sample]
    by_token: dict[int, list[list[float]]] = {}
    scored = (
        pair
        for indices, batch in reply_batches(model, [*filter(None, samples)])
        for pair in zip(indices, _token_scores(model, batch), strict=True)
    )
    for index, scores in with_progress("Looking for memorised passages", scored, len(numbers)):
        by_token[numbers[index]] = scores.tolist()
    return [
        _by_word(probe.candidate.text, sample.targets[:-1] if sample else [], by_token.get(number, []), model.tokenizer)
        for number, (probe, sample) in enumerate(zip(probes.chosen, samples, strict=True))
    ]


@torch.inference_mode()
def _token_scores(model: LoadedModel, batch: Batch) -> Sequence[Tensor]:
    """Returns [targets, 3] for each sample: a token's bits, its bits under sampling, and 0 if it is greedy, else 1."""
    decoding = DecodingOptions.of(default_decoding(model.spec))
    states = model.objective.states(model.model, batch)
    rows, targets = batch.passes[0].predictors, batch.targets.ids
    found = []
    for own_rows, ids in zip(rows.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        logits = model.model.logits(states[own_rows]).float()[:, : model.tokenizer.size]
        true = logits.gather(1, ids[:, None])[:, 0]
        top = logits.topk(min(decoding.top_k, logits.size(1))).values
        nats = logits.logsumexp(1) - true
        if not nats.isfinite().all():
            raise DivergedError
        sampled = (top / decoding.temperature).logsumexp(1) - true / decoding.temperature
        sampled = sampled.where(true >= top[:, -1], math.inf)
        found.append(torch.stack([nats / math.log(2), sampled / math.log(2), (true < top[:, 0]).float()], 1).cpu())
    return torch.cat(found).split(batch.targets.offsets.diff().tolist())


def _by_word(text: str, ids: list[int], scores: list[list[float]], tokenizer: Tokenizer) -> WordScores:
    """Aligns the token scores with the words of `text`.

    The decoded ids may differ from that text, because of a template's markup or a lossy tokenizer.
    """
    own, words = [*_decoded_words(ids, scores, tokenizer)], WORD.findall(text)
    sums = [[math.inf] * 3] * len(words)
    matcher = SequenceMatcher(None, [*map(str.lower, words)], [word for word, _ in own], autojunk=False)
    for at, own_at, size in matcher.get_matching_blocks():
        sums[at : at + size] = [each for _, each in own[own_at : own_at + size]]
    return WordScores([each[0] for each in sums], [each[1] for each in sums], [not each[2] for each in sums])


def _decoded_words(
    ids: list[int], scores: list[list[float]], tokenizer: Tokenizer
) -> Iterator[tuple[str, list[float]]]:
    """Yields each decoded word, with the summed scores of its tokens and of any punctuation before it."""
    text = tokenizer.decode(ids)
    words = [*WORD.finditer(text)]
    ends = [word.end() for word in words]
    sums = [[0.0] * 3 for _ in range(len(words) + 1)]
    for at in range(len(ids)):
        # The ids before it may end inside a character, which then decodes as another.
        start = len(commonprefix([text, tokenizer.decode(ids[:at])]))  # noqa: RUF071  (these are not paths)
        word = bisect_right(ends, start)
        sums[word] = [total + score for total, score in zip(sums[word], scores[at], strict=True)]
    return zip((word[0].lower() for word in words), sums, strict=False)
