"""Turns a command line into the config of its run, or of each of its phases. precedence.py decides each config."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from megaplato.config import Config, RunConfig, changes
from megaplato.data.layouts import style_of
from megaplato.errors import UserError
from megaplato.model.spec import SIZE_KEYS, ModelSpec
from megaplato.storage.run_folder import RESERVED_NAMES, RunFolder
from megaplato.training.experiments import ConfigFiles, Experiment
from megaplato.training.overrides import Overrides, apply_overrides, escaped, parse_command_line
from megaplato.training.precedence import resolve_config


@dataclass(frozen=True)
class Runs:
    """The configs that one command line trains."""

    whole: Config  # if there are phases, only its run.dir and timeout matter
    phases: dict[str, Config]  # by the name of their folders, in order


def compose_runs(arguments: Sequence[str], config_dir: Path | None = None) -> Runs:
    """Returns the checked configs that these arguments of `megaplato train` ask for."""
    return compose_parsed(parse_command_line(arguments), ConfigFiles(config_dir))


def compose_parsed(command_line: Overrides, files: ConfigFiles, subfolder: str = "") -> Runs:
    """Returns the checked configs of a parsed command line. A run of a sweep goes in a `subfolder` of run.dir."""
    command_line = dict(command_line)
    experiment = files.experiment(command_line.pop("experiment", None))
    layers = [*experiment.keys, command_line]
    if subfolder:
        folder = next((layer["run.dir"] for layer in reversed(layers) if "run.dir" in layer), RunConfig.dir)
        command_line["run.dir"] = folder and f"{folder}/{subfolder}"  # an empty one is refused later
    stages = {key: value for layer in layers for key, value in layer.items() if key.startswith("stages.")}
    if recipes := apply_overrides([stages]).stages:
        return _compose_phases(files, experiment, command_line, recipes)
    return Runs(resolve_config(files, experiment, [command_line]), {})


def _compose_phases(
    files: ConfigFiles, experiment: Experiment, command_line: Overrides, recipes: dict[str, str]
) -> Runs:
    """Resolves all phases before the first one trains. `recipes` has the name of each phase's own experiment."""
    layers = [*experiment.keys, command_line]
    shared = [_without_sections(layer, recipes) for layer in layers]
    first_recipe = files.experiment(next(iter(recipes.values())))
    size = files.size_named_in(shared) or experiment.size or first_recipe.size  # run.dir may refer to it
    whole = apply_overrides([*size, *shared])

    phases: dict[str, Config] = {}
    parent = None  # the phase whose model the later ones start from
    for name, recipe_name in recipes.items():
        if not re.fullmatch(r"\w[\w-]*", name) or name in RESERVED_NAMES or hasattr(whole, name):
            raise UserError(
                f"stages cannot have one named {name}. Choose a plain word that no config section or file has."
            )
        folders, start = {"run.dir": str(RunFolder(Path(whole.run.dir)).phase(name).path)}, None
        if parent and not any(f"{name}.init.path" in layer for layer in layers):
            folders["init.path"], start = str(RunFolder(Path(parent.run.dir)).model), _spec(parent)

        recipe = files.experiment(recipe_name)
        own = Experiment(experiment.size or recipe.size, [*recipe.keys, *_for_phase(name, experiment.keys, recipes)])
        phase = resolve_config(files, own, _for_phase(name, [command_line], recipes), escaped(folders), start)
        if start and (problems := changes(start.as_keys(), _spec(phase).as_keys(), SIZE_KEYS)):
            raise UserError(f"The phase {name} starts from the first, and needs its size: {'; '.join(problems)}.")
        phases[name] = phase
        # In plato2_threads, stage1 starts from the phase on threads, and the phases after it start from stage1.
        if parent is None or (style_of(parent.data).trains_on_trees and parent.objective == phase.objective):
            parent = phase
    whole.model = next(iter(phases.values())).model
    return Runs(whole, phases)


def _for_phase(name: str, layers: Sequence[Overrides], phases: Collection[str]) -> list[Overrides]:
    """Splits each layer in two: its keys for all phases, and then those with this phase's name in front."""
    prefix, split = f"{name}.", []
    for layer in layers:
        split.append(_without_sections(layer, [*phases, "stages"]))
        split.append({key.removeprefix(prefix): value for key, value in layer.items() if key.startswith(prefix)})
    return split


def _without_sections(layer: Overrides, sections: Collection[str]) -> Overrides:
    return {key: value for key, value in layer.items() if key.partition(".")[0] not in sections}


def _spec(config: Config) -> ModelSpec:
    return ModelSpec.of(config.model, config.data.sample_layout, 0, config.objective)  # no key holds the vocabulary
