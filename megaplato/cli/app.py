"""The list of commands. Each imports what it needs when it runs, so that --help is quick."""

import os

import typer

from megaplato.cli import chat, compare, dashboard, data, finetune, importing, models, plan, serve, train
from megaplato.cli.failures import reporting_failures
from megaplato.engine.slurm import rank_variables

app = typer.Typer(
    help="Train dialogue models on your own conversations, and talk to them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(finetune.finetune)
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


def run() -> None:
    os.environ.update(rank_variables(os.environ))
    with reporting_failures():
        app(prog_name="megaplato")
