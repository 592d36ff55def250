"""What commands share. Typer has no groups of options, so a group here is a function whose parameters they are."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

from megaplato.errors import UserError
from megaplato.terminal import printable

Command = Callable[..., None]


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
    """In UTF-8 whatever the locale, and never as terminal codes."""
    sys.stdout.buffer.write((printable(text) + end).encode(errors="backslashreplace"))


def print_json(record: object) -> None:
    print_line(json.dumps(record, ensure_ascii=False))
