"""Finds the YAML files of experiments and sizes, through Hydra's search path and defaults lists.

Hydra's public `compose` returns only the merged result, which cannot tell a key that a file set from one that it left
alone. So the files are loaded one by one, through three of Hydra's private names. Every config test uses them.
"""

import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml
from hydra import version
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaplato.errors import UserError
from megaplato.training.overrides import Overrides, flattened


def choices(group: str) -> list[str]:
    """The built-in names of "experiment" or "model"."""
    return sorted(path.name.removesuffix(".yaml") for path in files("megaplato_conf").joinpath(group).iterdir())


@dataclass(frozen=True)
class Experiment:
    """The overrides of each of its files, earliest first."""

    size: list[Overrides]  # from the group `model`, if it chooses a size
    keys: list[Overrides]


class ConfigFiles:
    def __init__(self, search_path: Any) -> None:
        """`search_path` is the value of hydra.searchpath: the user's own folders, after the built-in one."""
        if not isinstance(search_path, list):
            raise UserError("hydra.searchpath must be a list, as in 'hydra.searchpath=[file://conf]'.")
        version.setbase(None)
        setup_globals()  # for interpolations such as ${now:%H}
        places = create_config_search_path("pkg://megaplato_conf")
        for place in search_path:
            places.append("hydra.searchpath", str(place))
        try:
            self._repository = ConfigRepository(places)
        except ValueError as error:
            raise UserError(f"hydra.searchpath cannot be used: {error}.") from None

    def experiment(self, name: Any) -> Experiment:
        """`name` may also be None, or a list of names."""
        return self._load("+experiment", name) if name is not None else Experiment([], [])

    def size(self, name: Any) -> list[Overrides]:
        return self._load("model", name).size

    def _load(self, group: str, name: Any) -> Experiment:
        found = Experiment([], [])
        try:
            choice = OverridesParser.create().parse_overrides([f"{group}={name!r}"])
            for file in create_defaults_list(self._repository, "config", choice, True, False).defaults:
                if not str(file.package).startswith("hydra"):
                    overrides = self._read(str(file.config_path), file.package)
                    (found.size if str(file.config_path).startswith("model/") else found.keys).append(overrides)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
            raise UserError(_explained(error)) from None
        return found

    def _read(self, path: str, package: str | None) -> Overrides:
        loaded: Any = self._repository.load_config(path)
        tree: Any = OmegaConf.to_container(loaded.config)
        if not isinstance(tree, dict):
            raise ValueError(f"{path} must hold keys and values")
        overrides = flattened({package: tree} if package else tree)
        return {key: value for key, value in overrides.items() if not key.startswith("hydra.")}


def _explained(error: Exception) -> str:
    if missing := re.search(r"Could not find '(experiment|model)/(.*)'", str(error)):
        group, name = missing.groups()
        return f"There is no {group} named {name}. The built-in ones are: {', '.join(choices(group))}."
    return f"The config cannot be composed: {' '.join(str(error).split())}"
