"""The defaults that depend on the corpus, the objective, the style or the environment."""

import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

from megaplato.config import Config, DataConfig, SampleLayout
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.layouts import TEMPLATE_STYLE, style_of
from megaplato.data.layouts.chat import template_of
from megaplato.data.mixture import has_knowledge, stored_folders
from megaplato.errors import UserError
from megaplato.model.spec import ARCHITECTURES
from megaplato.objectives import objective_class
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.terminal import snippet
from megaplato.text.tokenizers import has_chat_template

log = logging.getLogger(__name__)

_KNOWLEDGE_TOKENS = 128
_GROUP_SHARE = 0.25  # a corpus shows names if more of its conversations than this have over two speakers


def adapt_defaults(config: Config, given: set[str], inherited: dict[str, Any]) -> None:
    """Adapts the keys that are not `given` to this run. `inherited` has the values from the starting model."""
    if "wandb.project" not in given:
        config.wandb.project = os.environ.get("WANDB_PROJECT") or config.wandb.project
    if (
        style_of(config.data).trains_on_trees
        and "data.style" not in given
        and not objective_class(config.objective.name).takes_threads
    ):
        config.data.style = SampleLayout.style
        log.info(
            "This objective cannot take threads as its starting model did, so data.style is %s.", config.data.style
        )
    if config.init.path and ARCHITECTURES[config.model.architecture].rotary and "model.dropout" not in given:
        config.model.dropout = 0.0  # Llama and Qwen were trained with none
    if objective_class(config.objective.name).needs_reference and "model.dropout" not in given:
        config.model.dropout = 0.0  # the reference model has none, so its noise would look like a preference
    folders = stored_folders(config.data.path)
    if folders and has_chat_template(folders[0]) and objective_class(config.objective.name).takes_threads:
        _adapt_to_template(config.data, given, inherited, [read_report(folder) for folder in folders])
    if folders:
        normalise_system_prompt(config.data, "data.system" in given)
    if "data.max_knowledge" not in given:
        _make_room_for_knowledge(config, given)
    is_widened = widen_context(config, given)
    _adapt_to_style(config, given | _kept_in_style(config, inherited) | ({"data.max_context"} if is_widened else set()))


def widen_context(config: Config, given: set[str]) -> bool:
    """In a chat template, lets a context take all the positions that the other limits leave. Returns whether it did.

    A run that has begun keeps the limit that it had.
    """
    data, positions = config.data, config.model.positions
    if not (style_of(data).is_templated and positions) or "data.max_context" in given:
        return False
    state = RunFolder(Path(config.run.dir)).checkpoints().newest_state()
    room = max(3, positions - data.max_knowledge - data.max_response)
    data.max_context = state.spec.sample_layout.max_context if state else room
    return True


def normalise_system_prompt(data: DataConfig, is_given: bool) -> None:
    """Trims data.system, as many templates do, and refuses one that other programs would tokenise otherwise."""
    data.system = (data.system or "").strip() or None
    if not data.system:
        return
    if not style_of(data).is_templated:
        if is_given:
            raise UserError(
                "A system prompt needs a chat template, and this model is trained in none. Leave out --system and "
                "data.system. Such a model takes a persona as its dialogues' knowledge, or from `chat --persona`."
            )
        log.warning("This run has no chat template, so it leaves out the starting model's system prompt.")
        data.system = None
    elif not template_of(data, open_tokenizer(stored_folders(data.path)[0])).is_plain_text(data.system):
        raise UserError(
            f"The system prompt {snippet(data.system)} holds one of the model's special tokens, or something that is "
            "not text, which transformers and Ollama would tokenise differently. Give one without it."
        )


def _adapt_to_template(
    data: SampleLayout, given: set[str], inherited: dict[str, Any], reports: list[dict[str, Any]]
) -> None:
    """Turns on the tokenizer's chat template, with names for groups, and with reasoning if any reply has it."""
    was_without = bool(inherited.get("data.style")) and not inherited["data.labels"]
    if "data.style" not in given and "data.style" not in inherited:
        data.style = TEMPLATE_STYLE
    if not style_of(data).takes_template or was_without:
        return
    if "data.labels" not in given and any(report.get("tool_calls") for report in reports):
        data.labels = "roles"  # a group's template has no place for tools
    elif "data.labels" not in given and data.labels != "names":
        threads = sum((Counter(report.get("threads_by_speakers", {})) for report in reports), Counter())
        groups = threads.total() - threads["1"] - threads["2"]
        data.labels = "names" if groups > _GROUP_SHARE * (groups + threads["2"]) else "roles"
    reasoned = sum(report.get("replies_with_reasoning", 0) for report in reports)
    if "data.reasoning" not in given:
        data.reasoning = reasoned > 0 and data.labels == "roles"
    if reasoned and data.labels == "names":
        log.warning("A group's template does not support reasoning, so it is left out. data.labels=roles keeps it.")
    if data.labels == "names" and "data.speaker" not in given:
        replies = sum((Counter(report.get("replies_by_speaker", {})) for report in reports), Counter())
        if data.speaker not in replies:  # an inherited speaker stays if they are among the main ones
            data.speaker = max(replies, key=replies.__getitem__, default=None)


def _make_room_for_knowledge(config: Config, given: set[str]) -> None:
    """Lets a corpus's personas and system prompts reach the model, and grows the embeddings to suit."""
    data, model = config.data, config.model
    if data.max_knowledge or not has_knowledge(data.path):
        return
    data.max_knowledge = _KNOWLEDGE_TOKENS
    if model.types and "model.types" not in given:
        model.types = max(model.types, 3)
    if model.positions and "model.positions" not in given:
        model.positions = max(model.positions, style_of(data).positions)
    log.info("The corpus has knowledge, so data.max_knowledge is %d.", data.max_knowledge)


def _kept_in_style(config: Config, inherited: dict[str, Any]) -> set[str]:
    """Returns the keys that the starting model was trained with, if that was in this run's style."""
    if inherited.get("data.style") != config.data.style:
        return set()
    return set(inherited) - (set() if inherited["data.max_knowledge"] else {"data.knowledge_position"})


def _adapt_to_style(config: Config, fixed: set[str]) -> None:
    """Sets the keys, except the `fixed` ones, for which the sample style has a better default."""
    corpora = (Corpus(folder, bytes_to_check=0) for folder in stored_folders(config.data.path))
    chosen = style_of(config.data).defaults(config.model, fixed, corpora)
    for key, value in chosen.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    if chosen:
        log.info("Chosen for %ss: %s.", config.data.style, " ".join(f"{key}={value}" for key, value in chosen.items()))
