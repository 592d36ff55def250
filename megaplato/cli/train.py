import os
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from megaplato.cli.groups import print_line
from megaplato.engine.signals import STOPPED, StopRequest
from megaplato.terminal import keep_going_without_output


def train(overrides: Annotated[list[str] | None, Argument()] = None) -> None:
    """Train a model, or go on training one."""
    arguments = overrides or []
    overrides = [each for each in arguments if not each.startswith(("--help", "-h", "--local_rank="))]
    if "--help" in arguments or "-h" in arguments:
        print_line(_help(overrides))
        return

    stop = stop_request(has_local_rank=any(each.startswith("--local_rank=") for each in arguments))

    from megaplato.training.compose import compose_runs

    runs = compose_runs(overrides)  # before DeepSpeed's slow import, so that a mistake is told sooner

    from megaplato.training import run

    if not run.train(runs, stop):
        sys.exit(STOPPED)


def stop_request(*, has_local_rank: bool) -> StopRequest:
    """From here on, signals stop the run in good order, and the loss of its output does not stop it at all."""
    stop = StopRequest(launched=has_local_rank or "TORCHELASTIC_RUN_ID" in os.environ)
    keep_going_without_output()
    return stop


def _help(overrides: list[str]) -> str:
    import yaml

    from megaplato.training.compose import compose_runs
    from megaplato.training.experiments import choices

    keys = yaml.safe_dump(asdict(compose_runs(overrides).whole), sort_keys=False, allow_unicode=True)
    return (
        "Usage: megaplato train [+experiment=NAME] [model=SIZE] [KEY=VALUE]...\n\n"
        "Train a model. Running the same command again resumes.\n\n"
        f"Experiments: {', '.join(choices('experiment'))}\nSizes: {', '.join(choices('model'))}\n\n"
        f"The keys, as these arguments set them:\n\n{keys}"
    )
