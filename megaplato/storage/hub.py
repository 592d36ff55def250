"""The files of a Hugging Face model: in a folder, on the hub, or in the hub's cache on this machine.

huggingface_hub downloads and caches each file when it is first needed. This module adds three things. It tells a file
that the model lacks from one that could not be fetched, so that nothing is guessed offline. After one failure it reads
only the cache, since the client would retry for every uncached file. And it turns a failure into a cause and a remedy.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megaplato.errors import UserError
from megaplato.model.weights import BaseRef
from megaplato.storage.json_config import JsonConfig

# For each tensor's name, a function that reads the tensor.
TensorReaders = dict[str, Callable[[], Tensor]]
_FIRST_FILES = "adapter_config.json", "config.json"  # these are fetched first, so a failure may mean a mistyped name


class _UnavailableError(UserError):
    """The hub failed and the cache has no record of a file, so nobody can say whether the model has it."""


class ModelFiles:
    """The files of one model. `name` is a folder if there is one of that name, and otherwise a model on the hub.

    `template` is the value of --template, which replaces the model's own chat template.
    """

    def __init__(self, name: str, template: str | None = None, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self.template = template
        self._hub_failure: str | None = None  # why the hub failed and what to do about it, once it has

    def find(self, *files: str) -> Path | None:
        """Returns the local path of the first of `files` that is available, or None if the model has none of them.

        Several files are alternatives, such as two formats of the same weights. None always means that the model
        lacks them all: if one could not be fetched and no alternative was found, this raises a UserError.
        """
        failures = []
        for file in files:
            try:
                if path := self._find_one(file):
                    return path
            except _UnavailableError as failure:
                failures.append(failure)
        if failures:
            raise failures[0]
        return None

    def find_if_known(self, file: str) -> Path | None:
        """Finds a file that few models have. If the hub cannot be reached, an uncached file counts as absent."""
        try:
            return self._find_one(file)
        except _UnavailableError:
            return None

    def path(self, *files: str) -> Path:
        """Returns the local path of the first of `files` that the model has, and raises if it has none."""
        if path := self.find(*files):
            return path
        lack = f"no {files[0]}" if len(files) == 1 else f"neither {' nor '.join(files)}"
        raise UserError(f"{self.name} has {lack}.")

    def home(self) -> BaseRef:
        """Returns where the same files can be found again: an absolute folder, or a hub name with its commit."""
        if Path(self.name).is_dir():
            return BaseRef(str(Path(self.name).resolve()))
        return BaseRef(self.name, revision=self.path("config.json").parent.name)  # the cache names it after the commit

    def tensors(self) -> TensorReaders:
        """Returns a reader for each of the model's tensors, under the name that its weights file uses."""
        path = self.path("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
        if path.suffix != ".json":
            return tensors_in(path)
        files = JsonConfig(path).checked("weight_map", dict[str, str])
        shards = (self.path(Path(file).name) for file in dict.fromkeys(files.values()))
        return {name: reader for shard in shards for name, reader in _safetensors(shard).items()}

    def _find_one(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        if self._hub_failure is None:
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
            except hub_errors.RemoteEntryNotFoundError:
                return None
            except hub_errors.HFValidationError:
                raise UserError(
                    f"{self.name} is neither a folder nor the name of a model on the hub. Give the folder that holds "
                    "config.json, or a name such as distilbert/distilgpt2."
                ) from None
            except Exception as error:  # the hub's client and its HTTP library raise many kinds
                cause = _cause_of(error)
                is_plain_404 = type(cause) is hub_errors.HfHubHTTPError and cause.response.status_code == 404
                if is_plain_404 and file != "config.json":  # a mirror may not say that only the file is missing
                    return None
                self._hub_failure = _explain(cause, self.name, file)
        return self._find_in_cache(file)

    def _find_in_cache(self, file: str) -> Path | None:
        # The answer is a path, or None if the cache knows nothing, or a marker if the hub once said "no such file".
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        if file == "config.json":  # which every model has, so the name may be mistyped
            raise _UnavailableError(
                f"There is no folder {self.name}, and no such model could be fetched. {self._hub_failure}"
            )
        message = f"Could not fetch {file} of {self.name}. {self._hub_failure}"
        config = huggingface_hub.try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        if isinstance(config, str):
            message += f" If the cache holds all the model's files, import its folder there: {Path(config).parent}"
        raise _UnavailableError(message)


def _cause_of(error: BaseException) -> BaseException:
    """Returns the underlying failure, since the client wraps most failures in a "not in the cache" error."""
    return error.__cause__ or error if isinstance(error, hub_errors.LocalEntryNotFoundError) else error


def _explain(error: BaseException, name: str, file: str) -> str:
    """Returns a few sentences that say why a download failed, and what to do about it."""
    if isinstance(error, hub_errors.OfflineModeIsEnabled):
        return "It is not in the cache, and offline mode is on: unset HF_HUB_OFFLINE to download it."
    reason = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"It could not be stored ({reason}). Set HF_HUB_CACHE to a folder that you can write and that has room."
    if not isinstance(error, hub_errors.HfHubHTTPError):
        return f"The hub could not be reached ({reason}). Check the network, or name a folder that holds the model."

    status = error.response.status_code
    answer = f"the hub answered {status}: {error.server_message or error.response.reason_phrase}"
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, hub_errors.GatedRepoError):
        return f"The model is gated ({answer}). On https://huggingface.co/{name}, ask for access. Then {log_in}."
    # For a model that does not exist, a mirror or a proxy gives any of these, and does not say why.
    if isinstance(error, hub_errors.RepositoryNotFoundError) or (file in _FIRST_FILES and status in (401, 403, 404)):
        said = f' The hub said: "{error.server_message}"' if error.server_message else ""
        return f"Check the name: the hub has no such model that you may read. If it is private, {log_in}.{said}"
    if status in (401, 403):
        return f"Access was refused ({answer}). With a token that may read the model, {log_in}."
    return f"The download failed ({answer}). Try again later, or name a folder that holds the model."


def tensors_in(path: Path) -> TensorReaders:
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled_tensors(path)


def _safetensors(path: Path) -> TensorReaders:
    """Returns readers that each reopen the file, so that tensors that have been read do not stay in memory."""

    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except SafetensorError:
        raise _not_tensors(path) from None


def _pickled_tensors(path: Path) -> TensorReaders:
    """Loads a `torch.save` file into memory whole. `weights_only` stops it from running code."""
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # the kind depends on where the damage lies
            raise _not_tensors(path) from None
    if not (isinstance(stored, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items())):
        raise UserError(f"{path} is not a dictionary of named tensors. Save the model with save_pretrained.")
    # Tied parameters share their memory, and each reader must give a tensor of its own.
    return {name: tensor.clone for name, tensor in stored.items()}


def _not_tensors(path: Path) -> UserError:
    return UserError(f"{path} is not a whole file of tensors. Is it a Git LFS pointer? Download it again.")
