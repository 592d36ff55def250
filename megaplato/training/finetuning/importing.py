"""Imports the Hugging Face model that a fine-tune starts from."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from megaplato.config import LoraConfig
from megaplato.errors import UserError
from megaplato.folders import expand_home, stored_kind
from megaplato.interop.chat_template import given_template
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.interop.peft_adapter import adapter_at
from megaplato.model.weights import BaseRef, StoredModel
from megaplato.storage.checkpoint import CheckpointState
from megaplato.storage.hub import ModelFiles
from megaplato.storage.locate import open_model, stored_spec
from megaplato.storage.model_folder import MODEL, read_model, write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.text.templates.writing import without_system
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import TEMPLATE_FILE, ChatTokenizer
from megaplato.training.starting import origin_like

log = logging.getLogger(__name__)

STYLES = "thread", "plato2"
_FOREIGN_CONFIGS = "config.json", "adapter_config.json"
_TRIAL = [{"role": role, "content": "Hi."} for role in ("system", "user", "assistant", "user")]


def starting_model(
    source: str,
    template: str | None,
    run: RunFolder,
    state: CheckpointState | None,
    lora: LoraConfig | None = None,
    seed: int = 0,
) -> Path:
    """Returns `source` if it is a model of megaplato's, and otherwise its import inside `run`.

    With a `lora`, a new run's import is an adapter, drawn from `seed`, which only refers to its base.
    If the run has begun, `source` must be what it started from. It keeps its template, and refuses any other.
    """
    name = expand_home(source)
    if stored_spec(Path(name)):
        check_own_template(name, template)
        return Path(name)

    folder = run.imported_model
    if state is None:
        log.info("Importing %s.", name)
        write_model(open_hugging_face(name, styles=STYLES, template=template, lora=lora, seed=seed), folder)
        return folder

    tokenizer = open_tokenizer(run.path)  # the one that its corpus was prepared with
    if template and not _has_template(tokenizer, template):
        raise UserError(
            f"The run in {run} began with another chat template than {template}. Leave out --template to go on with "
            "it. For a new run, choose another --out."
        )
    history, lora, seed = tuple(state.progress.history), state.spec.lora, state.config["seed"]
    was_given = any(entry.get("template_given") for entry in history)

    @cache
    def opened() -> StoredModel:
        # The run's tokenizer takes the place of this one, so any template will do that cannot be refused.
        return open_hugging_face(name, styles=STYLES, template="plain" if was_given else None, lora=lora, seed=seed)

    # A folder is known by its content, since it may have been moved or changed. The hub need not be asked.
    if not Path(name).is_dir():
        is_same = [entry.get("source") for entry in history] == [name]
    elif state.progress.base:
        base = opened().base
        is_same = base is not None and base.crc32 == state.progress.base["crc32"]
        if adapter_at(ModelFiles(name)):  # which must be the same too
            is_same = origin_like(state.progress.origin, opened()) == state.progress.origin
        follow_base(folder, base)  # which tells the run where its base now is
    elif MODEL.holds(folder):
        is_same = _is_import_of(read_model(folder), opened(), compares_templates=not was_given)
    else:
        is_same = origin_like(state.progress.origin, opened()) == state.progress.origin
    if not is_same:
        raise UserError(
            f"The run in {run} did not start from the model that is now at {name}. If its model has moved, give "
            "the new place as --from. For a new run, choose another --out."
        )
    if not MODEL.holds(folder):
        log.info("Importing %s.", name)
        write_model(replace(opened(), tokenizer=tokenizer), folder)
    return folder


def open_any(path: Path) -> StoredModel:
    """Opens whatever --from may be, without writing an import. Only a name that could be no path goes to the hub."""
    if path.exists():
        is_foreign = not stored_kind(path) and any((path / name).exists() for name in _FOREIGN_CONFIGS)
    else:
        is_foreign = not path.is_absolute() and not Path(path.parts[0]).exists()
    if not is_foreign or stored_spec(path):
        return open_model(path)
    return replace(open_hugging_face(str(path), styles=STYLES), name=str(path))


def follow_base(folder: Path, base: BaseRef | None) -> None:
    """Updates the adapter in `folder` with its base's present place, if `base` has the same weights."""
    if base and MODEL.holds(folder):
        model = read_model(folder)
        if model.base and model.base != base and model.base.crc32 == base.crc32:
            write_model(replace(model, base=base), folder)


def check_own_template(model: str, template: str | None) -> None:
    """Refuses --template for a model of megaplato's that has another."""
    if template and not _has_template(open_tokenizer(Path(model)), template):
        raise UserError(
            f"{model} is a model of megaplato's, which keeps its chat template. Leave out --template, or write the "
            "model with `megaplato export --format hf`, and start from that."
        )


def _has_template(tokenizer: Tokenizer, option: str) -> bool:
    if not isinstance(tokenizer, ChatTokenizer):
        return False
    jinja, _ = without_system(given_template(option, tokenizer.named))  # which an import moves to data.system
    return tokenizer.files[TEMPLATE_FILE].decode() == jinja


def _is_import_of(kept: StoredModel, source: StoredModel, compares_templates: bool) -> bool:
    """Returns whether two models have the same network and weights, and render a dialogue alike.

    Release 232cdf5 kept no spare rows of an embedding, and spelt its own templates otherwise.
    """

    def settings(model: StoredModel) -> tuple[object, ...]:
        prompts = None
        if compares_templates and isinstance(model.tokenizer, ChatTokenizer):
            prompts = [model.tokenizer.template.text_of(messages) for messages in (_TRIAL, _TRIAL[1:])]
        return prompts, {key: value for key, value in model.spec.as_keys().items() if key.startswith("model.")}

    return settings(kept) == settings(source) and all(
        torch.equal(kept.read(name).float(), source.read(name)[:rows].float())
        for name, (rows, *_) in kept.shapes.items()
    )
