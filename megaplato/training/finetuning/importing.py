"""Imports the Hugging Face model that a fine-tune starts from."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.model.weights import StoredModel
from megaplato.storage.checkpoint import State
from megaplato.storage.model_folder import MODEL, read_model, write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.training.starting import origin_like

log = logging.getLogger(__name__)


def imported_model(source: str, run: RunFolder, state: State | None) -> Path:
    """Returns the model folder inside `run`. If the run has begun, `source` must be what it started from."""
    name = expand_home(source)
    folder = run.imported_model
    opened = partial(open_hugging_face, name, styles=["thread", "plato2"])
    if state:
        # A folder is known by its content, since it may have been moved or changed. The hub need not be asked.
        if not Path(name).is_dir():
            is_same = tuple(state.progress.history) == ({"source": name},)
        elif MODEL.holds(folder):
            is_same = _is_import_of(read_model(folder), opened())
        else:
            is_same = origin_like(state.progress.origin, opened()) == state.progress.origin
        if not is_same:
            raise UserError(
                f"The run in {run} did not start from the model that is now at {name}. If its model has moved, give "
                "the new place as --from. For a new run, choose another --out."
            )
    if not (state and MODEL.holds(folder)):
        log.info("Importing %s.", name)
        # A run that has begun keeps the tokenizer that its corpus was prepared with.
        write_model(replace(opened(), tokenizer=open_tokenizer(run.path)) if state else opened(), folder)
    return folder


def _is_import_of(kept: StoredModel, source: StoredModel) -> bool:
    """Compares their networks, chat templates and weights. Release 232cdf5 kept no spare rows of an embedding."""

    def settings(model: StoredModel) -> tuple[object, ...]:
        template = model.tokenizer.template if isinstance(model.tokenizer, ChatTokenizer) else None
        return template, {key: value for key, value in model.spec.as_keys().items() if key.startswith("model.")}

    return settings(kept) == settings(source) and all(
        torch.equal(kept.read(name).float(), source.read(name)[:rows].float())
        for name, (rows, *_) in kept.shapes.items()
    )
