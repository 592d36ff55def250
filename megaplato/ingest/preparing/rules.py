"""The cleaning rules of `--clean reddit`, and the parsing of `--rule`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from megaplato.errors import UserError
from megaplato.ingest.containers.encodings import listed_in

_LISTS = ("words", "bots", "forums")  # rules whose value names a file


@dataclass(frozen=True)
class CleaningRules:
    """The limits that each message must meet. The defaults are PLATO-2's. A rule that is None or empty is off."""

    min_pieces: float | None = 2  # tokens in a message
    max_pieces: float | None = 128
    max_word: float | None = 30  # characters in its longest word
    max_characters: float | None = 1024
    min_letters: float | None = 0.7  # the share of letters among all characters but spaces
    urls: bool | None = True  # whether a link drops it
    strings: tuple[str, ...] | None = ("r/", "u/", "&amp")  # substrings that it may not contain
    max_overlap: float | None = 0.8  # the share of its word pairs that its parent has too; the paper gives no figure
    max_repeats: float | None = 100  # how often its text may occur in the input
    words: tuple[str, ...] | None = None  # words and phrases that it may not contain
    bots: tuple[str, ...] | None = None  # speakers that it may not be by
    forums: tuple[str, ...] | None = None  # subreddits that it may not be in

    @classmethod
    def from_options(cls, clean: str | None, settings: Sequence[tuple[str, str]]) -> Self | None:
        """Returns the rules that --clean and --rule ask for, if any."""
        if clean not in (None, "reddit") or (settings and not clean):
            raise UserError("The one set of rules is --clean reddit, and --rule adjusts it.")
        if not clean:
            return None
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
