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
    """The command's parameter of each name gets what that function makes of its own options."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        added = {name: inspect.signature(group).parameters for name, group in groups.items()}

        def run(**given: Any) -> None:
            made = {name: groups[name](**{key: given.pop(key) for key in keys}) for name, keys in added.items()}
            command(**given, **made)

        parameters = [*own, *(each for keys in added.values() for each in keys.values())]
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        vars(run)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        return run

    return decorate


def named_values(option: str, given: Iterable[str] | None) -> list[tuple[str, str]]:
    if malformed := [each for each in given or () if "=" not in each]:
        raise UserError(f"{option} takes NAME=VALUE, not {malformed[0]}.")
    return [(name, value) for name, _, value in (each.partition("=") for each in given or ())]


def print_line(text: str) -> None:
    """In UTF-8 whatever the locale, and never as terminal codes."""
    sys.stdout.buffer.write(printable(text).encode(errors="backslashreplace") + b"\n")


def print_json(record: object) -> None:
    print_line(json.dumps(record, ensure_ascii=False))
