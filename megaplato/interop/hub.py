"""The files of a Hugging Face model."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
from safetensors import safe_open
from torch import Tensor

from megaplato.errors import UserError


class Source:
    """A folder, or a model on the hub, whose files are fetched as they are needed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client and its HTTP library raise many kinds
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{self.name} is not a folder, and could not be fetched from the hub: {reason}") from None

    def path(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise UserError(f"{self.name} has no {file}.")
        return path


def open_tensors(source: Source) -> dict[str, Callable[[], Tensor]]:
    """Readers, under names without the prefixes and old spellings that vary between saves."""
    readers: dict[str, Callable[[], Tensor]] = {}
    if path := source.find("model.safetensors"):
        file = safe_open(path, "pt")
        readers = {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
    elif path := source.find("pytorch_model.bin"):
        readers = {key: x.clone for key, x in torch.load(path, map_location="cpu", weights_only=True).items()}
    else:
        raise UserError(f"{source.name} has neither model.safetensors nor pytorch_model.bin.")
    return {
        re.sub(r"^(bert|transformer)\.", "", key).replace(".gamma", ".weight").replace(".beta", ".bias"): reader
        for key, reader in readers.items()
    }
