"""Does a model use its context? Compares its validation perplexity with two baselines on the same replies.

python benchmarks/listening.py MODEL CORPUS
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megaplato.cli.failures import reporting_failures
from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.sample import Sample
from megaplato.inference.loading import LoadedModel, load
from megaplato.inference.scoring import scores
from megaplato.storage.locate import open_model


def targets(samples: list[Sample]) -> list[int]:
    return [token for sample in samples for token in sample.targets]


def perplexity(model: LoadedModel, samples: Sequence[Sample | None]) -> float:
    found = scores(model, samples)
    return math.exp(-np.mean([value for each in found for value in each.get("token_logprobs", ())]))


def main(model_path: str, corpus_path: str) -> None:
    model, corpus = load(open_model(Path(model_path)), "cpu", "fp32"), Corpus(Path(corpus_path))
    layout = model.spec.sample_layout
    training = [sample for reply in corpus.replies["train"] if (sample := corpus.sample(reply, layout))]
    valid = {reply: sample for reply in corpus.replies["valid"] if (sample := corpus.sample(reply, layout))}
    samples = [*valid.values()]

    counts = 1 + np.bincount(targets(training), minlength=corpus.tokenizer.size)
    unigram = math.exp(-np.log(counts / counts.sum())[targets(samples)].mean())
    mismatched = []
    for reply, other in zip(valid, np.random.default_rng(0).permutation([*valid]), strict=True):
        history = corpus.path_to_root(corpus.nodes["parent"][other])
        mismatched.append(style_of(layout).lay_out(history, next(corpus.path_to_root(reply)), [], corpus.tokenizer))

    true, shuffled = perplexity(model, samples), perplexity(model, mismatched)
    print(f"Validation perplexity on {len(samples):,} replies: {true:.1f}")
    print(f"  a unigram model:        {unigram:.1f} ({unigram / true:.1f} times as high)")
    print(f"  with shuffled contexts: {shuffled:.1f} ({shuffled / true - 1:.1%} higher)")


if __name__ == "__main__":
    with reporting_failures():
        main(*sys.argv[1:])
