from typing import Annotated

from typer import Option

from megaplato.cli.groups import print_line


def dashboard(
    project: Annotated[str, Option(envvar="WANDB_PROJECT", help="The W&B project, as in wandb.project.")] = "megaplato",
    entity: Annotated[
        str | None, Option(envvar="WANDB_ENTITY", help="The W&B user or team. Default: your account's own.")
    ] = None,
) -> None:
    """Publish the W&B dashboard for a project's runs, and print its address."""
    from megaplato.tracking.dashboard import publish

    print_line(publish(entity, project))
