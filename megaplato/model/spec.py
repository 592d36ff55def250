"""The specification of a model: everything about it except the values of its weights."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from megaplato.config import Config, LoraConfig, ModelConfig, ObjectiveConfig, RopeConfig, SampleLayout, dotted
from megaplato.config_checks import choice_problems, network_conflicts, value_problems
from megaplato.data.layouts import STYLES, style_of
from megaplato.data.layouts.style import SampleStyle
from megaplato.errors import UserError
from megaplato.model import llama_terms
from megaplato.model.wrapped.structure import ModelStructure, structure_of

SIZE_KEYS = ("model.layers", "model.hidden", "model.heads", "model.ffn", "model.kv_heads", "model.head_size")


class Traits(NamedTuple):
    """Lists the ways in which architectures differ. Block and Transformer read these, never an architecture's name."""

    # True puts a norm before each sublayer and after the last layer; False on the input and after each sublayer.
    pre_norm: bool
    # The norms' epsilon, unless model.norm_eps gives another.
    eps: float
    # The feed-forward activation: "swiglu", or a GELU by torch's name for its approximation, "none" or "tanh".
    activation: str
    # Whether the language head has a layer of its own before the output embedding, and a bias after it.
    head_transform: bool
    # True puts a dropout after the feed-forward's GELU; False puts one on the input.
    inner_dropout: bool
    # Whether norms divide by the root mean square, with no mean and no bias.
    rms_norm: bool = False
    # Whether the queries and keys are rotated by position (RoPE), in place of a position embedding.
    rotary: bool = False
    # Whether each head of the queries and of the keys has an RMSNorm, before RoPE.
    head_norm: bool = False
    # The linear layers of a block that have a bias.
    biases: tuple[str, ...] = ("query", "key", "value", "output", "up", "down")


_LLAMA = Traits(
    pre_norm=True, eps=1e-6, activation="swiglu", head_transform=False, inner_dropout=False,
    rms_norm=True, rotary=True, biases=(),
)  # fmt: skip

# The keys are the values of `model.architecture`. Stored models name theirs, so a released entry must never change.
ARCHITECTURES = {
    "plato2": Traits(pre_norm=True, eps=1e-5, activation="none", head_transform=True, inner_dropout=False),
    "plato": Traits(pre_norm=False, eps=1e-12, activation="none", head_transform=False, inner_dropout=True),
    "bert": Traits(pre_norm=False, eps=1e-12, activation="none", head_transform=True, inner_dropout=False),
    "gpt2": Traits(pre_norm=True, eps=1e-5, activation="tanh", head_transform=False, inner_dropout=False),
    "llama": _LLAMA,
    "qwen2": _LLAMA._replace(biases=("query", "key", "value")),
    "qwen3": _LLAMA._replace(head_norm=True),
    "transformers": _LLAMA,  # any model of wrapped/, which builds it from its own config, and not from traits
}
WRAPPED = "transformers"
USUAL_LORA = LoraConfig(rank=16, alpha=32.0, base="bf16")


@dataclass(frozen=True)
class WrappedConfig:
    """Holds the config of a model that transformers builds, and any verdict of wrapped/equivalence.py on it."""

    config: str  # the content of its config.json or, of a multimodal model, that of its text part
    takes_trees: bool | None = field(default=None, compare=False)
    fits_fp16: bool = field(default=True, compare=False)  # whether its hidden states stay well within fp16's range
    tried_with: str | None = field(default=None, compare=False)  # the transformers release that was checked

    @classmethod
    def of(cls, config: dict[str, Any], **verdict: Any) -> Self:
        return cls(json.dumps(config, sort_keys=True), **verdict)


@dataclass(frozen=True)
class ModelSpec:
    """Holds all that decides what a set of weights means: their shapes, and how a dialogue is laid out for them.

    The fields are those of ModelConfig, with every default worked out.
    """

    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab_size: int  # the embedding's rows. An imported model may have spare ones, after its tokenizer's last id
    positions: int
    types: int
    roles: int
    sample_layout: SampleLayout
    kv_heads: int
    head_size: int
    architecture: str = "plato2"
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    tied_head: bool = True
    attention_bias: bool = False
    norm_eps: float | None = None  # left open, so that it follows a change of architecture
    rope: RopeConfig = field(default_factory=RopeConfig)
    wrapped: WrappedConfig | None = None  # if set, the sizes above only describe that model
    lora: LoraConfig = field(default_factory=lambda: LoraConfig(rank=0))

    @classmethod
    def of(cls, model: ModelConfig, layout: SampleLayout, vocab_size: int, objective: ObjectiveConfig) -> Self:
        style = style_of(layout)
        return cls(
            layers=model.layers,
            hidden=model.hidden,
            heads=model.heads,
            ffn=model.ffn or 4 * model.hidden,
            vocab_size=vocab_size,
            positions=model.positions or style.positions,
            types=style.token_types if model.types is None else model.types,
            roles=model.roles,
            sample_layout=layout,
            architecture=model.architecture,
            objective=objective,
            kv_heads=model.kv_heads or model.heads,
            head_size=model.head_size or model.hidden // model.heads,
            tied_head=model.tied_head,
            attention_bias=model.attention_bias,
            norm_eps=model.norm_eps,
            rope=model.rope,
        )

    @classmethod
    def of_run(cls, config: Config, start: "ModelSpec | None", vocab_size: int) -> "ModelSpec":
        """Returns the spec of a run, from its config and from `start` for whatever no key gives.

        `start` is the run's own spec if it has begun, or else its starting model's. It also gives the embedding's size,
        which for an imported model may exceed its tokenizer's `vocab_size`.
        """
        embedding_rows = start.vocab_size if start else vocab_size
        spec = cls.of(config.model, config.data.sample_layout, embedding_rows, config.objective)
        if start and start.wrapped:
            spec = replace(spec.describing(start.wrapped), lora=start.lora)
        elif spec.architecture == WRAPPED:
            raise UserError("model.architecture=transformers needs an imported model of that kind as init.path.")
        if start is None and (config.lora.rank or config.lora.alpha or config.lora.base):
            raise UserError("LoRA adapts a model that is already trained: set init.path.")
        spec = spec.with_lora(config.lora)
        if spec.wrapped and not spec.style.is_templated:
            raise UserError(
                "A model that transformers builds, as under LoRA, is trained only in its chat template. So it needs "
                "objective.name=generation, dpo or kto, and data.style=thread, and data.labels cannot be null."
            )
        if spec.wrapped and (config.model.dropout or spec.roles or spec.types):
            raise UserError("A model that transformers builds, as under LoRA, has no model.dropout, roles or types.")
        return spec

    def with_lora(self, asked: LoraConfig) -> "ModelSpec":
        """Applies LoRA settings. What is not `asked` stays as it is or, for a new adapter, takes its default."""
        if asked.rank == 0 or not (self.lora.rank or asked.rank or asked.alpha or asked.base):
            return replace(self, lora=LoraConfig(rank=0))
        values = {key: value or vars(self.lora)[key] or vars(USUAL_LORA)[key] for key, value in vars(asked).items()}
        return replace(self.as_wrapped(), lora=LoraConfig(**values))

    def as_wrapped(self) -> "ModelSpec":
        """Returns the spec of the same model in transformers' backbone, which is the one that has LoRA."""
        if self.wrapped:
            return self
        if self.architecture not in llama_terms.CLASSES or self.types or self.roles:
            raise UserError(
                f"LoRA needs a model that transformers has, and this {self.architecture} model is megaplato's own. "
                "Set lora.rank=0, or give finetune a Hugging Face model as --from."
            )
        config = {"model_type": self.architecture, "vocab_size": self.vocab_size, **llama_terms.config_of(self)}
        return self.describing(WrappedConfig.of(config))

    def describing(self, wrapped: WrappedConfig) -> "ModelSpec":
        """Returns the spec of the `wrapped` model, with defaults for the values that only our own layers read."""
        unread: dict[str, Any] = {"attention_bias": False, "norm_eps": None, "rope": RopeConfig()}
        return replace(self, architecture=WRAPPED, wrapped=wrapped, **unread)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Reads a stored spec. Raises KeyError, TypeError or ValueError if `stored` describes no network."""
        values = dict(stored)
        values["sample_layout"] = SampleLayout(**values.pop("layout"))
        values["objective"] = ObjectiveConfig(**values.get("objective", {}))
        values["rope"] = RopeConfig(**values.get("rope", {}))
        values["lora"] = LoraConfig(**values.get("lora", {"rank": 0}))
        values["wrapped"] = WrappedConfig.of(**values["wrapped"]) if "wrapped" in values else None
        if "head_size" not in values:  # version 1 of the model format has no head_size or kv_heads
            if not values["heads"] or values["hidden"] % values["heads"]:
                raise ValueError(f"model.heads ({values['heads']}) must divide model.hidden ({values['hidden']})")
            values |= {"kv_heads": values["heads"], "head_size": values["hidden"] // values["heads"]}
        spec = cls(**values)
        if problem := next(spec._problems(), None):
            raise ValueError(problem)
        return spec

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        stored["layout"] = stored.pop("sample_layout")
        if self.wrapped:
            stored["wrapped"]["config"] = json.loads(self.wrapped.config)
        else:
            del stored["wrapped"], stored["lora"]
        return stored

    def _problems(self) -> Iterator[str]:
        """Yields what is wrong with this spec. Take only the first, since each check relies on those before it."""
        yield from _type_problems(self)
        model = ModelConfig(
            **{each.name: vars(self)[each.name] for each in fields(ModelConfig) if each.name in vars(self)}
        )
        yield from value_problems(model, "model.")
        yield from value_problems(self.sample_layout, "data.")
        yield from value_problems(self.objective, "objective.")
        yield from value_problems(self.lora, "lora.")
        if self.lora.rank and not (self.wrapped and self.lora.alpha and self.lora.base):
            yield "an adapter needs lora.alpha, lora.base and transformers' config"
        yield from choice_problems("model.architecture", self.architecture, ARCHITECTURES)
        yield from choice_problems("data.style", self.sample_layout.style, STYLES)
        yield from network_conflicts(model, self.sample_layout)
        yield from architecture_conflicts(model)

    @cached_property
    def traits(self) -> Traits:
        traits = ARCHITECTURES[self.architecture]
        biases = {*traits.biases, *(("query", "key", "value", "output") if self.attention_bias else ())}
        return traits._replace(eps=self.norm_eps or traits.eps, biases=tuple(sorted(biases)))

    @property
    def style(self) -> SampleStyle:
        return style_of(self.sample_layout)

    @property
    def reading_layout(self) -> SampleLayout:
        """Returns the sample layout for inference.

        In a chat template, a model's context may use all of its positions, whatever length it was trained at.
        """
        layout = self.sample_layout
        if not self.style.is_templated:
            return layout
        return replace(layout, max_context=self.positions - layout.max_response - layout.max_knowledge)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def inner_width(self) -> int:
        """Returns the output width of the feed-forward layer's first matmul, gates included."""
        return 2 * self.ffn if self.traits.activation == "swiglu" else self.ffn

    @property
    def structure(self) -> ModelStructure:
        """Returns the tensors and layers of a wrapped model."""
        assert self.wrapped
        return structure_of(self.wrapped.config)

    def as_keys(self) -> dict[str, Any]:
        """Returns the config keys that give this spec. No key holds the vocabulary size, or transformers' config."""
        model = asdict(self)
        del model["vocab_size"], model["wrapped"]
        sections = {"data": model.pop("sample_layout"), "objective": model.pop("objective"), "lora": model.pop("lora")}
        return dict(dotted(sections | {"model": model}))


def architecture_conflicts(model: ModelConfig) -> Iterator[str]:
    head_size = model.head_size or model.hidden // model.heads
    if ARCHITECTURES[model.architecture].rotary and head_size % 2:
        yield f"model.architecture={model.architecture} rotates pairs of features, so a head cannot have {head_size}."


def _type_problems(section: Any) -> Iterator[str]:
    for each in fields(section):
        value, kind = getattr(section, each.name), each.type
        if is_dataclass(value):
            yield from _type_problems(value)
        elif not isinstance(value, int | float if kind is float else kind):  # type: ignore[arg-type]
            yield f"{each.name} cannot be {value!r}"
