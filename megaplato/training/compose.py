"""From a command line to the checked `Config` of each run that it asks for. Hydra and OmegaConf stop here.

A config is its defaults with a list of overrides applied in turn, so a later one prevails:

1. the size: `model=NAME`, or else the experiment's;
2. what `init.path` passes on, which is its size and the parts that `init.inherit` lists;
3. the experiment's own keys, after those of any that it extends;
4. the command line.

Whichever of 3 and 4 sets `init.inherit` also moves 2 to just before itself. Last, defaults.py adapts some of the keys
that none of them has set.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException

from megaplato.config import Config, RunConfig, changes
from megaplato.config_checks import (
    budget_conflicts,
    check,
    choice_problems,
    has_soft_micro_tokens,
    lora_conflicts,
    value_problems,
)
from megaplato.data.layouts import STYLES, style_of
from megaplato.engine.rounds import longest_rows
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.model.spec import ARCHITECTURES, SIZE_KEYS, ModelSpec, architecture_conflicts
from megaplato.objectives import OBJECTIVES, check_style, objective_of
from megaplato.storage.locate import stored_spec
from megaplato.storage.run_folder import RESERVED_NAMES, RunFolder
from megaplato.training.defaults import adapt_defaults, widen_context
from megaplato.training.experiments import ConfigFiles
from megaplato.training.overrides import (
    PATH_KEYS,
    TEXT_KEYS,
    Overrides,
    check_key,
    literal,
    parse_command_line,
    unescaped,
)

_INHERITABLE = {  # the beginnings of the keys that each entry of init.inherit stands for
    "architecture": ("model.architecture", "model.tied_head", "model.attention_bias", "model.norm_eps", "model.rope."),
    "data": ("data.", "model.positions", "model.types", "model.roles"),
    "objective": ("objective.",),
}


@dataclass(frozen=True)
class Runs:
    whole: Config  # if there are phases, only its run.dir and time-out matter
    phases: dict[str, Config]  # by the name of their folders, in order


def compose_runs(arguments: Sequence[str], config_dir: Path | None = None, subfolder: str = "") -> Runs:
    """Every phase is checked before the first one runs. A run of a sweep goes in a `subfolder` of run.dir."""
    command_line = parse_command_line(list(arguments))
    files = ConfigFiles(config_dir)
    experiment = files.experiment(command_line.pop("experiment", None))
    given = [*experiment.keys, command_line]
    if subfolder:
        folder = next((each["run.dir"] for each in reversed(given) if "run.dir" in each), RunConfig.dir)
        command_line["run.dir"] = folder and f"{folder}/{subfolder}"  # an empty one is refused below
    recipes = _merged([_within(each, "stages", keep_prefix=True) for each in given]).stages
    if not recipes:
        return Runs(_run_config(files, experiment.size, given), {})

    shared = [{key: value for key, value in each.items() if key.partition(".")[0] not in recipes} for each in given]
    first_recipe = files.experiment(next(iter(recipes.values())))
    size = _named_size(files, shared) or experiment.size or first_recipe.size  # run.dir may refer to it
    whole = _merged([*size, *(_without(each, "model") for each in shared)])
    phases: dict[str, Config] = {}
    first = None
    for name, recipe_name in recipes.items():
        recipe = files.experiment(recipe_name)
        overrides = _phase_overrides(name, given, shared, whole, first)
        start = _spec(first) if first and not any(f"{name}.init.path" in each for each in given) else None
        phases[name] = _run_config(files, experiment.size or recipe.size, [*recipe.keys, *overrides], start)
        if start and (problems := changes(start.as_keys(), _spec(phases[name]).as_keys(), SIZE_KEYS)):
            raise UserError(f"The phase {name} starts from the first, and needs its size: {'; '.join(problems)}.")
        if first is None or (style_of(first.data).trains_on_trees and first.objective == phases[name].objective):
            first = phases[name]  # a phase on threads only leads up to the next one with its objective
    whole.model = next(iter(phases.values())).model
    return Runs(whole, phases)


def check_single_values(given: Overrides) -> Config:
    """Checks what can be told of overrides before their run's model and corpus exist. Returns them on the defaults."""
    config = _merged([_without(given, "model")])
    unknown = choice_problems("objective.name", config.objective.name, OBJECTIVES)
    if problems := [*unknown, *value_problems(config), *lora_conflicts(config.lora)]:
        raise UserError("\n".join(problems))
    return config


def _phase_overrides(
    name: str, given: list[Overrides], shared: list[Overrides], whole: Config, first: Config | None
) -> list[Overrides]:
    """A key goes to every phase or, with a phase's name before it, to that one. Later phases start from the `first`."""
    if not re.fullmatch(r"\w[\w-]*", name) or name in RESERVED_NAMES or hasattr(whole, name):
        raise UserError(f"stages cannot have one named {name}. Choose a plain word that no config section or file has.")
    overrides = []
    for everyones, each in zip(shared, given, strict=True):
        inherited = {key: value for key, value in everyones.items() if not key.startswith("stages.")}
        overrides += [inherited, _within(each, name)]
    places = {"run.dir": RunFolder(Path(whole.run.dir)).phase(name).path}
    if first and not any(f"{name}.init.path" in each for each in given):
        places["init.path"] = RunFolder(Path(first.run.dir)).model
    return [*overrides, {key: literal(str(path)) for key, path in places.items()}]


def _within(overrides: Overrides, section: str, keep_prefix: bool = False) -> Overrides:
    inside = {key: value for key, value in overrides.items() if key.startswith(f"{section}.")}
    return inside if keep_prefix else {key.removeprefix(f"{section}."): value for key, value in inside.items()}


def _without(overrides: Overrides, unwanted: str) -> Overrides:
    return {key: value for key, value in overrides.items() if key != unwanted}


def _named_size(files: ConfigFiles, given: list[Overrides]) -> list[Overrides]:
    """The overrides that the last `model=NAME` stands for, if there is one."""
    names = [each["model"] for each in given if "model" in each]
    return files.size(names[-1]) if names else []


def _run_config(
    files: ConfigFiles, size: list[Overrides], given: list[Overrides], start: ModelSpec | None = None
) -> Config:
    """One run's config. `start` describes the model at init.path, if an earlier phase has yet to train it."""
    named_size = _named_size(files, given)
    size = named_size or size
    given = [_without(each, "model") for each in given]
    config = _merged([*size, *given])
    inherited: Overrides = {}
    if config.init.path is not None:
        wanted = [beginning for part in config.init.inherit for beginning in _INHERITABLE.get(part, ())]
        if not named_size:
            wanted += SIZE_KEYS
        start = start or _starting_spec(config)
        # What DPO or KTO has trained is a plain generator, and its objective is only that of a past run.
        if objective_of(start).needs_reference:
            wanted = [beginning for beginning in wanted if beginning != "objective."]
        if start.traits.rotary:  # its positions are then no table to resize, but a fact about its weights
            wanted.append("model.positions")
        inherited = {key: literal(value) for key, value in start.as_keys().items() if key.startswith(tuple(wanted))}
        at = max((number for number, each in enumerate(given) if "init.inherit" in each), default=0)
        config = _merged([*size, *given[:at], inherited, *given[at:]])
    keys = {key for each in given for key in each}
    widen_context(config, keys)
    _check_values(config)
    adapt_defaults(config, keys, inherited)
    _check_conflicts(config)
    return config


def _merged(overrides: list[Overrides]) -> Config:
    """The defaults with each of `overrides` applied in turn. Only the types are checked."""
    tree = OmegaConf.structured(Config)
    try:
        for each in overrides:
            for key, value in each.items():
                check_key(key)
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
    """Unescapes names and paths, and expands a path's ~, which YAML and most shells leave alone after `key=`."""
    for key in TEXT_KEYS:
        section, name = key.split(".")
        if isinstance(text := getattr(getattr(config, section), name), str):
            setattr(getattr(config, section), name, unescaped(expand_home(text) if key in PATH_KEYS else text))


def _check_values(config: Config) -> None:
    """The checks of config_checks.py, and those that need the lists of objectives, architectures and sample layouts."""
    unknown = [
        *choice_problems("objective.name", config.objective.name, OBJECTIVES),
        *choice_problems("model.architecture", config.model.architecture, ARCHITECTURES),
        *choice_problems("data.style", config.data.style, STYLES),
    ]
    if unknown:
        raise UserError("\n".join(unknown))
    check(config)
    if problem := next(architecture_conflicts(config.model), None):
        raise UserError(problem)


def _check_conflicts(config: Config) -> None:
    """Of the final config, whose limits may have grown."""
    check(config)
    if problems := list(budget_conflicts(config)):
        raise UserError("\n".join(problems))
    check_style(config.objective.name, config.data)
    rows = longest_rows(config)
    if config.train.micro_tokens is not None and config.train.micro_tokens < rows and not has_soft_micro_tokens(config):
        raise UserError(f"train.micro_tokens must be at least {rows} for the longest sample under this objective.")


def _spec(config: Config) -> ModelSpec:
    return ModelSpec.of(config.model, config.data.sample_layout, 0, config.objective)  # no key holds the vocabulary


def _starting_spec(config: Config) -> ModelSpec:
    # A run that has begun can go on without its starting model.
    if spec := stored_spec(Path(config.init.path or "")) or stored_spec(Path(config.run.dir)):
        return spec
    raise UserError(
        f"init.path, {config.init.path}, is no model folder, run folder or checkpoint. `megaplato import` makes one "
        "from another project's weights."
    )
