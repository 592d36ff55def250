"""From a command line to the runs that it asks for: one, or the stages of PLATO-2's curriculum."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megaplato.config import Config, changes, check
from megaplato.data.mixture import has_knowledge
from megaplato.errors import UserError
from megaplato.model.spec import SIZE_KEYS, ModelSpec
from megaplato.training.compose import compose_config, key_of

log = logging.getLogger(__name__)

_KNOWLEDGE_TOKENS = 128
_INHERITABLE = {
    "architecture": ("model.architecture",),
    "data": ("data.", "model.positions", "model.types", "model.roles"),
    "objective": ("objective.",),
}


class Runs(NamedTuple):
    whole: Config  # with stages, only its run.dir and time-out matter
    stages: dict[str, Config]


def runs_of(overrides: Sequence[str]) -> Runs:
    """An override goes to every stage or, after a stage's name, to that one. All are checked before any runs."""
    experiment = [override for override in overrides if key_of(override) == "experiment"]
    recipes = compose_config(experiment + [o for o in overrides if o.startswith("hydra.")], checked=False).stages
    if not recipes:
        return Runs(_inheriting(overrides), {})
    shared = [override for override in overrides if key_of(override).partition(".")[0] not in recipes]
    whole, stages = compose_config(shared, checked=False), dict[str, Config]()
    for name, recipe in recipes.items():
        own = [override.removeprefix(f"{name}.") for override in overrides if override.startswith(f"{name}.")]
        if "train.epochs" in map(key_of, own):  # or shared steps would overrule it
            own.insert(0, "train.steps=null")
        given = [f"+experiment={recipe}", *(override for override in shared if override not in experiment)]
        place = f"run.dir={Path(whole.run.dir, name)}"
        if not stages or "init.path" in map(key_of, own):
            stages[name] = _inheriting([*given, *own, place])
            continue
        first = next(iter(stages.values()))
        stages[name] = _inheriting([*given, f"init.path={Path(first.run.dir, 'model')}", *own, place], _spec(first))
        if problems := changes(_spec(first).as_keys(), _spec(stages[name]).as_keys(), SIZE_KEYS):
            raise UserError(f"The stage {name} starts from the first, and needs its size: {'; '.join(problems)}.")
    return Runs(whole, stages)


def _spec(config: Config) -> ModelSpec:
    return ModelSpec.of(
        config.model, config.data.sample_layout, 0, config.objective
    )  # no key holds the vocabulary size


def _inheriting(overrides: Sequence[str], start: ModelSpec | None = None) -> Config:
    """With what it takes from its starting model. Overrides prevail."""
    plain = compose_config(overrides, checked=False)
    if plain.init.path is None:
        check(plain)
        return _with_room_for_knowledge(plain, overrides)
    wanted = [prefix for part in plain.init.inherit for prefix in _INHERITABLE.get(part, ())]
    if "model" not in map(key_of, overrides):
        wanted += SIZE_KEYS
    keys = (start or _stored_spec(Path(plain.init.path), Path(plain.run.dir))).as_keys()
    inherited = [f"{key}={json.dumps(value)}" for key, value in keys.items() if key.startswith(tuple(wanted))]
    return _with_room_for_knowledge(compose_config([*inherited, *overrides]), overrides)


def _with_room_for_knowledge(config: Config, overrides: Sequence[str]) -> Config:
    """Personas and system prompts reach the model, unless the user says how much of them should."""
    data, model, given = config.data, config.model, {*map(key_of, overrides)}
    if data.max_knowledge or "data.max_knowledge" in given or not has_knowledge(data.path):
        return config
    data.max_knowledge = _KNOWLEDGE_TOKENS
    if model.types and "model.types" not in given:
        model.types = max(model.types, 3)
    if model.positions and "model.positions" not in given:
        model.positions = max(model.positions, data.positions)
    log.info("The corpus has knowledge, so data.max_knowledge is %d.", data.max_knowledge)
    check(config)
    return config


def _stored_spec(start: Path, run: Path) -> ModelSpec:
    from megaplato.storage.locate import stored_spec  # imports torch, which a plain mistake need not wait for

    # A run that has begun can go on without its starting model.
    if spec := stored_spec(start) or stored_spec(run):
        return spec
    raise UserError(
        f"init.path, {start}, is no model folder, run folder or checkpoint. `megaplato import` makes one from another "
        "project's weights."
    )
