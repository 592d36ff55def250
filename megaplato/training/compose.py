"""Hydra's one appearance: overrides in, a checked `Config` out."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaplato.config import Config, check, dotted
from megaplato.errors import UserError

_GROUPS = ("experiment", "model")
_TEXT_KEYS = (".path", ".dir", ".project", ".model")


def choices(group: str) -> list[str]:
    return sorted(path.name.removesuffix(".yaml") for path in files("megaplato_conf").joinpath(group).iterdir())


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def compose_config(overrides: Sequence[str], checked: bool = True) -> Config:
    ConfigStore.instance().store("schema", Config)
    overrides = [_as_hydra_wants(override) for override in overrides]
    keys = [key_of(override) for override in overrides]
    if "train.epochs" in keys and "train.steps" not in keys:  # or an experiment's steps would overrule it
        overrides.append("train.steps=null")
    try:
        with initialize_config_module("megaplato_conf", version_base=None):
            composed = compose("config", overrides)
        # `+key=value` gets past the schema in Hydra, so the result meets it again.
        config = OmegaConf.to_object(OmegaConf.merge(Config, OmegaConf.to_container(composed, resolve=True)))
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise UserError(_explained(error)) from None
    assert isinstance(config, Config)
    if checked:
        check(config)
    return config


def _as_hydra_wants(override: str) -> str:
    """Refuses an unknown key, and spares the user Hydra's rules on plus signs and on quoting paths."""
    key, (_, equals, value) = key_of(override), override.partition("=")
    known = dict(dotted(asdict(Config())))
    if not equals:
        raise UserError(f"{override!r} is not an override. Write key=value, as in train.lr=1e-4.")
    if key == "experiment":
        return f"+{key}={value}"
    if key.startswith("parallel.deepspeed"):
        return f"++{key}={value}"
    if key not in (*known, *_GROUPS, "hydra.searchpath"):
        close = difflib.get_close_matches(key, [*known, *_GROUPS], n=1) or [k for k in known if k.endswith(f".{key}")]
        hint = f"Did you mean {close[0]}?" if close else "`megaplato train --help` lists the keys."
        raise UserError(f"There is no config key {key}. {hint}")
    if key.endswith(_TEXT_KEYS) and value != "null" and not re.search(r"""^['"\[{]|\$\{""", value):
        return f"{key}={_quoted(os.path.expanduser(value))}"  # noqa: PTH111  (Path would turn "" into ".")
    if re.fullmatch(r"\d+e\d", value):
        return f"{key}={int(float(value))}"  # to Hydra, 1e3 is no whole number
    return f"{key}={value}"


def _quoted(text: str) -> str:
    """In Hydra's grammar, only a backslash before a quote needs doubling."""
    return "'" + re.sub(r"(\\*)('|$)", lambda match: match[1] * 2 + match[2].replace("'", "\\'"), text) + "'"


def _explained(error: Exception) -> str:
    if missing := re.search(r"Could not find '(\w+)/(.*)'", str(error)):
        group, name = missing.groups()
        return f"There is no {group} named {name}. The built-in ones are: {', '.join(choices(group))}."
    cause = error.__cause__ or error
    key = getattr(cause, "full_key", None)
    lines = str(cause).strip().splitlines()
    reason = " ".join(lines[: 1 + lines[0].endswith(":")])
    return f"{key}: {reason}." if key else f"The config cannot be composed: {reason}."
