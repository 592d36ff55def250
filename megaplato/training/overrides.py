"""Overrides are typed values by dotted key, such as {"train.lr": 0.001}. This module parses and applies them.

A command line and an experiment's YAML both go through `to_overrides`, so a key means the same in either place.
Hydra's grammar parses the values, and OmegaConf checks their types and resolves ${KEY}.
"""

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from megaplato.config import Config, dotted
from megaplato.errors import UserError
from megaplato.folders import expand_home

Overrides = dict[str, Any]

_PATH_KEYS = ("data.path", "init.path", "curriculum.model", "run.dir")
TEXT_KEYS = (*_PATH_KEYS, "wandb.project", "data.speaker", "data.system")
_KEYS = [key for key, _ in dotted(asdict(Config()))]
_OPEN_SECTIONS = ("parallel.deepspeed.", "stages.")  # whose keys are the user's own
_ESCAPED_MISSING = f"{MISSING}\0"  # OmegaConf has no escape of its own for the text ???


def parse_command_line(arguments: Sequence[str]) -> Overrides:
    """Parses `key=value` arguments. Hydra's + before a key is allowed, and never needed."""
    _refuse_expanded_braces(arguments)
    values: list[tuple[str, Any]] = []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"{argument!r} is not an override. Write key=value, as in train.lr=1e-4.")
        key = key.lstrip("+")
        if key == "experiment" and key in dict(values):
            raise UserError("Only one +experiment can be given.")
        values.append((key, parse_value(key, text)))
    return to_overrides(values)


def _refuse_expanded_braces(arguments: Sequence[str]) -> None:
    """Refuses data.path=a:3 data.path=b:1, which a shell makes of data.path={a:3,b:1}. Only b would count."""
    matches = (re.fullmatch(r"([^=]*data\.path)=(.+:[\d.e-]+)", argument) for argument in arguments)
    for key, group in groupby(filter(None, matches), lambda match: match[1]):
        corpora = [match[2] for match in group]
        if len(corpora) > 1:
            fixed = shlex.quote(f"{key}={{{', '.join(corpora)}}}")
            raise UserError(
                f"A shell has expanded the braces of {key}. Write {fixed}. The quotes keep it from your shell, and "
                "the spaces from the shells that deepspeed starts on other nodes."
            )


def parse_value(key: str, text: str) -> Any:
    """Parses one value. A path or a name is taken as typed, unless it is null, quoted, or corpora in brackets."""
    if not key.endswith(TEXT_KEYS):
        return _parse_with_hydra(key, text)
    is_quoted = re.fullmatch(r"""(['"]).*\1""", text)
    is_several = key.endswith("data.path") and re.fullmatch(r"\[.*\]|\{.*\}", text)
    return _parse_with_hydra(key, text) if is_quoted or is_several or text == "null" else text


def _parse_with_hydra(key: str, text: str) -> Any:
    """Returns a number, a bool, None, a string, or a list or dictionary of those."""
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


def to_overrides(values: Iterable[tuple[str, Any]]) -> Overrides:
    """Flattens nested sections into dotted keys, and normalises the values. A key may start with a phase's name."""
    overrides: Overrides = {}
    for key, value in dict(leaf for name, section in values for leaf in leaves(name, section)).items():
        if key.endswith("train.epochs"):  # otherwise an earlier layer's train.steps would overrule it
            overrides.setdefault(key.removesuffix("epochs") + "steps", None)
        if key.endswith("train.warmup"):  # an explicit warm-up is not capped
            overrides.setdefault(f"{key}_share", None)
        if key.endswith(TEXT_KEYS) and isinstance(value, int | float):
            value = str(value)
        elif key.endswith(TEXT_KEYS) and value == MISSING:
            value = _ESCAPED_MISSING
        elif isinstance(value, float) and value.is_integer():  # 1e3 is an integer too
            value = int(value)
        elif key.endswith("valid.prompts") and isinstance(value, list):
            value = [_with_prices_escaped(prompt) for prompt in value]
        overrides[key] = value
    return overrides


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values inside a section under their dotted keys. data.path's dictionary of weights is one value."""
    if isinstance(value, dict) and not key.endswith("data.path"):
        for name, inner in value.items():
            yield from leaves(f"{key}.{name}", inner)
    else:
        yield key, value


def _with_prices_escaped(prompt: Any) -> Any:
    """Escapes a price such as ${5}, which can refer to no key."""
    return re.sub(r"(?<!\\)(\$\{\d)", r"\\\1", prompt) if isinstance(prompt, str) else prompt


def escaped(values: dict[str, Any]) -> Overrides:
    """Returns overrides that set exactly these values: OmegaConf will not read ${KEY} or ??? in their strings."""

    def escape(text: str) -> str:
        # Backslashes before ${ are doubled, or they would undo its escape.
        return _ESCAPED_MISSING if text == MISSING else re.sub(r"(\\*)\$\{", r"\1\1\\${", text)

    return {key: escape(value) if isinstance(value, str) else value for key, value in values.items()}


def apply_overrides(layers: Iterable[Overrides]) -> Config:
    """Returns the default config with each layer applied in turn. Only the keys and their types are checked."""
    setup_globals()  # registers Hydra's resolvers, such as ${now:%H}
    tree = OmegaConf.structured(Config)
    try:
        for layer in layers:
            for key, value in layer.items():
                if key != "model":  # model=NAME chooses a size, which is a layer of its own
                    _check_key(key)
                    OmegaConf.update(tree, key, value)
        config = OmegaConf.to_object(tree)
    except OmegaConfBaseException as error:
        message = f"{error.full_key}: {str(error).splitlines()[0].removesuffix('.')}."
        if isinstance(error, GrammarParseError | InterpolationResolutionError):
            message += r" ${KEY} stands for another key's value. To mean the text itself, write \${."
        raise UserError(message) from None
    assert isinstance(config, Config)
    _finish_texts(config)
    return config


def _finish_texts(config: Config) -> None:
    """Unescapes ???, and expands the ~ in a path, which YAML and most shells leave alone after `key=`."""
    for key in TEXT_KEYS:
        section, name = key.split(".")
        text = getattr(getattr(config, section), name)
        if text == _ESCAPED_MISSING:
            setattr(getattr(config, section), name, MISSING)
        elif key in _PATH_KEYS and isinstance(text, str):
            setattr(getattr(config, section), name, expand_home(text))


def _check_key(key: str) -> None:
    if key in _KEYS or key.startswith(_OPEN_SECTIONS):
        return
    if key.startswith("experiment."):
        hint = "An experiment's first line must be `# @package _global_`."
    else:
        close = difflib.get_close_matches(key, [*_KEYS, "experiment", "model"], n=1)
        close = close or [known for known in _KEYS if known.endswith(f".{key}")]
        hint = f"Did you mean {close[0]}?" if close else "`megaplato train --help` lists the keys."
    raise UserError(f"There is no config key {key}. {hint}")
