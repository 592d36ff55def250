"""What `megaplato evaluate` reports, for each kind of model."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from megaplato.data.sample import Sample
from megaplato.data.shuffle import shuffled
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.evaluation import latents, text
from megaplato.evaluation.dialogues import NO_REPLIES, Entry
from megaplato.evaluation.stop_words import STOP_WORDS
from megaplato.inference.loading import Loaded
from megaplato.inference.responder import load_ranker
from megaplato.inference.scoring import coherences, likelihood, scores
from megaplato.inference.settings import Inference
from megaplato.ingest.containers.encodings import listed_in
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.terminal import progress

T = TypeVar("T")
Measures = dict[str, Any]  # numbers, and under "latents" the entries of latents.py

_FALSE_REPLIES = 9

_LABELS = {
    "samples": "samples",
    "tokens": "reply tokens, end tokens included",
    "perplexity": "perplexity",
    "bits_per_byte": "bits per byte of the replies, which compares models with different tokenizers",
    "posterior_perplexity": "perplexity with the posterior's z, which has read the reply (optimistic)",
    "latents_in_use": "values of z in use",
    **{f"bleu_{order}": f"BLEU-{order} (standard, 0 to 100)" for order in (1, 2, 4)},
    **{
        f"plato_bleu_{order}": f"BLEU-{order} as in PLATO's tables (inflated: a copy scores over 1)" for order in (1, 2)
    },
    "word_f1": "word F1 against the true reply (0 to 100)",
    "rouge_l": "ROUGE-L (0 to 100)",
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


def measure(
    model: StoredModel, entries: list[Entry], inference: Inference, limit: int | None, stop_words: Path | None
) -> Measures:
    """All measures that apply to this kind of model, on the entries' replies or on a fixed random `limit` of them."""
    ignored = {word.lower() for word in listed_in(stop_words)} if stop_words else STOP_WORDS
    targets = (entry.utterance for entry in entries if entry.is_target)
    pool = [reply for reply in targets if reply.before and reply.text.strip()]
    if not pool:
        raise UserError(NO_REPLIES)
    count = min(limit or len(pool), len(pool))
    replies = [pool[at] for at in sorted(shuffled(np.arange(count), len(pool), 0))]
    seed = inference.decoding["seed"] or 0  # a measurement should repeat
    found: Measures = {"samples": len(replies)}

    if not objective_of(model.spec).writes_replies:
        if inference.ranker or any(value is not None for name, value in inference.decoding.items() if name != "seed"):
            raise UserError(f"{model.name} writes no replies, so decoding options do not apply.")
        return found | selection(load_ranker(model, inference.device, inference.dtype), replies, pool, seed)

    responder = replace(inference, decoding=inference.decoding | {"seed": seed}).responder(model)
    found |= likelihood(responder.generator, _samples("Scoring", model, replies))
    found["bits_per_byte"] = found["tokens"] * math.log2(found["perplexity"]) / _scored_bytes(model, replies)
    written = [latents.Written.of(each) for each in _counted("Replying", responder.candidates(replies), len(replies))]
    found |= _written_replies([each.chosen.text for each in written], replies, ignored)
    if responder.ranker and not inference.ranker:  # only the model's own ranker is part of its measure
        found |= selection(responder.ranker, replies, pool, seed)
    if responder.generator.objective.latents:
        recognised = scores(responder.generator, _samples("Recognising", model, replies))
        posteriors = (each["posterior"] for each in recognised)
        found["latents"] = latents.report([reply.text for reply in replies], posteriors, written)
    return found


def _samples(work: str, model: StoredModel, replies: Sequence[Utterance]) -> Iterator[Sample]:
    return (each.fitted(model.spec.sample_layout, model.tokenizer) for each in _counted(work, replies, len(replies)))


def _scored_bytes(model: StoredModel, replies: Sequence[Utterance]) -> int:
    """In UTF-8. A reply's end counts as one, and of a reply that is cut only the part that was scored counts."""
    most = model.spec.sample_layout.max_response - 1
    texts = [reply.text for reply in replies]
    return sum(
        len(text.encode()) + 1 if len(pieces) < most else len(model.tokenizer.decode(pieces[:most]).encode())
        for text, pieces in zip(texts, model.tokenizer.encode(texts), strict=True)
    )


def describe(measures: Measures) -> str:
    lines = []
    for key, value in measures.items():
        if key == "latents":
            lines += ["", latents.describe(value)]
        else:
            number = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
            lines.append(f"{number:>10}  {_LABELS.get(key, key)}")
    return "\n".join(lines)


def _written_replies(written: Sequence[str], replies: Sequence[Utterance], stop_words: Collection[str]) -> Measures:
    """Compares the model's own replies with the true ones, and with their knowledge."""
    references = [reply.text for reply in replies]
    written_words = [text.words_of(each) for each in written]
    reference_words = [text.words_of(each) for each in references]

    measures = {f"bleu_{order}": text.bleu(written, references, order) for order in (1, 2, 4)}
    inflated = [text.inflated_bleu(*pair) for pair in zip(written_words, reference_words, strict=True)]
    measures["plato_bleu_1"] = fmean(first for first, _ in inflated)
    measures["plato_bleu_2"] = fmean(second for _, second in inflated)
    plain = [[*map(text.without_punctuation, pair)] for pair in zip(written_words, reference_words, strict=True)]
    measures["word_f1"] = 100 * fmean(text.word_f1(*pair) for pair in plain)
    measures["rouge_l"] = 100 * fmean(text.rouge_l(*pair) for pair in plain)
    measures |= {f"distinct_{size}": text.distinct(written_words, size) for size in (1, 2)}
    measures["reply_words"] = fmean(map(len, written_words))
    if grounded := [number for number, reply in enumerate(replies) if reply.knowledge]:
        known = [text.words_of(" ".join(replies[number].knowledge)) for number in grounded]
        overlap = text.knowledge_overlap([written_words[number] for number in grounded], known, stop_words)
        measures |= dict(zip(("knowledge_recall", "knowledge_precision", "knowledge_f1"), overlap, strict=True))
    return measures


def selection(ranker: Loaded, replies: Sequence[Utterance], pool: Sequence[Utterance], seed: int) -> Measures:
    """How well a ranker tells each true reply from false ones, which are other texts of the `pool`.

    Accuracy weighs a true pair as much as all of its false ones.
    """
    tokenizer, layout = ranker.tokenizer, ranker.spec.sample_layout
    random = np.random.default_rng(seed % 2**63)
    encoded = [tuple(pieces) for pieces in tokenizer.encode([reply.text for reply in pool])]
    false_count = min(_FALSE_REPLIES, len(set(encoded)) - 1)
    if false_count < 1:
        raise UserError("An evaluator needs false replies, and all replies here are the same.")

    def choices(reply: Utterance) -> list[tuple[int, ...]]:
        """The true reply and then the false ones, all different."""
        drawn = [tuple(tokenizer.encode([reply.text])[0])]
        while len(drawn) <= false_count:
            other = encoded[random.integers(len(encoded))]
            if other not in drawn:
                drawn.append(other)
        return drawn

    shown = _counted("Ranking", replies, len(replies))
    samples = (reply.fitted(layout, tokenizer, list(pieces)) for reply in shown for pieces in choices(reply))
    found = np.fromiter(coherences(ranker, samples), float).reshape(len(replies), -1)
    true, false = found[:, 0], found[:, 1:]
    measures = {"accuracy": float((np.mean(true > 0.5) + np.mean(false <= 0.5)) / 2)}
    if false_count == _FALSE_REPLIES:
        measures["recall_at_1"] = float(np.mean(true > false.max(1)))
    return measures
