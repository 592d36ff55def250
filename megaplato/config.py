"""The typed schema that Hydra fills, and every check that needs nothing but the config.

docs/configuration.md explains each key.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from megaplato.errors import UserError

PLATO_TURNS = 16  # and the most sentences of knowledge, which are numbered as turns

CorpusPaths = str | list[str] | dict[str, float]  # a corpus, several, or several with weights


def _at_least(least: float, default: float | None) -> Any:
    return field(default=default, metadata={"least": least})


def _one_of(*choices: str | int | None) -> Any:
    """The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


@dataclass
class ModelConfig:
    layers: int = _at_least(1, 6)
    hidden: int = _at_least(1, 384)
    heads: int = _at_least(1, 6)
    ffn: int | None = _at_least(1, None)
    positions: int | None = _at_least(1, None)
    types: int | None = _at_least(2, None)
    roles: int = _at_least(0, 0)
    architecture: str = _one_of("plato2", "plato", "bert", "gpt2")
    dropout: float = _at_least(0, 0.1)
    init_std: float = _at_least(1e-6, 0.02)


@dataclass
class ObjectiveConfig:
    name: str = _one_of("generation", "latent", "plato", "coherence")
    latents: int = _at_least(2, 20)

    @property
    def has_latent(self) -> bool:
        return self.name in ("latent", "plato")

    @property
    def has_false_pairs(self) -> bool:
        return self.name in ("plato", "coherence")

    @property
    def laps(self) -> int:
        """Passes through the layers: a latent model reads the reply before it writes it."""
        return 1 + self.has_latent


@dataclass
class SampleLayout:
    """How a dialogue becomes ids. It is part of a model, which must be read as it was trained."""

    max_context: int = _at_least(3, 128)
    max_response: int = _at_least(2, 128)
    max_knowledge: int = _at_least(0, 0)
    max_turns: int | None = _at_least(1, None)
    position_style: str = _one_of("continuous", "relative")
    truncate_first_turn: bool = False
    knowledge_position: str = _one_of("after_context", "before_context")
    knowledge_order: str = _one_of("original", "reversed")
    knowledge_truncate: str = _one_of("right", "left")
    style: str = _one_of("plato2", "plato")
    max_utterance: int = _at_least(1, 50)
    max_sentence: int = _at_least(1, 16)

    @property
    def longest(self) -> int:
        return self.max_context + self.max_knowledge + self.max_response

    @property
    def positions(self) -> int:
        """How many position ids a sample can use."""
        if self.style == "plato":
            return max(self.max_utterance + 1, self.max_sentence + 1, self.max_response)
        return self.longest


@dataclass
class DataConfig(SampleLayout):
    path: Any = "data/corpus"  # CorpusPaths, a union that Hydra cannot check
    builtin: str | None = _one_of(None, "chitchat")

    @property
    def sample_layout(self) -> SampleLayout:
        return SampleLayout(**{each.name: getattr(self, each.name) for each in fields(SampleLayout)})


@dataclass
class TrainConfig:
    steps: int | None = _at_least(1, None)
    epochs: float = _at_least(1e-9, 1.0)
    batch_tokens: int = _at_least(1, 8192)
    micro_tokens: int = _at_least(1, 4096)
    lr: float = _at_least(0, 5e-4)
    schedule: str = _one_of("noam", "linear", "cosine")
    warmup: int = _at_least(0, 200)
    weight_decay: float = _at_least(0, 0.01)
    adam_eps: float = _at_least(1e-30, 1e-8)
    clip: float = _at_least(0, 0.1)
    precision: str = _one_of("auto", "fp32", "bf16", "fp16")
    recompute: bool = False


@dataclass
class ParallelConfig:
    tp: int | None = _at_least(1, 1)
    pp: int | None = _at_least(1, 1)
    chunks: int = _at_least(1, 1)
    zero: int = _one_of(3, 1)
    timeout: float = _at_least(1, 600.0)
    deepspeed: dict[str, Any] = field(default_factory=dict)


@dataclass
class InitConfig:
    path: str | None = None
    inherit: list[str] = field(default_factory=lambda: ["architecture"])


@dataclass
class CurriculumConfig:
    by: str | None = _one_of(None, "length", "loss")
    model: str | None = None
    epochs: float = _at_least(1e-9, 1.0)


@dataclass
class ValidConfig:
    every: int = _at_least(1, 500)
    samples: int | None = _at_least(1, 10_000)
    replies: int = _at_least(0, 4)
    prompts: list[str] = field(default_factory=list)


@dataclass
class CheckpointConfig:
    every: int = _at_least(1, 500)
    minutes: float | None = _at_least(0, 60.0)
    keep: int = _at_least(1, 2)


@dataclass
class LogConfig:
    every: int = _at_least(1, 10)
    profile: bool = False


@dataclass
class WandbConfig:
    project: str = "megaplato"
    mode: str = _one_of("auto", "online", "offline", "disabled")


@dataclass
class RunConfig:
    dir: str = "runs/default"


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    init: InitConfig = field(default_factory=InitConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    valid: ValidConfig = field(default_factory=ValidConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    run: RunConfig = field(default_factory=RunConfig)
    seed: int = 0
    stages: dict[str, str] = field(default_factory=dict)


def dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dictionaries, under keys like train.lr."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def changes(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str] | None = None) -> list[str]:
    changed = (key for key in keys or old | new if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed]


def check(config: Config) -> None:
    if problems := [*_value_problems(config)] or [*_cross_problems(config)]:
        raise UserError("\n".join(problems))


def _value_problems(section: Any, prefix: str = "") -> Iterator[str]:
    for each in fields(section):
        key, value = prefix + each.name, getattr(section, each.name)
        least, choices = each.metadata.get("least"), each.metadata.get("choices")
        if is_dataclass(value):
            yield from _value_problems(value, f"{key}.")
        elif choices and value not in choices:
            yield f"{key} is {value}, and must be one of: {', '.join(str(c) for c in choices if c is not None)}."
        elif least is not None and value is not None and not least <= value < math.inf:
            yield f"{key} is {value}, and must be a finite number of at least {least}."
        elif value == "":
            yield f"{key} is empty."


def _are_corpus_paths(paths: Any) -> bool:
    weights = paths.values() if isinstance(paths, dict) else ()
    are_names = isinstance(paths, str | list | dict) and all(isinstance(name, str) and name for name in paths)
    return bool(paths) and are_names and all(isinstance(w, int | float) and 0 < w < math.inf for w in weights)


def _cross_problems(config: Config) -> Iterator[str]:
    model, data, train = config.model, config.data, config.train
    longest = f"the longest sample, {data.longest} tokens (data.max_context + max_knowledge + max_response)"
    if not _are_corpus_paths(data.path):
        yield "data.path must be a folder, a list like [a,b], or folders with weights above 0 like '{a:3,b:1}'."
    elif data.builtin and not isinstance(data.path, str):
        yield "data.builtin needs one folder as data.path. Set data.builtin=null."
    if model.hidden % model.heads:
        yield f"model.hidden ({model.hidden}) must be a multiple of model.heads ({model.heads})."
    if model.dropout >= 1:
        yield f"model.dropout is {model.dropout}, and must be below 1."
    if model.roles == 1:
        yield "model.roles must be 0, for no role table, or at least 2."
    if model.positions is not None and model.positions < data.positions:
        yield f"model.positions ({model.positions}) must cover the {data.positions} that the data.max_* limits allow."
    if data.max_knowledge and model.types == 2:
        yield "data.max_knowledge needs a third token type: set model.types=3."
    if data.max_knowledge in (1, 2):
        yield "data.max_knowledge must be 0, for no knowledge, or at least 3."
    tp, pp, chunks = config.parallel.tp or 1, config.parallel.pp or 1, config.parallel.chunks
    for key, size in ("heads", model.heads), ("ffn", model.ffn):
        if size and size % tp:
            yield f"parallel.tp ({tp}) must divide model.{key} ({size})."
    if pp * chunks > model.layers:
        yield f"parallel.pp x parallel.chunks makes {pp * chunks} stages, and model.layers is only {model.layers}."
    if chunks > 1 and config.parallel.pp == 1:
        yield "parallel.chunks interleaves a pipeline, so it needs parallel.pp of 2 or more."
    for key, budget in ("batch_tokens", train.batch_tokens), ("micro_tokens", train.micro_tokens):
        if budget < data.longest:
            yield f"train.{key} ({budget}) must hold {longest}."
    rows = (data.longest + config.objective.has_latent) * (1 + config.objective.has_false_pairs)
    if data.longest <= train.micro_tokens < rows:
        yield f"train.micro_tokens must be at least {rows} for the longest sample under this objective."
    if data.style == "plato" and not (data.max_turns and data.max_turns < PLATO_TURNS):
        yield f"data.style=plato needs a data.max_turns below {PLATO_TURNS}, the rows of its turn table."
    if (config.curriculum.by == "loss") != (config.curriculum.model is not None):
        yield "curriculum.by=loss and curriculum.model, the model whose loss it is, must be given together."
    if unknown := {*config.init.inherit} - {"architecture", "data", "objective"}:
        yield f"init.inherit can list architecture, data and objective, not {min(unknown)}."
    if "objective" in config.init.inherit and config.init.path is None:
        yield "Fine-tuning needs a model to start from: set init.path."
