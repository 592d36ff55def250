"""Turns a command line, or an experiment's YAML, into overrides: values by dotted key, such as {"train.lr": 0.001}.

Both go through `normalised`, so a key means the same in either place.
"""

import difflib
import re
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING

from megaplato.config import Config, dotted
from megaplato.errors import UserError

Overrides = dict[str, Any]

PATH_KEYS = ("data.path", "init.path", "curriculum.model", "run.dir")
TEXT_KEYS = (*PATH_KEYS, "wandb.project", "data.speaker", "data.system")
_KEYS = [key for key, _ in dotted(asdict(Config()))]
_OPEN_SECTIONS = ("parallel.deepspeed.", "stages.")  # whose keys are the user's own
_ESCAPED_MISSING = f"{MISSING}\0"  # OmegaConf has no escape of its own for the text ???


def parse_command_line(arguments: list[str]) -> Overrides:
    """Hydra's plus signs are allowed, and never needed."""
    _refuse_expanded_braces(arguments)
    given: Overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument!r} is not an override. Write key=value, as in train.lr=1e-4.")
        key = key.lstrip("+")
        if key == "experiment" and key in given:
            raise UserError("Only one +experiment can be given.")
        given |= _leaves(key, _text_value(key, text) if key.endswith(TEXT_KEYS) else _value(key, text))
    return normalised(given)


def _refuse_expanded_braces(arguments: list[str]) -> None:
    """A shell turns data.path={a:3,b:1} into data.path=a:3 data.path=b:1, of which only the last would count."""
    matches = (re.fullmatch(r"([^=]*data\.path)=(.+:[\d.e-]+)", argument) for argument in arguments)
    for key, group in groupby(filter(None, matches), lambda match: match[1]):
        corpora = [match[2] for match in group]
        if len(corpora) > 1:
            mended = shlex.quote(f"{key}={{{', '.join(corpora)}}}")
            raise UserError(
                f"A shell has expanded the braces of {key}. Write {mended}. The quotes keep it from your shell, and "
                "the spaces from the shells that deepspeed starts on other nodes."
            )


def _value(key: str, text: str) -> Any:
    """By Hydra's grammar: a number, true, false, null, a string, or a list or dictionary of those."""
    try:
        (parsed,) = OverridesParser.create().parse_overrides([f"key={text}"])
        if not parsed.is_sweep_override():
            return parsed.value()
    except HydraException:
        pass
    raise UserError(
        f"The value of {key}, {text}, cannot be read. A list goes in brackets. Text with punctuation goes in double "
        """quotes, which single quotes keep from the shell, as in 'valid.prompts=["Hi, you!","Any plans?"]'. """
        "To train with each of several values, add --multirun."
    )


def _text_value(key: str, text: str) -> Any:
    """A path or a name stands as it is typed, unless it is null, in quotes, or several corpora in brackets."""
    is_quoted = re.fullmatch(r"""(['"]).*\1""", text)
    is_several = key.endswith("data.path") and re.fullmatch(r"\[.*\]|\{.*\}", text)
    value = _value(key, text) if is_quoted or is_several or text == "null" else text
    return literal(value) if value == MISSING else value


def literal(value: Any) -> Any:
    """Escapes a text, so that OmegaConf takes it neither for a reference to another key nor for a missing value."""
    if value == MISSING:
        return _ESCAPED_MISSING
    return _without_references(value) if isinstance(value, str) else value


def _without_references(text: str) -> str:
    """Backslashes before ${ are doubled, or they would undo its escape."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def unescaped(text: str) -> str:
    """Undoes the one escape of `literal` that OmegaConf does not know."""
    return MISSING if text == _ESCAPED_MISSING else text


def quoted(text: str) -> str:
    """The value, on a command line, that stands for just this text."""
    return QuotedString(_without_references(text), Quote.single).with_quotes()


def flattened(tree: dict[str, Any]) -> Overrides:
    """From nested sections, as a YAML file has them. OmegaConf's ??? leaves a key as it was."""
    leaves = (leaf for name, section in tree.items() for leaf in _leaves(str(name), section))
    return normalised({key: value for key, value in leaves if value != MISSING})


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and not key.endswith("data.path"):  # whose dictionary is one value, with weights
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key, value


def normalised(given: Overrides) -> Overrides:
    """Reads values as people mean them. Keys may have a phase's name before them."""
    overrides: Overrides = {}
    for key, value in given.items():
        if key.endswith("train.epochs"):  # or steps that were set earlier would overrule it
            overrides.setdefault(key.removesuffix("epochs") + "steps", None)
        if key.endswith("train.warmup"):  # which is meant as it is given
            overrides.setdefault(f"{key}_share", None)
        if key.endswith(TEXT_KEYS) and isinstance(value, int | float):
            value = str(value)
        elif isinstance(value, float) and value.is_integer():  # 1e3 is a whole number too
            value = int(value)
        elif key.endswith("valid.prompts") and isinstance(value, list):
            value = [_with_prices_escaped(prompt) for prompt in value]
        overrides[key] = value
    return overrides


def _with_prices_escaped(prompt: Any) -> Any:
    """${5} can refer to no key, so it is text."""
    return re.sub(r"(?<!\\)(\$\{\d)", r"\\\1", prompt) if isinstance(prompt, str) else prompt


def check_key(key: str) -> None:
    if key in _KEYS or key.startswith(_OPEN_SECTIONS):
        return
    if key.startswith("experiment."):
        hint = "An experiment's first line must be `# @package _global_`."
    else:
        close = difflib.get_close_matches(key, [*_KEYS, "experiment", "model"], n=1)
        close = close or [known for known in _KEYS if known.endswith(f".{key}")]
        hint = f"Did you mean {close[0]}?" if close else "`megaplato train --help` lists the keys."
    raise UserError(f"There is no config key {key}. {hint}")
