"""Does what `megaplato export` is asked to."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megaplato.errors import UserError
from megaplato.interop.exporting.gguf import export_gguf
from megaplato.interop.exporting.hf import export_hugging_face
from megaplato.interop.exporting.precision import check_range
from megaplato.interop.exporting.privacy import is_private_speaker, with_speaker, without_private_details
from megaplato.model.weights import StoredModel, dtype_named
from megaplato.storage.model_folder import check_unedited, write_model


def export_model(model: StoredModel, folder: Path, format_: str, dtype: str | None, speaker: str | None) -> None:
    """`format_` is megaplato, hf or gguf. With no `dtype`, the first two keep the stored type, and gguf takes q8_0."""
    if speaker:
        _check_speaker(model, speaker)
        model = with_speaker(model, speaker)
    model = without_private_details(model)
    if format_ == "gguf":
        export_gguf(model, folder, dtype or "q8_0")
        return
    if dtype == "q8_0":
        raise UserError("Only --format gguf can hold q8_0. For this format, --dtype is fp32, bf16 or fp16.")
    if dtype:
        model = _converted(model, dtype_named(dtype))
    if format_ == "hf":
        export_hugging_face(model, folder)
    else:
        check_unedited(folder, model)
        write_model(model, folder)


def _check_speaker(model: StoredModel, speaker: str) -> None:
    if not model.spec.sample_layout.shows_names:
        raise UserError(f"{model.name} was not trained with the names of speakers, so --speaker does not apply.")
    if is_private_speaker(speaker):
        raise UserError("That --speaker is a private detail, such as a phone number, which no export may hold.")


def _converted(model: StoredModel, dtype: torch.dtype) -> StoredModel:
    def read(name: str) -> Tensor:
        tensor = model.weights(name)
        check_range(tensor, name, torch.finfo(dtype).max)
        return tensor.to(dtype)

    return replace(model, weights=read, evaluator=model.evaluator and _converted(model.evaluator, dtype))
