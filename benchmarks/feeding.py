"""Counts the tokens that an epoch of `megaplato finetune` processes on this machine, against those of TRL.

    python benchmarks/feeding.py FILE [KEY=VALUE]...

`finetune` is stopped once it has chosen its settings, and its loader then builds every step. Nothing is trained.
"""

import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from finetuning import MODEL, sequences_of

from megaplato.data.chats.mixture import ChatMixture
from megaplato.data.loader import Loader, ReplicaShare
from megaplato.data.mixture import Mixture
from megaplato.objectives import objective_of
from megaplato.storage.locate import open_model
from megaplato.training.compose import compose_runs


def chosen_sizes(file: str, keys: list[str], run: Path) -> tuple[int, int]:
    """Returns the tokens of a step and of a micro-batch, as `finetune` chooses them."""
    command = [sys.executable, "-m", "megaplato", "finetune", file, "--from", MODEL, "--out", str(run)]
    command += ["data.replay=0", "wandb.mode=disabled"]
    output = ""
    with subprocess.Popen([*command, *keys], stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            output += line
            if found := re.search(r"train.batch_tokens=(\d+).*micro-batch has up to ([\d,]+)", output, re.DOTALL):
                process.send_signal(signal.SIGKILL)  # a gentler signal would make it clear its folder
                print(output)
                return int(found[1]), int(found[2].replace(",", ""))
    sys.exit(output)


def count(file: str, keys: list[str], run: Path) -> None:
    sizes = chosen_sizes(file, keys, run)
    paths = f"init.path={run / 'start'}", f"data.path={run / 'corpus'}"
    layout = compose_runs(["+experiment=finetune", *paths, *keys]).whole.data.sample_layout
    spec = open_model(run / "start").spec
    samples = ChatMixture(Mixture.open(str(run / "corpus")), layout)
    loader = Loader(samples, "train", layout, 0, objective_of(spec), *sizes, ReplicaShare())
    steps = [
        sum(batch.passes[0].num_tokens for batch in step.batches.values())
        for step in loader.steps(0, loader.epoch_size)
    ]
    theirs = sum(len(each["input_ids"]) for each in sequences_of(samples.corpora[0], "train", layout))
    print(
        f"megaplato processes {sum(steps):,} tokens in {len(steps)} steps: {sum(steps) / theirs:.1%} of TRL's "
        f"{theirs:,}."
    )
    print(f"Replies without their oldest turns: {samples.stats.shortened}. Left out: {samples.stats.too_long}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count(sys.argv[1], sys.argv[2:], Path(scratch, "run"))
