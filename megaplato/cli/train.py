import os
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from megaplato.engine.signals import STOPPED, StopRequest


def train(overrides: Annotated[list[str] | None, Argument()] = None) -> None:
    """Train a model, or go on training one."""
    arguments = overrides or []
    launched = "TORCHELASTIC_RUN_ID" in os.environ or any(each.startswith("--local_rank=") for each in arguments)
    stop = StopRequest(launched)

    from megaplato.training.phases import runs_of

    config, stages = runs_of([each for each in arguments if not each.startswith(("--help", "-h", "--local_rank="))])
    if {"--help", "-h"} & {*arguments}:
        print(_help(asdict(config)))
        return

    from megaplato.training import run

    if not run.train(config, stages, stop):
        sys.exit(STOPPED)


def _help(config: dict[str, object]) -> str:
    from omegaconf import OmegaConf

    from megaplato.training.compose import choices

    return (
        "Usage: megaplato train [+experiment=NAME] [model=SIZE] [KEY=VALUE]...\n\n"
        "Train a model. Running the same command again resumes.\n\n"
        f"Experiments: {', '.join(choices('experiment'))}\nSizes: {', '.join(choices('model'))}\n\n"
        f"The keys, as these arguments set them:\n\n{OmegaConf.to_yaml(config)}"
    )
