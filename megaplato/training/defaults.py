"""The defaults that depend on the corpus, the objective or the style."""

import logging
from typing import Any

from megaplato.config import Config, SampleLayout
from megaplato.data.corpus import Corpus
from megaplato.data.mixture import has_knowledge, stored_folders
from megaplato.data.threads.knowledge import cheaper_knowledge_position
from megaplato.objectives import objective_class

log = logging.getLogger(__name__)

_KNOWLEDGE_TOKENS = 128
_THREAD_ROLES = 16
_THREAD_CONTEXT = 896


def adapt_defaults(config: Config, given: set[str], inherited: dict[str, Any]) -> None:
    """It changes none of the keys that the user has `given`. `inherited` are the values from the starting model."""
    if (
        config.data.is_threaded
        and "data.style" not in given
        and not objective_class(config.objective.name).takes_threads
    ):
        config.data.style = SampleLayout.style
        log.info(
            "This objective cannot take threads as its starting model did, so data.style is %s.", config.data.style
        )
    if "data.max_knowledge" not in given:
        _make_room_for_knowledge(config, given)
    if config.data.is_threaded:
        _suit_threads(config, given | _learnt_in_threads(inherited))


def _make_room_for_knowledge(config: Config, given: set[str]) -> None:
    """Lets a corpus's personas and system prompts reach the model, with the tables that this needs."""
    data, model = config.data, config.model
    if data.max_knowledge or not has_knowledge(data.path):
        return
    data.max_knowledge = _KNOWLEDGE_TOKENS
    if model.types and "model.types" not in given:
        model.types = max(model.types, 3)
    if model.positions and "model.positions" not in given:
        model.positions = max(model.positions, data.positions)
    log.info("The corpus has knowledge, so data.max_knowledge is %d.", data.max_knowledge)


def _learnt_in_threads(inherited: dict[str, Any]) -> set[str]:
    """The keys that a thread model was trained with, and so keeps."""
    if inherited.get("data.style") != "thread":
        return set()
    return set(inherited) - (set() if inherited["data.max_knowledge"] else {"data.knowledge_position"})


def _suit_threads(config: Config, fixed: set[str]) -> None:
    """Sets those keys, but for the `fixed` ones, whose defaults would serve the thread style badly."""
    data, model = config.data, config.model
    chosen = []
    if not model.roles and "model.roles" not in fixed:  # only roles tell the speakers apart
        model.roles = _THREAD_ROLES
        chosen.append(f"model.roles={model.roles}")
    if "data.max_context" not in fixed:  # each cut of a context repeats rows, so a long one is cheaper
        room = model.positions - data.max_knowledge - data.max_response if model.positions else _THREAD_CONTEXT
        data.max_context = max(data.max_context, min(room, _THREAD_CONTEXT))
        chosen.append(f"data.max_context={data.max_context}")
    if data.max_knowledge and "data.knowledge_position" not in fixed:
        corpora = (Corpus(folder, bytes_to_check=0) for folder in stored_folders(data.path))
        data.knowledge_position = cheaper_knowledge_position(corpora, data)
        chosen.append(f"data.knowledge_position={data.knowledge_position}")
    if chosen:
        log.info("Chosen for threads: %s.", " ".join(chosen))
