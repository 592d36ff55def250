"""The list of commands. Each imports what it needs when it runs, so that --help is quick."""

import os
from importlib.metadata import version
from typing import Annotated

import typer

from megaplato.cli import chat, compare, dashboard, data, finetune, importing, models, plan, serve, train
from megaplato.cli.failures import reporting_failures
from megaplato.cli.groups import Commands, print_line
from megaplato.engine.slurm import rank_variables

app = typer.Typer(
    help="Train dialogue models on your own conversations, and talk to them.",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(finetune.finetune)
app.command()(data.example)
app.command()(data.convert)
app.command()(data.prepare)
app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)(train.train)
app.command()(plan.plan)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(chat.self_chat)
app.command()(models.generate)
app.command()(models.evaluate)
app.command()(models.score)
app.command()(models.inspect)
app.command()(compare.compare)
app.command()(models.export)
app.command()(dashboard.dashboard)
app.add_typer(importing.app, name="import")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print_line(f"megaplato {version('megaplato')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")] = False,
) -> None:
    """Takes the options that come before a command."""


def run() -> None:
    os.environ.update(rank_variables(os.environ))
    with reporting_failures():
        app(prog_name="megaplato")
