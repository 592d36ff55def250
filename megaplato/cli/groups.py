"""What commands share. Typer has no groups of options, so a group here is a function whose parameters they are."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from typer.core import TyperGroup

from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.terminal import printable

Command = Callable[..., None]


class Commands(TyperGroup):
    """Expands ~ in every option and argument that is a Path. A shell leaves it alone in quotes, and in --out=~/run."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _expand_paths(self)


def _expand_paths(command: Any) -> None:
    for inner in getattr(command, "commands", {}).values():
        _expand_paths(inner)
    declared = inspect.signature(command.callback).parameters if command.callback else {}
    for parameter in command.params:
        if parameter.name in declared and _takes_paths(declared[parameter.name].annotation):
            parameter.process_value = partial(_process_expanded, parameter.process_value)


def _takes_paths(annotation: Any) -> bool:
    return annotation is Path or any(map(_takes_paths, get_args(annotation)))


def _process_expanded(process: Callable[[Any, Any], Any], context: Any, value: Any) -> Any:
    """Expands ~ before Typer's own checks, such as whether the path exists."""
    if isinstance(value, list | tuple):
        return process(context, tuple(expand_home(str(each)) for each in value))
    return process(context, expand_home(value) if isinstance(value, str) else value)


def with_options(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Adds groups of options to a command.

    Under `@with_options(reading=reading_options)`, Typer sees the parameters of `reading_options` in place of the
    command's parameter `reading`. The command then gets what `reading_options` returns for them.
    """

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        added = {name: inspect.signature(group).parameters for name, group in groups.items()}

        def run(**given: Any) -> None:
            for name, group in groups.items():
                options = {key: given.pop(key) for key in added[name]}
                given[name] = group(**options)
            command(**given)

        parameters = [*own, *(each for group in added.values() for each in group.values())]
        run.__name__ = command.__name__
        run.__doc__ = command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        return run

    return decorate


def named_values(option: str, given: Iterable[str] | None) -> list[tuple[str, str]]:
    if malformed := [each for each in given or () if "=" not in each]:
        raise UserError(f"{option} takes NAME=VALUE, not {malformed[0]}.")
    return [(name, value) for name, _, value in (each.partition("=") for each in given or ())]


def print_line(text: str, end: str = "\n") -> None:
    """Prints to standard output in UTF-8, whatever the locale, with no terminal control codes."""
    sys.stdout.buffer.write((printable(text) + end).encode(errors="backslashreplace"))


def print_json(record: object) -> None:
    print_line(json.dumps(record, ensure_ascii=False))
