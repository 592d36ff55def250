"""Compares `megaplato finetune` with TRL's SFTTrainer: one epoch from SmolLM2-135M, over the same replies.

    python benchmarks/finetuning.py [FILE [VALIDATION_FILE]]

It compares training all weights, and then LoRA. The environment variable METHODS can name just one, all or lora, or be
empty. docs/performance.md has the method.
"""

import json
import math
import os
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, logging
from turns import TimedCommand, run_interleaved

from megaplato.data.chats.mixture import samples_for
from megaplato.data.corpus import Corpus
from megaplato.data.mixture import Mixture
from megaplato.engine.hardware import choose_dtype
from megaplato.ingest.chitchat import read_chitchat
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.interop.exporting.hf import export_hugging_face
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.bases import merged
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import write_model
from megaplato.text.message import Message
from megaplato.tracking.speed import matmul_flops
from megaplato.training.compose import compose_runs
from megaplato_kernels.linear import linear

MODEL = "HuggingFaceTB/SmolLM2-135M"
REPLY_CHARACTERS = {"train": 50_000, "valid": 15_000}
STEPS, WARMUP = 20, 2
METHODS = {"all": {"learning_rate": 2e-4, "rank": 0}, "lora": {"learning_rate": 2e-3, "rank": 16}}
TRIAL_SEQUENCES = 16
SORTED, FLATTENED = {"train_sampling_strategy": "group_by_length"}, {"padding_free": True}
TRIALS: list[tuple[int, dict[str, Any]]] = [(1, {}), (2, SORTED), (4, SORTED), (8, SORTED), (4, FLATTENED)]
# bf16 is TRL's default. It is many times slower on a CPU for which oneDNN has no bf16 matmuls.
if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
    TRIALS += [(size, {**way, "bf16": True}) for size, way in TRIALS]
SEED = int(os.environ.get("SEED", "0"))  # it seeds the order in which each side takes the same replies

Sequences = list[dict[str, list[int]]]  # as TRL takes them: input_ids, and a completion_mask


def trees_of(messages: Iterable[Message]) -> list[list[Message]]:
    """Returns each conversation's messages, parents first, with the replies to train on marked.

    In chats that offer tools, those are the assistant's turns. Otherwise, if no conversation has over two speakers,
    they are every second turn.
    """
    children = defaultdict(list)
    for message in messages:
        children[message.thread, message.parent].append(message)
    trees = []
    for root in [each for (_, parent), found in children.items() if parent is None for each in found]:
        tree = [(root, 0)]
        for message, depth in tree:
            tree += [(child, depth + 1) for child in children.get((message.thread, message.id), ())]
        trees.append(tree)
    has_tools = any(message.tools for tree in trees for message, _ in tree)
    are_groups = any(len({message.speaker for message, _ in tree}) > 2 for tree in trees)

    def in_loss(message: Message, depth: int) -> bool:
        return message.speaker == "assistant" if has_tools else are_groups or depth % 2 == 1

    return [
        [replace(each, thread=str(number), split=None, target=in_loss(each, depth)) for each, depth in tree]
        for number, tree in enumerate(trees)
        if len(tree) > 1
    ]


def random_parts(trees: list[list[Message]]) -> dict[str, list[Message]]:
    random.Random(0).shuffle(trees)
    parts: dict[str, list[Message]] = defaultdict(list)
    for split, room in REPLY_CHARACTERS.items():
        while room > 0 and trees:
            parts[split] += (tree := trees.pop())
            room -= sum(len(message.text) for message in tree[1:] if message.target)
    return parts


def sequences_of(corpus: Corpus, split: str, layout: Any) -> Sequences:
    """Returns the fewest sequences that have each reply in the loss once, in the context that megaplato gives it.

    For a tree, that is a path to each leaf.
    """
    samples = [sample for reply in corpus.replies[split].tolist() if (sample := corpus.sample(reply, layout))]
    found: Sequences = []
    for sample in sorted(samples, key=lambda sample: -len(sample.tokens)):
        length = len(sample.tokens)
        fitting = (each for each in found if each["input_ids"][:length] == sample.tokens)
        sequence = next((each for each in fitting if not each["completion_mask"][length - 1]), None)
        if sequence is None:
            found.append(sequence := {"input_ids": sample.tokens, "completion_mask": [0] * length})
        sequence["completion_mask"][sample.prefix + 1 : length] = [1] * len(sample.targets)
    random.Random(0).shuffle(found)
    return found


@torch.no_grad()
def validation_loss(folder: Path, sequences: Sequences) -> float:
    """Returns an exported model's mean loss per token. transformers computes it for both sides."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = 0.0
    for each in sequences:
        ids, in_loss = torch.tensor([each["input_ids"]]), torch.tensor([each["completion_mask"]]) == 1
        total += model(ids, labels=ids.where(in_loss, -100)).loss.item() * sum(each["completion_mask"])
    return total / sum(sum(each["completion_mask"]) for each in sequences)


def trl_command(folder: Path, sequences: Sequences, settings: dict[str, Any]) -> TimedCommand:
    file = Path(tempfile.mkdtemp(dir=folder), "sequences.jsonl")
    file.write_text("\n".join(map(json.dumps, sequences)))
    schedule = {"warmup_steps": WARMUP, "lr_scheduler_type": "linear", "seed": SEED}
    script = Path(__file__).with_name("trl_peer.py")
    return TimedCommand(
        [sys.executable, script, folder / "base", file, folder / "trl", json.dumps(schedule | settings)]
    )


def best_settings(folder: Path, sequences: Sequences, per_step: int, method: dict[str, Any]) -> dict[str, Any]:
    """Returns TRL's fastest settings, timed on a few sequences of median length, so padding is as in a sorted epoch."""
    trial = sorted(sequences, key=lambda each: len(each["input_ids"]))[len(sequences) // 2 :][:TRIAL_SEQUENCES]
    found = []
    for size, way in TRIALS:
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": per_step // size, **way}
        run_interleaved([side := trl_command(folder, trial, settings | method)])
        print(f"  {side.step_seconds:6.1f} s, {side.peak_gb:.2f} GB: {settings}", flush=True)
        found.append((side.step_seconds, settings))
    return min(found, key=lambda each: each[0])[1]


def parts_of(files: Sequence[str]) -> dict[str, list[Message]]:
    """Returns the splits: two files whole, or else random subsets of one file or of the quick start's chats."""
    read = [trees_of(DialogueFiles([Path(file)]).linked()) for file in files]
    if len(read) < 2:
        return random_parts(read[0] if read else trees_of(read_chitchat()))
    return {split: list(chain(*trees)) for split, trees in zip(REPLY_CHARACTERS, read, strict=True)}


def compare(parts: dict[str, list[Message]], folder: Path, method: dict[str, Any]) -> None:
    for split, part in parts.items():
        (folder / f"{split}.jsonl").write_text("\n".join(message.to_json() for message in part))
    write_model(start := open_hugging_face(MODEL), folder / "start")
    export_hugging_face(start, folder / "base")
    prepare(parts, folder / "corpus", start.tokenizer)
    paths = f"init.path={folder / 'start'}", f"data.path={folder / 'corpus'}"
    layout = compose_runs(["+experiment=finetune", *paths]).whole.data.sample_layout
    corpus = Corpus(folder / "corpus")
    train, valid = (sequences_of(corpus, split, layout) for split in ("train", "valid"))
    threads = samples_for(Mixture([[corpus]]), layout)
    target_counts = threads.target_counts(threads.keys("train", np.arange(threads.size("train"))), layout)

    per_step = 8 * max(1, round(len(train) / STEPS / 8))
    steps = math.ceil(len(train) / per_step)
    settings = json.loads(os.environ.get("TRL", "null")) or best_settings(folder, train, per_step, method)
    settings.setdefault("gradient_accumulation_steps", per_step // settings["per_device_train_batch_size"])
    # A step ends short of its budget by about half an excerpt.
    batch_tokens = round(target_counts.sum() / steps + (target_counts**2).sum() / target_counts.sum() / 2)
    keys = [f"train.batch_tokens={batch_tokens}", f"train.warmup={WARMUP}", "train.epochs=1"]
    keys += [f"train.lr={method['learning_rate']}", f"lora.rank={method['rank']}", "data.replay=0"]
    keys += [f"seed={SEED}", "valid.every=1000", "valid.samples=1", "log.every=1000", "wandb.mode=disabled"]
    keys += [f"checkpoint.every={steps * 2 // 3}"]  # one save in mid-run, so that its memory counts
    files = folder / "train.jsonl", "--valid", folder / "valid.jsonl", "--from", folder / "start"
    ours = TimedCommand([sys.executable, "-m", "megaplato", "finetune", *files, "--out", folder / "run", *keys])
    square = torch.randn(2048, 2048).to(choose_dtype("auto", torch.device("cpu")))
    matmul_speeds: list[float] = []
    run_interleaved(
        [ours, theirs := trl_command(folder, train, settings | method)],
        lambda: matmul_speeds.append(matmul_flops(square, linear)),
    )

    export_hugging_face(result := merged(open_model(folder / "run")).in_precision(torch.float32), folder / "ours")
    targets = sum(sum(each["completion_mask"]) for each in train)
    print(f"{len(corpus.replies['train']):,} replies with {targets:,} tokens. TRL's settings: {settings}")
    print(f"{'rows':>18}{'steps':>7}{'steps s':>9}{'whole s':>9}{'peak GB':>9}{'valid loss':>12}")
    print(f"{'before':52}{validation_loss(folder / 'base', valid):12.4f}")
    for name, side, tokens, taken, model in (
        ("megaplato", ours, result.history[-1]["tokens"], result.history[-1]["steps"], "ours"),
        ("TRL", theirs, sum(len(each["input_ids"]) for each in train), steps, "trl"),
    ):
        cost = f"{side.step_seconds:9.1f}{side.seconds:9.1f}{side.peak_gb:9.2f}"
        print(f"{name:10}{tokens:8,}{taken:7}{cost}{validation_loss(folder / model, valid):12.4f}")
    print(f"megaplato's steps are {theirs.step_seconds / ours.step_seconds:.2f} times as fast.")
    # The run's own clock went on while it was stopped, but that cancels here.
    speed = json.loads((folder / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    flops = result.history[-1]["tokens"] * speed["perf/tflops_per_rank"] * 1e12 / speed["perf/tokens_per_s"]
    reached, matmul_speed = flops / ours.step_seconds, np.median(matmul_speeds)
    print(
        f"They reach {reached / 1e9:.0f} GFLOP/s: {reached / matmul_speed:.0%} of a matmul's {matmul_speed / 1e9:.0f}."
    )


if __name__ == "__main__":
    logging.disable_progress_bar()
    for name in os.environ.get("METHODS", " ".join(METHODS)).split():
        print("\nWith LoRA" if METHODS[name]["rank"] else "\nWith all weights", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            compare(parts_of(sys.argv[1:]), Path(scratch), METHODS[name])
