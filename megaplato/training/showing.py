"""Formats a composed config as YAML, for --cfg job and --help. A phase's keys go under its name, as in overrides."""

from dataclasses import asdict
from typing import Any

import yaml

from megaplato.training.compose import Runs

Tree = dict[str, Any]


def full_yaml(runs: Runs) -> str:
    """Returns YAML with every key of the run, or of each of its phases."""
    if not runs.phases:
        return _yaml(asdict(runs.whole))
    phases = {name: asdict(config) for name, config in runs.phases.items()}
    return _yaml({"run": asdict(runs.whole.run), "stages": runs.whole.stages, **phases})


def short_yaml(runs: Runs) -> str:
    """Returns YAML with every key once, and then the keys in which each phase differs."""
    whole = asdict(runs.whole)
    text = _yaml(whole)
    for name, config in runs.phases.items():
        own = _differing(asdict(config) | {"stages": whole["stages"]}, whole)
        text += f"\n# The phase {name} trains with these in place of the values above.\n{_yaml({name: own})}"
    return text


def _differing(tree: Tree, other: Tree) -> Tree:
    found = {}
    for key, value in tree.items():
        if value != other.get(key):
            is_section = isinstance(value, dict) and isinstance(other.get(key), dict) and key != "path"
            found[key] = _differing(value, other[key]) if is_section else value
    return found


def _yaml(tree: Tree) -> str:
    return str(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
