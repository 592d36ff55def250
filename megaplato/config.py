"""Every config key with its default and its range or choices, which config_checks.py enforces.

training/precedence.py fills these dataclasses from experiments and overrides. Other code takes the section that it
needs as an argument. docs/configuration.md is the users' list of the keys.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

GB = 2**30  # bytes, wherever megaplato takes or reports a size
CONTEXT_STEP = 512  # tokens. A context length that is cut to fit in memory is a multiple of it

CorpusPaths = str | list[str] | dict[str, float]  # a corpus, several, or several with weights

LARGEST_COUNT = 10**18  # fits the 64-bit integers that count steps and samples
_LARGEST_SIZE = 10**8  # of one axis of a tensor


def _number(default: float | None, *, least: float, most: float = LARGEST_COUNT) -> Any:
    return field(default=default, metadata={"range": (least, most)})


def _one_of(default: str | int | None, *others: str | int) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


@dataclass
class RopeConfig:
    """The settings of rotary position embeddings (RoPE). The last four fields are those of Llama 3's scaling."""

    # The base of the wavelengths.
    theta: float = _number(10_000.0, least=1)
    # How much the longest wavelengths are stretched. 1 turns scaling off.
    factor: float = _number(1.0, least=1)
    # The context length that the model was trained on before scaling.
    original_positions: int = _number(8192, least=1, most=_LARGEST_SIZE)
    # A frequency with fewer rotations than this over that context is scaled in full.
    low_frequency: float = _number(1.0, least=0)
    # One with more rotations than this is not scaled. Those between are interpolated.
    high_frequency: float = _number(4.0, least=0)


@dataclass
class ModelConfig:
    """The size and architecture of the network. The defaults are the size `small`."""

    # Transformer blocks.
    layers: int = _number(6, least=1, most=10_000)
    # The hidden size.
    hidden: int = _number(384, least=1, most=_LARGEST_SIZE)
    # Attention heads. They must divide `hidden`, unless `head_size` is given.
    heads: int = _number(6, least=1, most=10_000)
    # The inner size of the feed-forward layer. None is 4 x hidden.
    ffn: int | None = _number(None, least=1, most=_LARGEST_SIZE)
    # The size of the position embedding or, with RoPE, only a limit. None is what the longest sample needs.
    positions: int | None = _number(None, least=1, most=_LARGEST_SIZE)
    # The size of the token-type embedding. 0 leaves it out. None is 2, or 3 with knowledge, or 0 in a chat template.
    types: int | None = _number(None, least=0, most=_LARGEST_SIZE)
    # The size of the role embedding, which tells several speakers apart. 0 leaves it out.
    roles: int = _number(0, least=0, most=_LARGEST_SIZE)
    # The kinds of norm, positions, feed-forward layer and language head: a name in model/spec.py's ARCHITECTURES.
    architecture: str = "plato2"
    # The probability of every dropout.
    dropout: float = _number(0.1, least=0, most=1)
    # The standard deviation of newly initialised matrices and embeddings.
    init_std: float = _number(0.02, least=1e-6)
    # Key-value heads, for grouped-query attention. None is as many as `heads`.
    kv_heads: int | None = _number(None, least=1, most=10_000)
    # The size of an attention head. None is hidden / heads.
    head_size: int | None = _number(None, least=1, most=_LARGEST_SIZE)
    # Whether the output layer shares its weights with the token embedding.
    tied_head: bool = True
    # Whether attention's four projections have biases, in an architecture that otherwise has none.
    attention_bias: bool = False
    # The norms' epsilon. None is the architecture's own.
    norm_eps: float | None = _number(None, least=1e-30, most=1)
    rope: RopeConfig = field(default_factory=RopeConfig)


@dataclass
class LoraConfig:
    """LoRA adapters on the linear layers of a frozen base. A None takes the starting adapter's value, if any."""

    # The rank of each adapter. 0 trains all weights. None leaves it to `finetune`; in `train` it is 0, or 16 if
    # another of these keys is given.
    rank: int | None = _number(None, least=0, most=4096)
    # An adapter's output is scaled by alpha / rank. None is 32.
    alpha: float | None = _number(None, least=1e-6)
    # How the base's matrices are kept: unquantised, in 8 bits or in 4. None leaves it to `finetune`, or is bf16.
    base: str | None = _one_of(None, "bf16", "int8", "nf4")


@dataclass
class ObjectiveConfig:
    # What the model is trained to do: a name in objectives/__init__.py.
    name: str = "generation"
    # K, the number of values that a latent model's z can take.
    latents: int = _number(20, least=2, most=100_000)
    # In DPO and KTO, the scale of a reply's log-ratio to the starting model. More keeps the two models closer.
    beta: float = _number(0.1, least=1e-6)
    # In DPO, the weight of the chosen replies' negative log-likelihood.
    nll_weight: float = _number(0.2, least=0)
    # In KTO, the weight of a bad reply, where a good one has 1.
    bad_weight: float = _number(1.0, least=0)


@dataclass
class SampleLayout:
    """How a dialogue becomes token ids. It is stored with a model, whose input must look as it did in training.

    In a chat template no text is cut, and the first three keys only add up to the limit on a prompt with its reply.
    """

    # The most tokens of context, delimiters included.
    max_context: int = _number(128, least=3, most=_LARGEST_SIZE)
    # The most tokens of a response, delimiters included. A longer one is cut.
    max_response: int = _number(128, least=2, most=_LARGEST_SIZE)
    # The most tokens of knowledge, such as a persona. 0 leaves knowledge out.
    max_knowledge: int = _number(0, least=0, most=_LARGEST_SIZE)
    # The most turns of context. None is as many as fit.
    max_turns: int | None = _number(None, least=1)
    # Positions count through the whole sample, or outwards from the start of the response.
    position_style: str = _one_of("continuous", "relative")
    # Whether the start of a dialogue's first turn fills the room that whole turns leave.
    truncate_first_turn: bool = False
    # Which side of the context the knowledge is on.
    knowledge_position: str = _one_of("after_context", "before_context")
    # The order of its sentences.
    knowledge_order: str = _one_of("original", "reversed")
    # The end that is cut from knowledge that is too long.
    knowledge_truncate: str = _one_of("right", "left")
    # Which file of data/layouts/ arranges the ids. `plato` ignores the five fields above, and `thread` the first two.
    style: str = "plato2"
    # In the `plato` style, the tokens that are kept of each turn.
    max_utterance: int = _number(50, least=1, most=_LARGEST_SIZE)
    # In the `plato` style, the tokens that are kept of each sentence of knowledge.
    max_sentence: int = _number(16, least=1, most=_LARGEST_SIZE)
    # In the `thread` style, what heads each turn in the tokenizer's chat template: user or assistant, or the speaker's
    # name. None uses no template.
    labels: str | None = _one_of(None, "roles", "names")
    # With names, whom the model speaks as unless it is told. None is "assistant".
    speaker: str | None = None
    # In a chat template, the system prompt of each conversation that has none. None leaves that to the template.
    system: str | None = None
    # In a chat template, whether the model is asked to reason before it replies, unless a request says otherwise.
    reasoning: bool = False

    @property
    def longest(self) -> int:
        """Returns the most tokens that a sample can have."""
        return self.max_context + self.max_knowledge + self.max_response


@dataclass
class DataConfig(SampleLayout):
    # The corpus or corpora, as CorpusPaths. OmegaConf cannot check that union.
    path: Any = "data/corpus"
    # Chats that come with the install, to prepare at `path` if no corpus is there.
    builtin: str | None = _one_of(None, "chitchat")
    # In `finetune`, the starting model's own answers that are trained on too, as a share of the corpus's tokens.
    replay: float = _number(0.0, least=0, most=10)

    @property
    def sample_layout(self) -> SampleLayout:
        return SampleLayout(**{each.name: getattr(self, each.name) for each in fields(SampleLayout)})


@dataclass
class TrainConfig:
    # The length of the run in optimiser steps. If it is set, `epochs` is ignored.
    steps: int | None = _number(None, least=1)
    # The length of the run in passes over the corpus. It may be a fraction.
    epochs: float = _number(1.0, least=1e-9)
    # The global batch size in tokens. In a chat template only those in the loss count. An excerpt of a thread that has
    # more is a step by itself.
    batch_tokens: int = _number(8192, least=1, most=2**31)
    # The most tokens in a micro-batch. It changes memory and speed, but not the step's samples. None leaves it to the
    # planner.
    micro_tokens: int | None = _number(4096, least=1)
    # The peak learning rate.
    lr: float = _number(5e-4, least=0)
    # How the learning rate decays after the warm-up.
    schedule: str = _one_of("noam", "linear", "cosine")
    # The steps in which the learning rate rises to `lr`.
    warmup: int = _number(200, least=0)
    # The largest share of the run that the warm-up may take. None is no limit. Giving only `warmup` sets None.
    warmup_share: float | None = _number(0.1, least=0, most=1)
    # AdamW's weight decay, for all parameters except biases and norms.
    weight_decay: float = _number(0.01, least=0)
    # AdamW's epsilon.
    adam_eps: float = _number(1e-8, least=1e-30)
    # The largest gradient norm. 0 is no clipping.
    clip: float = _number(0.1, least=0)
    # The dtype of the forward and backward passes. `auto` is bf16 on a GPU or a CPU that supports it. Any other GPU
    # gets fp16, and any other CPU fp32.
    precision: str = _one_of("auto", "fp32", "bf16", "fp16")
    # Whether to use activation checkpointing on each block. None uses it on as few blocks as memory requires.
    recompute: bool | None = False


@dataclass
class ParallelConfig:
    # The tensor-parallel size. None leaves it to the planner.
    tp: int | None = _number(1, least=1)
    # The pipeline-parallel size. None leaves it to the planner.
    pp: int | None = _number(1, least=1)
    # The pipeline stages on each of those ranks. More than 1 interleaves them.
    chunks: int = _number(1, least=1)
    # ZeRO-3 shards weights, gradients and Adam's state. ZeRO-1 also keeps whole weights and gradients on each replica.
    zero: int = _one_of(3, 1)
    # How many data-parallel ranks ZeRO shards over. The rest hold replicas. None leaves it to the planner.
    shard: int | None = _number(None, least=1)
    # The seconds that a rank waits for another.
    timeout: float = _number(600.0, least=1, most=10**9)
    # Merged into DeepSpeed's own config, as far as engine/settings.py allows.
    deepspeed: dict[str, Any] = field(default_factory=dict)


@dataclass
class InitConfig:
    # A model folder, run folder or checkpoint to take the first weights from.
    path: str | None = None
    # What the config takes from that model beside its size: any of architecture, data and objective.
    inherit: list[str] = field(default_factory=lambda: ["architecture"])


@dataclass
class CurriculumConfig:
    # What makes a sample hard. None is no curriculum.
    by: str | None = _one_of(None, "length", "loss")
    # For `by: loss`, the generator whose loss it is.
    model: str | None = None
    # The passes over the corpus that the curriculum takes, before the ordinary epochs.
    epochs: float = _number(1.0, least=1e-9)


@dataclass
class ValidConfig:
    # The steps between validations. The last step has one too.
    every: int = _number(500, least=1)
    # How many samples are validated, always the same ones. None is all.
    samples: int | None = _number(10_000, least=1)
    # How many validation contexts get a sample reply.
    replies: int = _number(4, least=0)
    # Texts to reply to, in place of those contexts.
    prompts: list[str] = field(default_factory=list)
    # Whether to validate before the first step too.
    at_start: bool = False
    # The run ends once this many validations in a row have not beaten the best. None never ends it early.
    patience: int | None = _number(None, least=1)


@dataclass
class CheckpointConfig:
    # The steps between saves.
    every: int = _number(500, least=1)
    # The most minutes between saves. None is no limit.
    minutes: float | None = _number(60.0, least=0)
    # How many of the newest checkpoints are kept, beside the best.
    keep: int = _number(2, least=1)
    # Which checkpoint becomes the run's model: the last, or the one with the least validation loss.
    final: str = _one_of("last", "best")
    # Whether training goes on during a save, which takes a copy of the state in host memory.
    background: bool = True


@dataclass
class SpikesConfig:
    # Whether to skip a step whose loss or gradient norm is far above the recent ones, and to roll back if the loss
    # stays high.
    skip: bool = False
    # How many more steps with a high loss than without make the run roll back.
    patience: int = _number(10, least=1)
    # How often the run rolls back to about the same step before it stops.
    tries: int = _number(3, least=0)


@dataclass
class LogConfig:
    # The steps between lines of metrics.
    every: int = _number(10, least=1)
    # Whether to record a profiler trace of a few steps.
    profile: bool = False


@dataclass
class WandbConfig:
    # The W&B project that the run is logged to. WANDB_PROJECT replaces this default.
    project: str = "megaplato"
    # `auto` follows WANDB_MODE, and otherwise is online if there is an account.
    mode: str = _one_of("auto", "online", "offline", "disabled")
    # Whether to send the sample replies, with the validation texts that they answer.
    replies: bool = False


@dataclass
class RunConfig:
    # The run folder, for checkpoints, metrics and the final model.
    dir: str = "runs/default"


class StepShape(NamedTuple):
    """Measured lengths of a corpus's samples, in a chat template or as comparisons. They size a step."""

    longest: int  # the tokens of the longest sample
    shared: int  # the average length of the prefix that a step's samples share
    inputs_per_target: float  # the input tokens outside that prefix, for each token in the loss


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    init: InitConfig = field(default_factory=InitConfig)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig)
    valid: ValidConfig = field(default_factory=ValidConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    spikes: SpikesConfig = field(default_factory=SpikesConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    run: RunConfig = field(default_factory=RunConfig)
    # Seeds the initial weights, the order of samples, dropout, negatives, masks and noise.
    seed: int = 0
    # Phases to train in turn, as PLATO-2 has three: the experiment of each, by the name of its folder.
    stages: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.step_shape: StepShape | None = None  # not a config key: planner/measuring.py sets it from the corpus

    @property
    def longest_sample(self) -> int:
        """Returns the length of the longest sample or, until that has been measured, the limit on it."""
        return self.step_shape.longest if self.step_shape else self.data.longest

    @property
    def input_tokens(self) -> int:
        """Returns an estimate of the input tokens of one step."""
        shape, tokens = self.step_shape, self.train.batch_tokens
        return round(shape.shared + shape.inputs_per_target * tokens) if shape else tokens


def dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of nested dictionaries, under keys like train.lr."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def changes(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str] | None = None) -> list[str]:
    """Returns a phrase for each of `keys` whose value differs. By default, all keys are compared."""
    changed = (key for key in keys or old | new if old.get(key) != new.get(key))
    return [f"{key} was {old.get(key)} and is now {new.get(key)}" for key in changed]
