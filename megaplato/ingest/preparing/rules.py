"""The limits of `--clean reddit`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from megaplato.errors import UserError
from megaplato.ingest.containers.encodings import listed_in

_LISTS = ("words", "bots", "forums")


@dataclass(frozen=True)
class Rules:
    """PLATO-2's. A rule that is None or empty is off."""

    min_pieces: float | None = 2
    max_pieces: float | None = 128
    max_word: float | None = 30
    max_characters: float | None = 1024
    min_letters: float | None = 0.7
    urls: bool | None = True
    strings: tuple[str, ...] | None = ("r/", "u/", "&amp")
    max_overlap: float | None = 0.8  # the paper gives no figure
    max_repeats: float | None = 100
    words: tuple[str, ...] | None = None
    bots: tuple[str, ...] | None = None
    forums: tuple[str, ...] | None = None

    @classmethod
    def of(cls, settings: Iterable[tuple[str, str]]) -> Self:
        names = [each.name for each in fields(cls)]
        rules = cls()
        for given, value in settings:
            if (name := given.replace("-", "_")) not in names:
                raise UserError(f"There is no rule named {given}. The rules are: {', '.join(names)}.")
            rules = replace(rules, **{name: _parsed(name, value)})
        return rules


def _parsed(name: str, value: str) -> Any:
    if value == "off":
        return None
    if name in _LISTS:
        return tuple(entry.lower() for entry in listed_in(Path(value)))
    if name == "strings":
        return tuple(filter(None, value.lower().split(",")))
    if name == "urls":
        if value != "on":
            raise UserError(f"The rule urls is on or off, not {value}.")
        return True
    most = 1 if name in ("min_letters", "max_overlap") else 10**9
    if not (value.replace(".", "", 1).isdecimal() and float(value) <= most):
        raise UserError(f"The rule {name} takes off or a number from 0 to {most:,}, not {value}.")
    return float(value)
