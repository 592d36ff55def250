"""Times PLATO's steps and the quick start, against an earlier commit's. docs/performance.md has the method.

python benchmarks/release.py COMMIT
"""

import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from turns import TimedCommand, run_interleaved

ROOT = Path(__file__).parents[1]
MEGAPLATO = sys.executable, "-m", "megaplato"
STAGES = {"stage 1": "generation", "stage 2.1": "latent"}
STEPS, PERPLEXITY = 12, 75
SMALL = "model=small", "model.dropout=0.1", "train.batch_tokens=8192", f"train.steps={STEPS}", "train.warmup=2"
ONLY_STEPS = "valid.at_start=true", "valid.samples=1", "valid.replies=0"


def checked_out(commit: str, folder: Path) -> dict[str, str]:
    """Returns an environment in which Python finds that commit's packages first."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    (folder / "hydra_conf").rename(folder / "megaplato_conf")
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(folder / "kernels")])}


def train_in_turns(environments: dict[str, dict[str, str]], scratch: Path, *keys: str) -> dict[str, TimedCommand]:
    """Trains in each environment, interleaved. Each has a new working folder, for its run and any corpus."""
    command = *MEGAPLATO, "train", *keys, "wandb.mode=disabled"
    sides = {
        name: TimedCommand(command, env=each, cwd=tempfile.mkdtemp(dir=scratch)) for name, each in environments.items()
    }
    run_interleaved(list(sides.values()))
    return sides


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environments = {"this": dict(os.environ), commit: checked_out(commit, scratch / "release")}
        corpus = scratch / "corpus"  # in the earlier format, which both read
        data = f"data.path={corpus}", "data.builtin=chitchat"
        train_in_turns({commit: environments[commit]}, scratch, *data, "model=tiny", "train.steps=1")  # prepares it

        print(f"\n{'':36}{'this':>10}{commit:>10}{'times as fast':>16}")
        for stage, objective in STAGES.items():
            sides = train_in_turns(environments, scratch, *data, *SMALL, *ONLY_STEPS, f"objective.name={objective}")
            ours, theirs = (side.step_seconds / STEPS for side in sides.values())
            print(f"{f'seconds for a step of {stage}':36}{ours:10.2f}{theirs:10.2f}{theirs / ours:16.2f}", flush=True)

        sides = train_in_turns(environments, scratch, "+experiment=quickstart")
        curves = [[(seconds, perplexity_in(line)) for seconds, line in side.validations] for side in sides.values()]
        ours, theirs = (next((at for at, value in curve if value <= PERPLEXITY), float("nan")) for curve in curves)
        print(f"{f'quick start: seconds to {PERPLEXITY}':36}{ours:10.0f}{theirs:10.0f}{theirs / ours:16.2f}")
        print(f"{'its last perplexity':36}{curves[0][-1][1]:10.1f}{curves[1][-1][1]:10.1f}")


def perplexity_in(line: str) -> float:
    (found,) = re.findall(r"perplexity ([\d.]+)", line)
    return float(found)


if __name__ == "__main__":
    main(*sys.argv[1:])
