"""Implements `megaplato export`."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from megaplato.config import ObjectiveConfig
from megaplato.errors import UserError
from megaplato.interop.exporting.gguf import export_gguf
from megaplato.interop.exporting.hf import export_hugging_face
from megaplato.interop.exporting.model_card import family_name
from megaplato.interop.exporting.peft_folder import export_peft
from megaplato.interop.exporting.precision import check_range
from megaplato.interop.exporting.privacy import is_pii_speaker, with_speaker, without_private_metadata
from megaplato.model.weights import StoredModel, dtype_named
from megaplato.objectives import objective_of
from megaplato.objectives.building import check_tensors
from megaplato.storage.bases import merged
from megaplato.storage.model_folder import check_unedited, write_model

log = logging.getLogger(__name__)


def export_model(model: StoredModel, folder: Path, format_: str, dtype: str | None, speaker: str | None) -> None:
    """Writes the model to `folder`. `format_` is megaplato, hf, peft or gguf. All except peft merge an adapter.

    With no `dtype`, gguf takes q8_0, and the others keep the stored dtype. A merged model is then all in fp32: its
    base's weights are exact bf16 values, so rounding to bf16 again would drop every update below half a bf16 step.
    """
    if speaker:
        _check_speaker(model, speaker)
        model = with_speaker(model, speaker)
    model = _noting_adapter(without_private_metadata(model))
    if format_ == "peft" and not model.base:
        raise UserError(
            f"{model.name} has all its weights and no adapter, so --format peft has nothing to write. Use --format hf, "
            "or train with lora.rank=16 and export that run."
        )
    if format_ != "megaplato" or model.base:
        check_tensors(model)
    if format_ in ("hf", "gguf"):
        model = _without_ranking(model)
    if format_ == "gguf":
        export_gguf(model, folder, dtype or "q8_0")
        return
    if dtype == "q8_0":
        raise UserError("Only --format gguf can hold q8_0. For this format, --dtype is fp32, bf16 or fp16.")
    if model.base and format_ != "peft":
        model, dtype = merged(model), dtype or "fp32"
    if dtype:
        model = _converted(model, dtype_named(dtype))
    if format_ == "peft":
        export_peft(model, folder)
    elif format_ == "hf":
        export_hugging_face(model, folder)
        if dtype == "fp16" and "gemma" in family_name(model.spec):
            log.warning("Programs will compute in fp16 too, in which Gemma overflows. Have them use fp32 or bf16.")
    else:
        check_unedited(folder, model)
        write_model(model, folder)


def _without_ranking(model: StoredModel) -> StoredModel:
    """Returns Diamante's generator alone, and any other model as it is."""
    objective = objective_of(model.spec)
    if not (objective.comparisons and objective.ranks_replies):
        return model
    log.warning(
        "Other programs do not support the layer by which this model ranks its candidates, so the export writes one "
        "reply, unranked. To keep the ranking, use `megaplato serve`. objective.name=dpo changes the generator itself."
    )
    spec = replace(model.spec, objective=ObjectiveConfig())
    return replace(model, spec=spec, shapes=objective_of(spec).parameter_shapes())


def _noting_adapter(model: StoredModel) -> StoredModel:
    """Records the LoRA config in the model's history, since its spec no longer has it once the adapter is merged."""
    if not (model.base and model.history):
        return model
    return replace(model, history=(*model.history[:-1], model.history[-1] | {"lora": asdict(model.spec.lora)}))


def _check_speaker(model: StoredModel, speaker: str) -> None:
    if not model.spec.style.shows_names:
        raise UserError(f"{model.name} was not trained with the names of speakers, so --speaker does not apply.")
    if is_pii_speaker(speaker):
        raise UserError("That --speaker is personal data, such as a phone number, which no export may hold.")


def _converted(model: StoredModel, dtype: torch.dtype) -> StoredModel:
    def read(name: str) -> Tensor:
        tensor = model.weights(name)
        if not tensor.is_floating_point():
            return tensor
        check_range(tensor, name, torch.finfo(dtype).max)
        return tensor.to(dtype)

    return replace(model, weights=read, evaluator=model.evaluator and _converted(model.evaluator, dtype))
