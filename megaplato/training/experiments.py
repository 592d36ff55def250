"""Loads the YAML files of experiments and sizes.

Hydra resolves the defaults lists, which say which files are used and in what order. Each file then stays a layer of
its own. Hydra's `compose` would merge them, and lose which file set a key: that decides whether a file's train.epochs
unsets the train.steps of one that it extends, and which values the starting model overrides.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import initialize_config_module
from hydra.core.default_element import ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaplato.errors import UserError
from megaplato.training.overrides import Overrides, escaped, leaves, to_overrides

log = logging.getLogger(__name__)

_BUILT_IN = "megaplato_conf"  # the package that hydra_conf/ is installed as


def choices(group: str, config_dir: Path | None = None) -> list[str]:
    """Returns the names in the group "experiment" or "model": the built-in ones, and then the user's."""
    built_in = sorted(path.name.removesuffix(".yaml") for path in files(_BUILT_IN).joinpath(group).iterdir())
    return built_in + (sorted(path.stem for path in config_dir.glob(f"{group}/*.yaml")) if config_dir else [])


@dataclass(frozen=True)
class Experiment:
    """The overrides of each of an experiment's files, in the order in which they apply."""

    size: list[Overrides]  # the files of the group `model`, if it chooses a size
    keys: list[Overrides]  # all other files


class ConfigFiles:
    """The built-in experiments and sizes, and those in the user's `config_dir`."""

    def __init__(self, config_dir: Path | None = None) -> None:
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir takes the folder that holds experiment/, and {config_dir} is no folder.")
        self._config_dir = config_dir

    def experiment(self, name: Any) -> Experiment:
        """Loads the experiment `name`, which may also be a list of names, or None for an empty experiment."""
        return self._load("+experiment", name) if name is not None else Experiment([], [])

    def size_named_in(self, layers: Sequence[Overrides]) -> list[Overrides]:
        """Loads the size that the last `model=NAME` in `layers` names. The list is empty if there is none."""
        names = [layer["model"] for layer in layers if "model" in layer]
        return self._load("model", names[-1]).size if names else []

    def _load(self, group: str, name: Any) -> Experiment:
        loaded = Experiment([], [])
        users: list[Overrides] = []  # those of `loaded.keys` that come from --config-dir
        try:
            for file in self._defaults_list(group, name):
                path = str(file.config_path)
                overrides, is_users = self._read(path, file.package)
                if path.startswith("model/"):
                    loaded.size.append(overrides)
                else:
                    loaded.keys.append(overrides)
                    users += [overrides] if is_users else []
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
            raise UserError(self._explained(error)) from None
        if users and not any("run.dir" in each for each in users):  # or it would share that of an experiment it extends
            loaded.keys.append(escaped({"run.dir": f"runs/{'+'.join(name) if isinstance(name, list) else name}"}))
        return loaded

    def _defaults_list(self, group: str, name: Any) -> list[ResultDefault]:
        """Returns the files that Hydra would merge for this choice, in order, except its own."""
        arguments = [f"{group}={name!r}"]
        if self._config_dir:
            folder = QuotedString(f"file://{self._config_dir.resolve()}", Quote.single)
            arguments.append(f"hydra.searchpath=[{folder.with_quotes()}]")
        with initialize_config_module(_BUILT_IN, version_base=None):
            found = GlobalHydra.instance().config_loader().compute_defaults_list("config", arguments, RunMode.RUN)
        return [file for file in found.defaults if not (file.primary or str(file.package).startswith("hydra"))]

    def _read(self, path: str, package: str | None) -> tuple[Overrides, bool]:
        """Returns a file's overrides, and whether it comes from --config-dir."""
        name = f"{path.removesuffix('.yaml')}.yaml"
        built_in = files(_BUILT_IN).joinpath(name)
        users = self._config_dir / name if self._config_dir and (self._config_dir / name).is_file() else None
        if users and built_in.is_file():  # Hydra would silently take the built-in one
            raise UserError(f"{users} has the name of a built-in file. Rename it.")
        tree: Any = OmegaConf.to_container(OmegaConf.create((users or built_in).read_text("utf-8")))
        if not isinstance(tree, dict):
            raise ValueError(f"{path} must hold keys and values")
        tree.pop("defaults", None)
        sections = {package: tree} if package else tree
        values = {key: value for each in sections for key, value in leaves(str(each), sections[each])}
        if ignored := [key for key in values if key.startswith("hydra.")]:
            log.warning("%s sets %s, which is ignored. Use run.dir, and sweep on the command line.", path, ignored[0])
        # OmegaConf's ??? leaves a key as it was.
        kept = ((key, value) for key, value in values.items() if key not in ignored and value != MISSING)
        return to_overrides(kept), users is not None

    def _explained(self, error: Exception) -> str:
        if missing := re.search(r"Could not find '(experiment|model)/(.*)'", str(error)):
            group, name = missing.groups()
            return (
                f"There is no {group} named {name}. There are: {', '.join(choices(group, self._config_dir))}. For one "
                f"of your own, write DIR/{group}/{name}.yaml, and give --config-dir DIR."
            )
        return f"The config cannot be composed: {' '.join(str(error).split())}"
