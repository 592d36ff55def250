import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megaplato.cli.data import PrepareOptions, preparing_options
from megaplato.cli.groups import print_line, with_options
from megaplato.cli.importing import System, Template
from megaplato.cli.reading import reading_options
from megaplato.cli.train import stop_request
from megaplato.engine.signals import STOPPED
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.ingest.options import ReadOptions


@with_options(reading=reading_options, preparing=preparing_options)
def finetune(
    arguments: Annotated[
        list[str], Argument(metavar="FILE... [KEY=VALUE]...", help="Dialogue files, and keys such as train.epochs=3.")
    ],
    source: Annotated[
        str, Option("--from", metavar="MODEL", help="A model on Hugging Face's hub, its folder, or an earlier result.")
    ],
    reading: ReadOptions,
    preparing: PrepareOptions,
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")] = Path("runs/finetune"),
    template: Template = None,
    system: System = None,
    local_rank: Annotated[int | None, Option("--local_rank", hidden=True)] = None,
) -> None:
    """Import a model, prepare files, train, and report. Running the same command again resumes."""
    arguments = [*map(expand_home, arguments)]
    overrides = [each for each in arguments if re.match(r"\+*[\w.]+=", each) and not Path(each).exists()]
    files = [Path(each) for each in arguments if each not in overrides]
    if not files:
        raise UserError("Name at least one dialogue file.")
    stop = stop_request(has_local_rank=local_rank is not None)

    from megaplato.storage.run_folder import RunFolder
    from megaplato.training.finetuning.flow import FinetuneCommand

    command = FinetuneCommand(
        preparing.paths(files), preparing.recipe(reading), source, RunFolder(out), overrides, template, system
    )
    report = command.run(stop)
    if report is None:
        sys.exit(STOPPED)
    if report:
        print_line(report)
