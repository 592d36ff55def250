"""The checks that need nothing but the config: each value's range or choices, and conflicts between keys."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from megaplato.config import LARGEST_COUNT, Config, LoraConfig, ModelConfig, ParallelConfig, SampleLayout
from megaplato.data.layouts import style_of
from megaplato.errors import UserError


def check(config: Config) -> None:
    """Raises all problems of single values or, if there are none, all conflicts between keys."""
    if problems := list(value_problems(config)) or list(_conflicts(config)):
        raise UserError("\n".join(problems))


def choice_problems(key: str, value: object, choices: Iterable[object]) -> Iterator[str]:
    if value not in choices:
        yield f"{key} is {value}, and must be one of: {', '.join(str(each) for each in choices if each is not None)}."


def value_problems(section: Any, prefix: str = "") -> Iterator[str]:
    """Yields a sentence for each value of a config, or of one section, that is outside its range or choices."""
    for each in fields(section):
        key = prefix + each.name
        value = getattr(section, each.name)
        if is_dataclass(value):
            yield from value_problems(value, f"{key}.")
        elif "choices" in each.metadata:
            yield from choice_problems(key, value, each.metadata["choices"])
        elif "range" in each.metadata and value is not None:
            least, most = each.metadata["range"]
            if not least <= value <= most:
                yield f"{key} is {value}, and must be a number from {least:g} to {most:g}."
        elif value == "":
            yield f"{key} is empty."


def network_conflicts(model: ModelConfig, layout: SampleLayout) -> Iterator[str]:
    """Yields the reasons why this network cannot be built, or cannot take samples of this layout."""
    if model.head_size is None and model.hidden % model.heads:
        yield f"model.hidden ({model.hidden}) must be a multiple of model.heads ({model.heads})."
    if model.heads % (model.kv_heads or 1):
        yield f"model.heads ({model.heads}) must be a multiple of model.kv_heads ({model.kv_heads})."
    if model.rope.low_frequency >= model.rope.high_frequency:
        yield "model.rope.low_frequency must be below model.rope.high_frequency."
    if model.types == 1:
        yield "model.types must be 0, for no type embedding, or at least 2."
    style = style_of(layout)
    if model.positions is not None and model.positions < style.positions:
        limits = ", ".join(f"data.{key}={getattr(layout, key)}" for key in style.position_keys)
        yield (
            f"model.positions ({model.positions}) must cover the {style.positions} that {limits} and "
            f"data.max_response={layout.max_response} allow."
        )
    if layout.max_knowledge and model.types == 2:
        yield "data.max_knowledge needs a third token type: set model.types=3."
    yield from style.conflicts()


def _are_corpus_paths(paths: Any) -> bool:
    if not paths or not isinstance(paths, str | list | dict):
        return False
    weights = paths.values() if isinstance(paths, dict) else ()
    has_weights = all(isinstance(weight, int | float) and 0 < weight <= LARGEST_COUNT for weight in weights)
    return has_weights and all(isinstance(name, str) and name for name in paths)


def _conflicts(config: Config) -> Iterator[str]:
    model, data = config.model, config.data
    yield from network_conflicts(model, data)
    if not _are_corpus_paths(data.path):
        yield "data.path must be a folder, a list like [a,b], or folders with weights above 0 like '{a:3,b:1}'."
    elif data.builtin and not isinstance(data.path, str):
        yield "data.builtin needs one folder as data.path. Set data.builtin=null."
    if model.dropout == 1:
        yield f"model.dropout is {model.dropout}, and must be below 1."
    yield from lora_conflicts(config.lora)
    if model.roles == 1:
        yield "model.roles must be 0, for no role embedding, or at least 2."
    if data.max_knowledge in (1, 2):
        yield "data.max_knowledge must be 0, for no knowledge, or at least 3."
    if not all(isinstance(prompt, str) for prompt in config.valid.prompts):  # OmegaConf lets inner lists through
        yield """valid.prompts must be a list of texts, as in 'valid.prompts=["Hi!","Any plans?"]'."""
    elif re.search("[\ud800-\udfff]", "".join(config.valid.prompts)):  # how Python holds bytes that are not UTF-8
        yield "valid.prompts has bytes that are not UTF-8. Set your terminal, or save your script, as UTF-8."
    yield from _parallel_conflicts(config.parallel, model)
    if (config.curriculum.by == "loss") != (config.curriculum.model is not None):
        yield "curriculum.by=loss and curriculum.model, the model whose loss it is, must be given together."
    if unknown := set(config.init.inherit) - {"architecture", "data", "objective"}:
        yield f"init.inherit can list architecture, data and objective, not {min(unknown)}."
    if "objective" in config.init.inherit and config.init.path is None:
        yield "Fine-tuning needs a model to start from: set init.path."


def lora_conflicts(lora: LoraConfig) -> Iterator[str]:
    if lora.rank == 0 and lora.base not in (None, "bf16"):
        yield f"lora.base={lora.base} is for a frozen base, and lora.rank=0 trains all weights. Leave one out."


def has_soft_micro_tokens(config: Config) -> bool:
    """Returns whether an excerpt of a thread may exceed train.micro_tokens.

    It is then a micro-batch by itself. A pipeline's buffers are too small for that, unless they are sized by a
    `step_shape`, as they are in a chat template.
    """
    style = style_of(config.data)
    return style.is_templated or (style.trains_on_trees and config.parallel.pp == 1)


def budget_conflicts(config: Config) -> Iterator[str]:
    """Yields why a step or a micro-batch is too small. That depends on the style, which the corpus may yet change."""
    data, train = config.data, config.train
    for key, budget in ("batch_tokens", train.batch_tokens), ("micro_tokens", train.micro_tokens):
        may_overflow = style_of(data).trains_on_trees if key == "batch_tokens" else has_soft_micro_tokens(config)
        if budget is not None and budget < data.longest and not may_overflow:
            yield (
                f"train.{key} ({budget}) must hold the longest sample, {data.longest} tokens "
                "(data.max_context + max_knowledge + max_response)."
            )


def _parallel_conflicts(parallel: ParallelConfig, model: ModelConfig) -> Iterator[str]:
    tp = parallel.tp or 1
    for key, size in ("heads", model.heads), ("kv_heads", model.kv_heads), ("ffn", model.ffn):
        if size and size % tp:
            yield f"parallel.tp ({tp}) must divide model.{key} ({size})."
    stages = (parallel.pp or 1) * parallel.chunks
    if stages > model.layers:
        yield f"parallel.pp x parallel.chunks makes {stages} stages, and model.layers is only {model.layers}."
    if parallel.chunks > 1 and parallel.pp == 1:
        yield "parallel.chunks interleaves a pipeline, so it needs parallel.pp of 2 or more."
