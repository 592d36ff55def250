"""Decides the value of every config key of one run. `resolve_config` shows the order of precedence."""

from collections.abc import Sequence
from pathlib import Path

from megaplato.config import Config
from megaplato.errors import UserError
from megaplato.model.spec import SIZE_KEYS, ModelSpec
from megaplato.objectives import objective_of
from megaplato.storage.locate import stored_spec
from megaplato.training.checks import check_explicit, check_final
from megaplato.training.defaults import adapt_defaults, widen_context
from megaplato.training.experiments import ConfigFiles, Experiment
from megaplato.training.overrides import Overrides, apply_overrides, escaped

_INHERITABLE = {  # the prefixes of the keys that each entry of init.inherit stands for
    "architecture": ("model.architecture", "model.tied_head", "model.attention_bias", "model.norm_eps", "model.rope."),
    "data": ("data.", "model.positions", "model.types", "model.roles"),
    "objective": ("objective.",),
}


def resolve_config(
    files: ConfigFiles,
    experiment: Experiment,
    command_line: Sequence[Overrides],
    phase_folders: Overrides | None = None,
    start: ModelSpec | None = None,
) -> Config:
    """Returns the checked config of one run or phase. Each of these layers overrides those before it:

    1. the defaults in config.py;
    2. the size: `model=NAME`, or else the experiment's;
    3. what the starting model at init.path passes on;
    4. the experiment's files, each after those that it extends. `finetune` puts its own settings here;
    5. the command line;
    6. a phase's run.dir and init.path.

    A layer that sets `init.inherit` moves layer 3 up to just below itself, since it asks for those values.

    A key that none of 4 to 6 sets may then get a default that suits the corpus (defaults.py). Later, with the corpus
    open, `finetune` fits the remaining hyperparameters to it (finetuning/fitting.py), limits.py may shorten the context
    to fit in memory, and the planner chooses the parallel layout and micro-batch wherever those keys are null.

    `start` describes the model at init.path if an earlier phase has yet to train it.
    """
    explicit = [*experiment.keys, *command_line, phase_folders or {}]  # layers 4, 5 and 6
    named_size = files.size_named_in(explicit)
    size = named_size or experiment.size  # layer 2
    config = apply_overrides([*size, *explicit])

    inherited: Overrides = {}  # layer 3, which needs the others to say where the starting model is
    if config.init.path is not None:
        inherited = _inherited(start or _starting_spec(config), config.init.inherit, with_size=not named_size)
        at = max((number for number, layer in enumerate(explicit) if "init.inherit" in layer), default=0)
        config = apply_overrides([*size, *explicit[:at], inherited, *explicit[at:]])

    given = {key for layer in explicit for key in layer}
    widen_context(config, given)
    check_explicit(config)
    adapt_defaults(config, given, inherited)
    check_final(config)
    return config


def _inherited(start: ModelSpec, parts: list[str], *, with_size: bool) -> Overrides:
    """Returns the keys that a run takes from its starting model. `parts` is init.inherit."""
    if objective_of(start).needs_reference:  # DPO and KTO leave a plain generator, so their objective is not passed on
        parts = [part for part in parts if part != "objective"]
    prefixes = [prefix for part in parts for prefix in _INHERITABLE.get(part, ())]
    if with_size:
        prefixes += SIZE_KEYS
    if start.traits.rotary:  # with RoPE, the context length is a property of the weights, and no embedding to resize
        prefixes.append("model.positions")
    return escaped({key: value for key, value in start.as_keys().items() if key.startswith(tuple(prefixes))})


def _starting_spec(config: Config) -> ModelSpec:
    # A run that has begun can resume without its starting model.
    if spec := stored_spec(Path(config.init.path or "")) or stored_spec(Path(config.run.dir)):
        return spec
    raise UserError(
        f"init.path, {config.init.path}, is no model folder, run folder or checkpoint. `megaplato import` makes one "
        "from another project's weights."
    )
