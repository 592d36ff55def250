import os
import sys
from argparse import ArgumentError, ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from megaplato.cli.groups import print_line
from megaplato.engine.signals import STOPPED, StopRequest
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.terminal import ignore_output_errors

if TYPE_CHECKING:
    from megaplato.training.compose import Runs

_USAGE = """\
Usage: megaplato train [OPTIONS] [+experiment=NAME] [model=SIZE] [KEY=VALUE]...

Train a model. Running the same command again resumes.

Options:
  -cd, --config-dir DIR  Also look for DIR/experiment/NAME.yaml and DIR/model/SIZE.yaml.
  -m, --multirun         Train a run for each combination of values, as in train.lr=1e-4,3e-4 seed=0,1.
  -c, --cfg job          Print the whole config of each run and phase, and train nothing.
  -h, --help             Show this, with the keys."""


def train(arguments: Annotated[list[str] | None, Argument()] = None) -> None:
    """Train a model, or resume its training."""
    given = _parse(arguments or [])
    if given.help or given.cfg:
        print_line(_help(given) if given.help else _configs(given), end="")
        return

    stop = stop_request(has_local_rank=given.local_rank is not None)
    sweep = _compose(given)  # before DeepSpeed's slow import, so that a mistake is reported sooner

    from megaplato.training import run

    has_finished = run.train_sweep(sweep, stop) if given.multirun else run.train(sweep[0], stop)
    if not has_finished:
        sys.exit(STOPPED)


def stop_request(*, has_local_rank: bool) -> StopRequest:
    """Installs handlers so that a signal stops the run cleanly, and a closed terminal or pipe does not stop it."""
    stop = StopRequest(launched=has_local_rank or "TORCHELASTIC_RUN_ID" in os.environ)
    ignore_output_errors()
    return stop


def _parse(arguments: list[str]) -> Namespace:
    """Parses with argparse, as Hydra does. Typer cannot take -cd, or show help that depends on other arguments."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=lambda path: Path(expand_home(path)))
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--local_rank")
    try:
        given, overrides = parser.parse_known_args(arguments)
    except ArgumentError as error:
        raise UserError(f"{error}.") from None
    if unknown := [each for each in overrides if each.startswith("-")]:
        raise UserError(f"train has no option {unknown[0]}.\n{_USAGE}")
    given.overrides = overrides
    return given


def _compose(given: Namespace) -> list["Runs"]:
    from megaplato.training.compose import compose_runs
    from megaplato.training.sweeps import compose_sweep

    if given.multirun:
        return compose_sweep(given.overrides, given.config_dir)
    return [compose_runs(given.overrides, given.config_dir)]


def _configs(given: Namespace) -> str:
    from megaplato.training.showing import full_yaml

    return "---\n".join(map(full_yaml, _compose(given)))


def _help(given: Namespace) -> str:
    from megaplato.training.experiments import choices
    from megaplato.training.showing import short_yaml

    keys = "---\n".join(map(short_yaml, _compose(given)))
    experiments, sizes = (", ".join(choices(group, given.config_dir)) for group in ("experiment", "model"))
    return f"{_USAGE}\n\nExperiments: {experiments}\nSizes: {sizes}\n\nThe keys, as these arguments set them:\n\n{keys}"
