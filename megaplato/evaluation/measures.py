"""Computes the metrics that `megaplato evaluate` reports, for each kind of model."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from megaplato.data.layouts import style_of
from megaplato.data.sample import Sample
from megaplato.data.shuffle import shuffled
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.evaluation import latents, text
from megaplato.evaluation.dialogues import NO_REPLIES, DialogueEntry
from megaplato.evaluation.skipping import warn_of_skipped, why_no_sample
from megaplato.evaluation.stop_words import STOP_WORDS
from megaplato.evaluation.tools import tool_measures
from megaplato.inference.loading import LoadedModel
from megaplato.inference.responder import Responder, load_ranker
from megaplato.inference.scoring import coherences, likelihood, scores
from megaplato.inference.settings import InferenceSettings
from megaplato.ingest.containers.encodings import listed_in
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.terminal import with_progress
from megaplato.text.templates.template import split_thought

log = logging.getLogger(__name__)

Metrics = dict[str, Any]  # numbers, and under "latents" the entries of latents.py

_NEGATIVES = 9
# In a chat template, a generated reply may be twice as long as the longest true one, and at least this many tokens.
_LEAST_REPLY, _LEAST_REASONED_REPLY = 256, 2048

_LABELS = {
    "samples": "samples",
    "skipped": "more samples, which the model cannot take",
    "tokens": "reply tokens, end tokens included",
    "perplexity": "perplexity",
    "bits_per_byte": "bits per byte of the replies, which compares models with different tokenizers",
    "posterior_perplexity": "perplexity with the posterior's z, which has read the reply (optimistic)",
    "latents_in_use": "values of z in use",
    "tool_accuracy": "right tool(s), where the true reply calls one",
    "argument_accuracy": "right tool(s) and arguments",
    "false_call_rate": "calls a tool, where the true reply does not",
    "text_samples": "samples whose true reply is text, on which words are compared",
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
    "accuracy": "accuracy on true and negative replies",
    "recall_at_1": "recall@1 of 10",
}
# The denominator of each rate. `describe` prints the two on one line.
_TOTAL_OF = {"tool_accuracy": "call_samples", "argument_accuracy": "call_samples", "false_call_rate": "no_call_samples"}


class _Likelihood(NamedTuple):
    """The likelihood metrics, and the replies that they cover."""

    metrics: Metrics
    replies: list[Utterance]  # those that were not skipped
    longest: int  # the tokens of the longest of them


def measure(
    model: StoredModel,
    entries: list[DialogueEntry],
    inference: InferenceSettings,
    limit: int | None,
    stop_words: Path | None,
) -> Metrics:
    """Returns all metrics that apply to this kind of model, on all replies or on a fixed random subset of `limit`."""
    ignored = {word.lower() for word in listed_in(stop_words)} if stop_words else STOP_WORDS
    pool = [entry.utterance for entry in entries if entry.is_in_loss]
    if not pool:
        raise UserError(NO_REPLIES)
    count = min(limit or len(pool), len(pool))
    replies = [pool[at] for at in sorted(shuffled(np.arange(count), len(pool), 0))]
    seed = inference.decoding["seed"] or 0  # so that an evaluation is reproducible

    if not objective_of(model.spec).writes_replies:
        if inference.ranker or any(value is not None for name, value in inference.decoding.items() if name != "seed"):
            raise UserError(f"{model.name} writes no replies, so decoding options do not apply.")
        ranker = load_ranker(model, inference.device, inference.dtype)
        return {"samples": len(replies)} | selection(ranker, replies, pool, seed)

    responder = replace(inference, decoding=inference.decoding | {"seed": seed}).responder(model)
    generator = responder.generator
    found, replies, longest = _likelihood(generator, replies)
    is_bounded = style_of(generator.layout).is_templated and inference.decoding["max_tokens"] is None
    if is_bounded:
        responder = _with_room_for(longest, responder)
    generated = [
        latents.BestReplies.of(each) for each in with_progress("Replying", responder.candidates(replies), len(replies))
    ]
    chosen = [each.chosen for each in generated]
    if is_bounded and (cut := sum(not each.has_ended for each in chosen)):
        most = responder.decoding.max_tokens
        log.warning("%s of the model's replies were cut off. --max-tokens raises the limit of %d.", f"{cut:,}", most)

    if responder.reply_format.has_calls:
        found |= tool_measures([each.tool_calls for each in chosen], replies)
    elif any(reply.tools for reply in replies):
        log.warning("This model's template writes calls in a form that is not known, so they are not measured.")
    in_words = [at for at, reply in enumerate(replies) if not reply.extras.calls]
    if len(in_words) < len(replies):
        found["text_samples"] = len(in_words)
    if in_words:
        found |= _text_metrics([chosen[at].text for at in in_words], [replies[at] for at in in_words], ignored)
    if responder.ranker and not inference.ranker:  # only the model's own ranker is evaluated with it
        found |= selection(responder.ranker, replies, pool, seed)
    if generator.objective.latents:
        shown = with_progress("Recognising", replies, len(replies))
        recognised = scores(generator, (reply.fitted(generator.layout, generator.tokenizer) for reply in shown))
        posteriors = (each["posterior"] for each in recognised)
        found["latents"] = latents.report([reply.text for reply in replies], posteriors, generated)
    return found


def _likelihood(generator: LoadedModel, replies: Sequence[Utterance]) -> _Likelihood:
    """Scores the replies. A chat template skips those that do not fit, while other sample layouts truncate them."""
    layout, tokenizer = generator.layout, generator.tokenizer
    lengths: dict[Utterance, int] = {}
    skipped: Counter[str] = Counter()

    def samples() -> Iterator[Sample]:
        for reply in with_progress("Scoring", replies, len(replies)):
            if sample := reply.scorable(layout, tokenizer):
                lengths[reply] = len(sample.targets)
                yield sample
            else:
                skipped[why_no_sample(reply, layout, tokenizer)] += 1
        if not lengths:
            raise UserError(f"The model can take none of these replies. For the first, {next(iter(skipped))}.")

    found = likelihood(generator, samples())
    warn_of_skipped(skipped, len(replies))
    counts = {"samples": len(lengths)} | ({"skipped": skipped.total()} if skipped else {})
    found["bits_per_byte"] = found["tokens"] * math.log2(found["perplexity"]) / _scored_bytes(generator, [*lengths])
    return _Likelihood(counts | found, [*lengths], max(lengths.values()))


def reply_bytes(reply: Utterance) -> int:
    """Returns a reply's UTF-8 bytes, plus one for its end. Reasoning and tool calls count without their markup."""
    texts = reply.text, reply.extras.reasoning, *(call.name + call.arguments for call in reply.extras.calls)
    return sum(len(text.encode()) for text in texts) + 1


def _scored_bytes(generator: LoadedModel, replies: Sequence[Utterance]) -> int:
    """Returns the total bytes of the replies. For a truncated reply, only the part that was scored counts."""
    layout, tokenizer = generator.layout, generator.tokenizer
    if style_of(layout).is_templated:
        return sum(map(reply_bytes, replies))
    texts = [reply.text for reply in replies]
    most = layout.max_response - 1
    return sum(
        len(text.encode()) + 1 if len(token_ids) < most else len(tokenizer.decode(token_ids[:most]).encode())
        for text, token_ids in zip(texts, tokenizer.encode(texts), strict=True)
    )


def _with_room_for(longest: int, responder: Responder) -> Responder:
    """Returns the responder with a lower `max_tokens`, since a model that never stops would fill its context."""
    decoding = responder.decoding
    thinks = responder.generator.layout.reasoning if decoding.think is None else decoding.think
    most = max(2 * longest, _LEAST_REASONED_REPLY if thinks else _LEAST_REPLY, decoding.min_tokens)
    return replace(responder, decoding=replace(decoding, max_tokens=min(most, decoding.max_tokens)))


def describe(metrics: Metrics) -> str:
    lines = []
    for key, value in metrics.items():
        if key == "latents":
            lines += ["", latents.describe(value)]
        elif key not in _TOTAL_OF.values():
            number = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
            lines.append(f"{number:>10}  {_LABELS.get(key, key)}")
            if key in _TOTAL_OF:
                total = metrics[_TOTAL_OF[key]]
                lines[-1] += f": {round(value * total):,} of {total:,}"
    return "\n".join(lines)


def _text_metrics(texts: Sequence[str], replies: Sequence[Utterance], stop_words: Collection[str]) -> Metrics:
    """Compares the generated replies with the true ones, and with their knowledge. Reasoning is left out."""
    generated = [split_thought(each)[1] for each in texts]
    references = [split_thought(reply.text)[1] for reply in replies]
    generated_words = [text.words_of(each) for each in generated]
    reference_words = [text.words_of(each) for each in references]

    metrics = {f"bleu_{order}": text.bleu(generated, references, order) for order in (1, 2, 4)}
    inflated = [text.inflated_bleu(*pair) for pair in zip(generated_words, reference_words, strict=True)]
    metrics["plato_bleu_1"] = fmean(first for first, _ in inflated)
    metrics["plato_bleu_2"] = fmean(second for _, second in inflated)
    plain = [[*map(text.without_punctuation, pair)] for pair in zip(generated_words, reference_words, strict=True)]
    metrics["word_f1"] = 100 * fmean(text.word_f1(*pair) for pair in plain)
    metrics["rouge_l"] = 100 * fmean(text.rouge_l(*pair) for pair in plain)
    metrics |= {f"distinct_{size}": text.distinct(generated_words, size) for size in (1, 2)}
    metrics["reply_words"] = fmean(map(len, generated_words))
    if grounded := [number for number, reply in enumerate(replies) if reply.knowledge]:
        known = [text.words_of(" ".join(replies[number].knowledge)) for number in grounded]
        overlap = text.knowledge_overlap([generated_words[number] for number in grounded], known, stop_words)
        metrics |= dict(zip(("knowledge_recall", "knowledge_precision", "knowledge_f1"), overlap, strict=True))
    return metrics


def selection(ranker: LoadedModel, replies: Sequence[Utterance], pool: Sequence[Utterance], seed: int) -> Metrics:
    """Measures how well a ranker tells each true reply from negatives, which are other replies of the `pool`.

    The accuracy is balanced: a true reply weighs as much as all of its negatives together.
    """
    tokenizer, layout = ranker.tokenizer, ranker.spec.sample_layout
    random = np.random.default_rng(seed % 2**63)
    encoded = [tuple(token_ids) for token_ids in tokenizer.encode([reply.text for reply in pool])]
    negative_count = min(_NEGATIVES, len(set(encoded)) - 1)
    if negative_count < 1:
        raise UserError("An evaluator needs negative replies, but all replies here are the same.")

    def choices(reply: Utterance) -> list[tuple[int, ...]]:
        """Returns the token ids of the true reply and then of its negatives, all distinct."""
        drawn = [tuple(tokenizer.encode([reply.text])[0])]
        while len(drawn) <= negative_count:
            other = encoded[random.integers(len(encoded))]
            if other not in drawn:
                drawn.append(other)
        return drawn

    shown = with_progress("Ranking", replies, len(replies))
    samples = (reply.fitted(layout, tokenizer, list(token_ids)) for reply in shown for token_ids in choices(reply))
    found = np.fromiter(coherences(ranker, samples), float).reshape(len(replies), -1)
    true, negatives = found[:, 0], found[:, 1:]
    metrics = {"accuracy": float((np.mean(true > 0.5) + np.mean(negatives <= 0.5)) / 2)}
    if negative_count == _NEGATIVES:
        metrics["recall_at_1"] = float(np.mean(true > negatives.max(1)))
    return metrics
