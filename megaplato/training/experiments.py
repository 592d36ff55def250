"""Finds the YAML files of experiments and sizes, through Hydra's search path and defaults lists.

Hydra's public `compose` returns only the merged result, which cannot tell a key that a file set from one that it left
alone. So the files are loaded one by one, through three of Hydra's private names. Every config test uses them.
"""

import logging
import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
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
from megaplato.training.overrides import Overrides, flattened, literal

log = logging.getLogger(__name__)

_OWN = "--config-dir"  # as the provider of a file


def choices(group: str, config_dir: Path | None = None) -> list[str]:
    """The names of "experiment" or "model": the built-in ones, and then those in the user's folder."""
    built_in = sorted(path.name.removesuffix(".yaml") for path in files("megaplato_conf").joinpath(group).iterdir())
    return built_in + (sorted(path.stem for path in config_dir.glob(f"{group}/*.yaml")) if config_dir else [])


@dataclass(frozen=True)
class Experiment:
    """The overrides of each of its files, earliest first."""

    size: list[Overrides]  # from the group `model`, if it chooses a size
    keys: list[Overrides]


class ConfigFiles:
    def __init__(self, config_dir: Path | None) -> None:
        """`config_dir` is the user's own folder, which is searched after the built-in one."""
        version.setbase(None)
        setup_globals()  # for interpolations such as ${now:%H}
        places = create_config_search_path("pkg://megaplato_conf")
        self._config_dir = config_dir
        if config_dir:
            if not config_dir.is_dir():
                raise UserError(f"--config-dir takes the folder that holds experiment/, and {config_dir} is no folder.")
            places.append(_OWN, f"file://{config_dir.resolve()}")
        self._repository = ConfigRepository(places)

    def experiment(self, name: Any) -> Experiment:
        """`name` may also be None, or a list of names."""
        return self._load("+experiment", name) if name is not None else Experiment([], [])

    def size(self, name: Any) -> list[Overrides]:
        return self._load("model", name).size

    def _load(self, group: str, name: Any) -> Experiment:
        found = Experiment([], [])
        own: list[Overrides] = []  # those of `found.keys` that come from --config-dir
        try:
            choice = OverridesParser.create().parse_overrides([f"{group}={name!r}"])
            for file in create_defaults_list(self._repository, "config", choice, True, False).defaults:
                if str(file.package).startswith("hydra"):
                    continue
                path = str(file.config_path)
                overrides, is_own = self._read(path, file.package)
                if path.startswith("model/"):
                    found.size.append(overrides)
                else:
                    found.keys.append(overrides)
                    own += [overrides] if is_own else []
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
            raise UserError(self._explained(error)) from None
        if own and not any("run.dir" in each for each in own):  # or it would share that of an experiment it extends
            found.keys.append({"run.dir": literal(f"runs/{'+'.join(name) if isinstance(name, list) else name}")})
        return found

    def _read(self, path: str, package: str | None) -> tuple[Overrides, bool]:
        """A file's overrides, and whether it comes from --config-dir."""
        loaded: Any = self._repository.load_config(path)
        is_own = loaded.provider == _OWN
        # Hydra would take the built-in file in silence. The user's config.yaml is for some other program.
        if self._config_dir and "/" in path and not is_own and (twin := self._config_dir / f"{path}.yaml").exists():
            raise UserError(f"{twin} has the name of a built-in file. Rename it.")
        tree: Any = OmegaConf.to_container(loaded.config)
        if not isinstance(tree, dict):
            raise ValueError(f"{path} must hold keys and values")
        overrides = flattened({package: tree} if package else tree)
        if is_own and (ignored := [key for key in overrides if key.startswith("hydra.")]):
            log.warning("%s sets %s, which is ignored. Use run.dir, and sweep on the command line.", path, ignored[0])
        return {key: value for key, value in overrides.items() if not key.startswith("hydra.")}, is_own

    def _explained(self, error: Exception) -> str:
        if missing := re.search(r"Could not find '(experiment|model)/(.*)'", str(error)):
            group, name = missing.groups()
            return (
                f"There is no {group} named {name}. There are: {', '.join(choices(group, self._config_dir))}. For one "
                f"of your own, write DIR/{group}/{name}.yaml, and give --config-dir DIR."
            )
        return f"The config cannot be composed: {' '.join(str(error).split())}"
