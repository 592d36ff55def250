"""Times an epoch of `megaplato finetune` against TRL's, on random weights and random chats. gpu.py runs it.

`finetune` goes first, and chooses the method and the size of a step. The baseline then takes both from it.
"""

import json
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_peer import Baseline, EpochResult, Sequences
from random_models import CONFIGS, QWEN3_0_6B, write_random_model
from transformers import AutoTokenizer

from megaplato.engine.signals import STOPPED
from megaplato.storage.locate import open_model

# A model's name, its config, its chats and its keys. Each corpus gets about 64 steps, of 16,000 and of 4,000 tokens.
MODELS = {
    "0.6B": ("Qwen3-0.6B", QWEN3_0_6B, 2048, ["lora.rank=0"]),
    "8B": ("Llama 3.1 8B", CONFIGS["Llama 3.1 8B"], 512, []),
}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 300}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY_CHATS = 8
# The baseline neither validates nor saves, so `finetune` does so only before the first step and after the last.
KEYS = ["data.replay=0", "train.epochs=1", "valid.every=100000", "valid.samples=1", "wandb.mode=disabled"]
MEAN_TOKENS = {"user": 35, "assistant": 115}  # per message

Chat = list[dict[str, str]]


def random_chats(count: int, seed: int) -> list[Chat]:
    """Returns chats of one to five exchanges, and about 500 tokens on average. Each letter is a token."""
    draw = random.Random(seed)

    def message(role: str) -> dict[str, str]:
        length = 8 + round(draw.gammavariate(3, (MEAN_TOKENS[role] - 8) / 3))
        return {"role": role, "content": "".join(draw.choices(string.ascii_lowercase, k=length))}

    return [[message(role) for _ in range(draw.randint(1, 5)) for role in MEAN_TOKENS] for _ in range(count)]


def sequences_of(chats: list[Chat], model: Path) -> Sequences:
    """Returns a sequence for each chat, with the loss on every reply and the token that ends it."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    sequences = []
    for chat in chats:
        ids: list[int] = []
        mask: list[int] = []
        for turn in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True, return_dict=False)
            reply = tokenizer.encode(chat[turn]["content"] + tokenizer.eos_token)
            mask += [0] * (len(prompt) - len(ids)) + [1] * len(reply)
            ids = prompt + reply
        sequences.append({"input_ids": ids, "completion_mask": mask})
    return sequences


def finetune(folder: Path, chats: list[Chat], keys: list[str]) -> EpochResult:
    """Runs `finetune` and stops it before its report. Its two validation lines mark the start and end of its steps."""
    for name, part in ("train", chats), ("valid", random_chats(4, seed=1)):
        (folder / f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in part))
    command = [sys.executable, "-m", "megaplato", "finetune", "train.jsonl", "--valid=valid.jsonl", "--from=model"]
    command += ["--out=run", *KEYS, *keys]
    lines, marks = [], []
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            lines.append(line)
            if ", validation:" in line:
                marks.append(time.perf_counter())
                if len(marks) == 2:
                    process.terminate()  # It saves first.
            if any(words in line for words in ("Chosen for", " parameters", "A micro-batch", "Triton")):
                print(f"  {line.strip()}")
    if process.returncode != STOPPED:
        sys.exit(f"{''.join(lines)}\nfinetune ended with status {process.returncode}.")
    first, last = marks
    facts = open_model(folder / "run").history[-1]
    metrics = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    return EpochResult(facts["tokens"], metrics["step"], last - first, metrics["perf/peak_memory_gb"])


def print_row(name: str, epoch: EpochResult) -> None:
    print(f"{name:14}{epoch.tokens:11,} tokens{epoch.steps:5} steps{epoch.seconds:8.1f} s{epoch.peak_gb:7.1f} GB")


def compare_epochs(size: str, is_tiny: bool) -> None:
    name, config, count, keys = MODELS[size]
    if is_tiny:  # A tiny model would never be given LoRA, so it has to be asked for.
        config, count, keys = config | TINY, TINY_CHATS, keys or ["lora.rank=16"]
    chats = random_chats(count, seed=0)
    print(f"An epoch of {count:,} chats, on random weights of {'a tiny ' * is_tiny}{name}'s shape")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_random_model(config, folder / "model")
        print_row("megaplato", ours := finetune(folder, chats, keys))
        baseline = Baseline(folder / "model", open_model(folder / "run").spec.lora, folder / "peer")
        print_row(baseline.name, theirs := baseline.best_epoch(sequences_of(chats, folder / "model"), ours.steps))
    print(f"megaplato's steps are {theirs.seconds / ours.seconds:.2f} times as fast.")
