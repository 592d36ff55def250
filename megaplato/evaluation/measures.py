"""What `megaplato evaluate` reports, for each kind of model."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch

from megaplato.data.utterances import Utterance
from megaplato.errors import DivergedError, UserError
from megaplato.evaluation import text
from megaplato.inference.loading import Loaded
from megaplato.inference.responder import Responder, best
from megaplato.inference.scoring import chunks, coherences, scoring_objective
from megaplato.objectives.latent import Latent, latents_in_use
from megaplato.objectives.objective import perplexity
from megaplato.terminal import progress

T = TypeVar("T")
Measures = dict[str, float]

_FALSE_REPLIES = 9

LABELS = {
    "samples": "samples",
    "tokens": "reply tokens, end tokens included",
    "perplexity": "perplexity",
    "posterior_perplexity": "perplexity with the posterior's z, which has read the reply (optimistic)",
    "latents_in_use": "values of z in use",
    **{f"bleu_{order}": f"BLEU-{order} (standard, 0 to 100)" for order in (1, 2, 4)},
    **{
        f"plato_bleu_{order}": f"BLEU-{order} as in PLATO's tables (inflated: a copy scores over 1)" for order in (1, 2)
    },
    **{f"distinct_{size}": f"Distinct-{size}" for size in (1, 2)},
    "reply_words": "words in a reply",
    "knowledge_recall": "knowledge recall",
    "knowledge_precision": "knowledge precision",
    "knowledge_f1": "knowledge F1",
    "accuracy": "accuracy on true against false pairs",
    "recall_at_1": "recall@1 of 10",
}


def _counted(work: str, items: Iterable[T], total: int) -> Iterator[T]:
    with progress(work, total) as advance:
        for item in items:
            yield item
            advance(1)


def likelihood(generator: Loaded, replies: Sequence[Utterance]) -> Measures:
    """A latent model's perplexity is marginal: a reply's probability is its mean over the K values of z."""
    (model, tokenizer), objective = generator, scoring_objective(generator.model)
    samples = (
        reply.fitted(model.spec.sample_layout, tokenizer) for reply in _counted("Scoring", replies, len(replies))
    )
    tokens, given_z, marginal, chosen = 0, 0.0, 0.0, Counter[int]()
    for chunk in chunks(samples):
        with torch.inference_mode():
            scored = objective.score(model, chunk, tokenizer.mask)
            if isinstance(objective, Latent):
                marginal += sum(objective.marginal_log_probabilities(model, chunk, tokenizer.mask))
                chosen.update(int(np.argmax(each["posterior"])) for each in scored)
        tokens += sum(len(each["token_logprobs"]) for each in scored)
        given_z += sum(sum(each["token_logprobs"]) for each in scored)
    if not math.isfinite(given_z):
        raise DivergedError
    if not chosen:
        return {"tokens": tokens, "perplexity": perplexity(-given_z / tokens)}
    return {
        "tokens": tokens,
        "perplexity": perplexity(-marginal / tokens),
        "posterior_perplexity": perplexity(-given_z / tokens),
        "latents_in_use": latents_in_use(list(chosen.values()), model.spec.objective.latents),
    }


def written_replies(responder: Responder, replies: Sequence[Utterance], stop_words: Collection[str]) -> Measures:
    written = [best(found).text for found in _counted("Replying", responder.candidates(replies), len(replies))]
    references = [reply.text for reply in replies]
    ours, theirs = ([*map(text.words_of, texts)] for texts in (written, references))
    measures = {f"bleu_{order}": text.bleu(written, references, order) for order in (1, 2, 4)}
    for order, column in enumerate(zip(*map(text.inflated_bleu, ours, theirs), strict=True), 1):
        measures[f"plato_bleu_{order}"] = fmean(column)
    measures |= {f"distinct_{size}": text.distinct(ours, size) for size in (1, 2)}
    measures["reply_words"] = fmean(map(len, ours))
    if grounded := [number for number, reply in enumerate(replies) if reply.knowledge]:
        known = [text.words_of(" ".join(replies[number].knowledge)) for number in grounded]
        overlap = text.knowledge_overlap([ours[number] for number in grounded], known, stop_words)
        measures |= dict(zip(("knowledge_recall", "knowledge_precision", "knowledge_f1"), overlap, strict=True))
    return measures


def selection(evaluator: Loaded, replies: Sequence[Utterance], pool: Sequence[Utterance], seed: int) -> Measures:
    """False replies are other texts of the `pool`. Accuracy weighs a true pair as much as all of its false ones."""
    (model, tokenizer), random = evaluator, np.random.default_rng(seed % 2**63)
    encoded = [tuple(pieces) for pieces in tokenizer.encode([reply.text for reply in pool])]
    if (count := min(_FALSE_REPLIES, len({*encoded}) - 1)) < 1:
        raise UserError("An evaluator needs false replies, and all replies here are the same.")

    def choices(reply: Utterance) -> Iterable[tuple[int, ...]]:
        drawn = dict.fromkeys([tuple(tokenizer.encode([reply.text])[0])])
        while len(drawn) <= count:
            drawn.setdefault(encoded[random.integers(len(encoded))])
        return drawn

    shown = _counted("Ranking", replies, len(replies))
    samples = (
        reply.fitted(model.spec.sample_layout, tokenizer, [*pieces]) for reply in shown for pieces in choices(reply)
    )
    found = np.fromiter(coherences(model, tokenizer.mask, samples), float).reshape(len(replies), -1)
    true, false = found[:, 0], found[:, 1:]
    measures = {"accuracy": float((np.mean(true > 0.5) + np.mean(false <= 0.5)) / 2)}
    return measures | {"recall_at_1": float(np.mean(true > false.max(1)))} if count == _FALSE_REPLIES else measures
