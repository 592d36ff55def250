"""Times stage 2.1's bag-of-words head, forward and backward, against a form that has logits for every token."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.profiler import profile

from megaplato.config import Config, ObjectiveConfig
from megaplato.data.corpus import Corpus
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import initial_weights
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network, model_from
from megaplato.parallel.layers import Targets
from megaplato_kernels.bow.bags import Bags

ROUNDS = 20


def peak_megabytes(work: Callable[[], object]) -> float:
    with profile(profile_memory=True) as profiled:
        work()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))) / 2**20


def compare_bow_heads(config: Config) -> None:
    corpus, objective, budget = Corpus(Path(config.data.path)), ObjectiveConfig("latent"), config.train.batch_tokens
    spec = ModelSpec.of(config.model, config.data.sample_layout, corpus.tokenizer.size, objective)
    weights = initial_weights(objective_of(spec).parameter_shapes(), 0.02, 0, torch.device("cpu"))
    model = build_network(model_from(spec, corpus.tokenizer, weights))
    loader = Loader(
        Mixture([[corpus]]), "train", spec.sample_layout, 0, objective_of(spec), budget, 2 * budget, ReplicaShare()
    )
    steps = [step.batches[0].targets for step in islice(loader.steps(0, None), ROUNDS)]

    def per_sample(hidden_states: Tensor, bags: Bags) -> Tensor:
        return model.tokens.bag_log_probabilities(model.bow(hidden_states, model.tokens), bags, None)

    def per_token(hidden_states: Tensor, bags: Bags) -> Tensor:
        return model.bow(hidden_states[bags.rows], model.tokens, Targets(bags.ids, None, summed=True))

    def run(form: Callable[[Tensor, Bags], Tensor], bags: Bags) -> float:
        hidden_states = torch.randn(len(bags), spec.hidden, requires_grad=True)
        started = time.perf_counter()
        torch.autograd.grad(
            form(hidden_states, bags).sum(), [hidden_states, model.tokens.weight, *model.bow.parameters()]
        )
        return time.perf_counter() - started

    forms, largest = (per_sample, per_token), max(steps, key=lambda bags: len(bags.ids))
    peaks = [peak_megabytes(partial(run, form, largest)) for form in forms]  # this also warms both up
    seconds = np.mean([[run(form, bags) for form in forms] for bags in steps], axis=0)
    tokens = sum(len(bags.ids) for bags in steps) / sum(map(len, steps))
    print(f"\nThe BOW head on a step's replies, of {tokens:.1f} tokens on average:")
    for name, taken, peak in zip(("a row a sample", "a row a token"), seconds, peaks, strict=True):
        print(f"  {name:16}{1000 * taken:7.1f} ms, {peak:6.1f} MB at the peak")
    print(f"{seconds[1] / seconds[0]:.1f} times as fast")
