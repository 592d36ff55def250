"""Compares `megaplato finetune objective.name=dpo` with TRL's DPOTrainer: an epoch of SmolLM2 on the same pairs.

    python benchmarks/dpo.py [FILE]

With no file, it plants a preference in the quick start's chats: for replies that go on to ask a question. The
environment variable TRL can give TRL's settings as JSON, to skip the search for the fastest. docs/performance.md has
the method.
"""

import json
import math
import os
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from finetuning import SEED, SORTED, WARMUP, trl_command
from transformers import logging
from turns import TimedCommand, run_interleaved

from megaplato.config import ObjectiveConfig
from megaplato.data.comparisons.index import PairIndex
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.corpus import Corpus
from megaplato.data.mixture import Mixture
from megaplato.evaluation.comparison.preferences import (
    compare_preferences,
    describe_preferences,
    held_out_pairs,
    score_pairs,
)
from megaplato.inference.responder import Responder, best
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.exporting.hf import export_hugging_face
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.weights import StoredModel
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model
from megaplato.text.message import Message
from megaplato.training.compose import compose_runs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS = {"valid": 1, "train": 180_000, "test": 360_000}  # summed over messages. Validation gets one conversation
PLANTED_PAIRS = 1000
PAIRS_PER_STEP, TRIAL_PAIRS, WRITTEN_REPLIES = 16, 8, 48
LEARNING_RATE = 2e-5  # which `finetune` chooses for this model
LOSS = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, ObjectiveConfig.nll_weight], "beta": ObjectiveConfig.beta}
STORED = {"precompute_ref_log_probs": True}
TRIALS: list[tuple[int, dict[str, Any]]] = [(1, {}), (1, STORED), (2, SORTED), (4, SORTED), (8, SORTED)]
if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    TRIALS = [(size, {**way, "bf16": True}) for size, way in TRIALS]

Pairs = list[dict[str, Any]]  # as TRL takes them


def planted() -> Iterator[Message]:
    """Yields pairs in which the true reply is followed by a random question (chosen) or statement (rejected)."""
    chats, draw = [each for each in read_chitchat() if 20 < len(each.text) < 120], random.Random(0)
    asking, telling = ([each.text for each in chats if ("?" in each.text) == asks] for asks in (True, False))
    exchanges = [pair for pair in pairwise(chats) if pair[1].parent == pair[0].id and "?" not in pair[1].text]
    for number, (message, reply) in enumerate(draw.sample(exchanges, PLANTED_PAIRS)):
        yield Message(str(number), "message", None, "user", message.text)
        for rank, endings in enumerate((asking, telling)):
            text = f"{reply.text} {draw.choice(endings)}"
            yield Message(str(number), str(rank), "message", "assistant", text, rank=rank)


def random_parts(messages: Iterable[Message]) -> dict[str, list[Message]]:
    """Splits whole conversations that have a rated reply. Training and test get at most half of the text each."""
    threads = defaultdict(list)
    for message in messages:
        threads[message.thread].append(replace(message, split=None))
    rated = [own for own in threads.values() if any(message.is_rated for message in own)]
    random.Random(0).shuffle(rated)
    half = sum(len(message.text) for own in rated for message in own) // 2
    parts: dict[str, list[Message]] = defaultdict(list)
    for split, room in CHARACTERS.items():
        room = min(room, half)
        while room > 0 and rated:
            parts[split] += (own := rated.pop())
            room -= sum(len(message.text) for message in own)
    return parts


def pairs_of(mixture: ComparisonMixture) -> Pairs:
    found = mixture.comparisons(mixture.keys("train", np.arange(mixture.size("train"))))
    pairs: Pairs = []
    for chosen, rejected in ([found.samples[at] for at in pair] for pair in found.pairs.tolist()):
        prompt = chosen.tokens[: chosen.prefix + 1]
        if prompt != rejected.tokens[: rejected.prefix + 1]:
            sys.exit("TRL takes one prompt for both replies of a pair, and these have different speakers.")
        length = max(len(chosen.tokens), len(rejected.tokens))
        pairs.append(
            {"prompt_ids": prompt, "chosen_ids": chosen.targets, "rejected_ids": rejected.targets, "length": length}
        )
    random.Random(0).shuffle(pairs)
    return pairs


def best_settings(folder: Path, pairs: Pairs) -> dict[str, Any]:
    """Returns TRL's fastest settings, timed on a few pairs of median length so that padding is as in a sorted epoch."""
    trial = sorted(pairs, key=lambda each: each["length"])[len(pairs) // 2 :][:TRIAL_PAIRS]
    fastest, *others = [
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": PAIRS_PER_STEP // size, **way}
        for size, way in TRIALS
    ]
    for at in range(0, len(others), 2):  # three at a time, interleaved, since they differ by less than the noise
        rivals = [fastest, *others[at : at + 2]]
        run_interleaved(sides := [trl_command(folder, trial, settings | LOSS) for settings in rivals])
        for side, settings in zip(sides, rivals, strict=True):
            print(f"  {side.step_seconds:6.1f} s, {side.peak_gb:.2f} GB: {settings}", flush=True)
        fastest = rivals[np.argmin([side.step_seconds for side in sides])]
    return fastest


def train_both(parts: dict[str, list[Message]], folder: Path) -> None:
    paths = f"init.path={folder / 'start'}", f"data.path={folder / 'corpus'}"
    layout = compose_runs(["+experiment=finetune", *paths]).whole.data.sample_layout
    mixture = ComparisonMixture(Mixture.open(str(folder / "corpus")), layout, PairIndex, 0)
    pairs = pairs_of(mixture)
    steps = math.ceil(len(pairs) / PAIRS_PER_STEP)
    settings = json.loads(os.environ.get("TRL", "null")) or best_settings(folder, pairs)
    settings["gradient_accumulation_steps"] = PAIRS_PER_STEP // settings["per_device_train_batch_size"]

    # A step ends short of its budget by about half an excerpt.
    target_counts = mixture.target_counts(mixture.keys("train", np.arange(mixture.size("train"))), layout)
    batch_tokens = round(target_counts.sum() / steps + (target_counts**2).sum() / target_counts.sum() / 2)
    keys = ["objective.name=dpo", f"train.batch_tokens={batch_tokens}", f"train.warmup={WARMUP}", "train.epochs=1"]
    keys += [f"train.lr={LEARNING_RATE}", f"seed={SEED}", "valid.every=1000", "valid.at_start=false", "log.every=1000"]
    keys += ["wandb.mode=disabled", f"checkpoint.every={steps * 2 // 3}"]  # one save in mid-run, so its memory counts
    for split in "train", "valid":
        (folder / f"{split}.jsonl").write_text("\n".join(message.to_json() for message in parts[split]))
    files = folder / "train.jsonl", "--valid", folder / "valid.jsonl", "--from", folder / "start"
    ours = TimedCommand([sys.executable, "-m", "megaplato", "finetune", *files, "--out", folder / "run", *keys])
    run_interleaved([ours, theirs := trl_command(folder, pairs, settings | LOSS | {"learning_rate": LEARNING_RATE})])

    facts = open_model(folder / "run").history[-1]
    seconds = ours.validations[-1][0] - ours.lines_with("Scoring the replies")[0][0]
    their_tokens = sum(2 * len(each["prompt_ids"]) + len(each["chosen_ids"] + each["rejected_ids"]) for each in pairs)
    print(f"{len(pairs):,} pairs. TRL's settings: {settings}")
    print(f"{'rows':>18}{'steps':>7}{'steps s':>9}{'whole s':>9}{'peak GB':>9}")
    for name, side, tokens, taken, own_seconds in (
        ("megaplato", ours, facts["tokens"], facts["steps"], seconds),
        ("TRL", theirs, their_tokens, steps, theirs.step_seconds),
    ):
        print(f"{name:10}{tokens:8,}{taken:7}{own_seconds:9.1f}{side.seconds:9.1f}{side.peak_gb:9.2f}")
    print(f"megaplato's steps, with the reference's scores, are {theirs.step_seconds / seconds:.2f} times as fast.")


def measure(models: dict[str, StoredModel], corpus: Corpus) -> None:
    """Runs each model on the test split in the same way. The first is the one that the others started from."""
    held_out = held_out_pairs(corpus, "test", [*models.values()], None)
    requests = [*{pair.chosen.before: pair.chosen for pair in held_out.pairs}.values()][:WRITTEN_REPLIES]
    judged = []
    for name, model in models.items():
        responder = Responder.load(model, None, "cpu", None, seed=0, max_tokens=96)
        judged.append(score_pairs(responder.generator, held_out))
        print(f"\n{name}:")
        if len(judged) > 1:
            figures = compare_preferences(held_out, judged[0], judged[-1], ObjectiveConfig.beta)
            print(*describe_preferences(figures, "held-out"), sep="\n")
        written = [*map(best, responder.candidates(requests))]
        asking, tokens = sum("?" in each.text for each in written), np.mean([each.tokens for each in written])
        print(f"Of {len(written)} replies that it writes, {asking} ask a question. They have {tokens:.0f} tokens each.")


if __name__ == "__main__":
    logging.disable_progress_bar()
    print("\nWith DPO", flush=True)
    parts = random_parts(DialogueFiles([Path(sys.argv[1])]).linked() if sys.argv[1:] else planted())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(start := open_hugging_face(MODEL), folder / "start")
        export_hugging_face(start, folder / "base")
        prepare(parts, folder / "corpus", start.tokenizer)
        train_both(parts, folder)
        sys.stdout.flush()
        models = {
            "before": start,
            "megaplato": open_model(folder / "run"),
            "TRL": open_hugging_face(str(folder / "trl")),
        }
        measure(models, Corpus(folder / "corpus"))
