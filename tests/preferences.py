"""Rated conversations, and a step of a preference objective with no engine."""

import random
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch

from megaplato.config import ObjectiveConfig
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare
from megaplato.model.dropout import NO_DROPOUT
from megaplato.objectives import objective_of
from megaplato.objectives.metric_sums import MetricSums
from megaplato.objectives.objective import MicroBatch
from megaplato.objectives.prediction import reply_log_probabilities
from megaplato.text.message import Message


@cache
def texts():
    return sorted({each.text for each in islice(read_chitchat(), 3000) if len(each.text) < 45})


def rated_forest(seed, trees, speakers=("user", "assistant"), depth=4, widest=4):
    """Every second level has ranks with ties, or thumbs. With more than two speakers, siblings' prompts differ."""
    draw, messages = random.Random(seed), []

    def grow(thread, parent, level):
        is_reply, by_thumbs = level % 2, draw.random() < 0.25
        for text in draw.sample(texts(), draw.randint(2, widest) if is_reply else 1):
            speaker = draw.choice(speakers[1:]) if is_reply else speakers[0]
            message = Message(thread, str(len(messages)), parent, speaker, text, target=bool(is_reply))
            if is_reply:
                message.thumb, message.rank = (draw.random() < 0.6, None) if by_thumbs else (None, draw.randint(0, 3))
            messages.append(message)
            if level + 1 < depth and (not is_reply or draw.random() < 0.6):
                grow(thread, message.id, level + 1)

    for number in range(trees):
        grow(f"{seed}-{number}", None, 0)
    return messages


def prepared(messages, folder, tokenizer):
    prepare({"train": messages}, folder, tokenizer, CorpusRecipe(ReadOptions(redact=False), valid_share=0))
    return Mixture.open(str(folder))


def trained_by(stored, name, **settings):
    return replace(stored, spec=replace(stored.spec, objective=ObjectiveConfig(name, **settings)))


def whole_step(corpus, spec, micro_tokens=300):
    """Returns all of a corpus's comparisons as one step, after its loader."""
    objective = objective_of(spec)
    mixture = ComparisonMixture(corpus, spec.sample_layout, objective.comparisons, 0)
    loader = Loader(mixture, "train", spec.sample_layout, 0, objective, 10**6, micro_tokens, ReplicaShare())
    return loader, next(loader.steps(0, loader.epoch_size))


def step_loss(corpus, model, reference=None):
    """Returns the loss and the metrics of that step, which are computed as the engine does."""
    objective = objective_of(model.spec)
    loader, step = whole_step(corpus, model.spec)
    if reference:
        loader.corpus.reference = scores = np.zeros(len(loader.corpus.reference))
        for batch in *step.batches.values(), *step.previews.values():
            with torch.no_grad():
                found = reply_log_probabilities(reference, batch, objective.states(reference, batch), None)
            scores[batch.extras["places"].numpy()] = found.numpy()
        step = next(loader.steps(0, loader.epoch_size))

    def run(batches, previewed):
        weights = 1 / torch.tensor([*map(objective.counts, step.batches.values())]).sum(0)
        metric_sums = MetricSums(objective.sums, torch.device("cpu"))
        micros = (MicroBatch(batch, NO_DROPOUT, *weights, metric_sums, previewed) for batch in batches.values())
        loss = sum(objective.run_stage(model, micro, 0, range(model.spec.layers), None).loss for micro in micros)
        return loss, dict(zip(objective.sums, metric_sums.values.tolist(), strict=True))

    with torch.no_grad():
        _, previewed = run(step.previews, None)
    loss, sums = run(step.batches, previewed)
    return loss, objective.metrics(sums)
