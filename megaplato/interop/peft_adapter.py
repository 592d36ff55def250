"""Imports a PEFT folder as a megaplato LoRA adapter. Anything that megaplato cannot express exactly is refused."""

import logging
import math
import re
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from megaplato.config import LoraConfig
from megaplato.config_checks import value_problems
from megaplato.errors import UserError
from megaplato.interop.chat_template import TOOL_USE_FILE
from megaplato.interop.family import check_stored_tensor
from megaplato.interop.tokenizer_files import OLD_ADDED_FILE
from megaplato.model.weights import Shapes, StoredModel
from megaplato.model.wrapped.adapters import A, B
from megaplato.model.wrapped.conversion import TEXT_PART
from megaplato.storage.bases import merged, with_adapter
from megaplato.storage.hub import ModelFiles, TensorReaders, tensors_in
from megaplato.storage.json_config import JsonConfig
from megaplato.text.tokenizers.chat import CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_NAME = "base_model_name_or_path"
KEY_PREFIX = "base_model.model."  # before a module's name
BASE_KIND = "lora.base"  # a key in an export's safetensors metadata: the base's precision in training

# Any key that is in neither of these must be null, false or empty, so a method that PEFT gains later is refused too.
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),  # others, such as PiSSA, change the base
}
_FREE_KEYS = {
    *("r", "lora_alpha", "use_rslora", BASE_NAME, "revision"),
    # The tensors show which modules are adapted, and whether their weights are transposed.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    # These do not change what a trained adapter computes.
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
_QUANTISED_NAME = re.compile(r"-bnb-[48]bit$")
_OTHER_PART = re.compile(r"(model\.)?(\w*(vision|visual|audio)\w*|multi_modal_projector)\.")
_TEMPLATE_FILES = TEMPLATE_FILE, TOOL_USE_FILE
# If an adapter has one file of a group, it takes none of that group from its base.
_FILE_GROUPS = (
    (DESCRIPTION_FILE, "tokenizer.model"),
    (CONFIG_FILE, SPECIALS_FILE, OLD_ADDED_FILE),
    _TEMPLATE_FILES,
    ("generation_config.json",),
)


def adapter_at(source: ModelFiles) -> tuple[str, LoraConfig] | None:
    """Returns the base's name and the LoRA config if `source` is an adapter. Only its config is downloaded."""
    path = source.find_if_known(ADAPTER_CONFIG)
    if path is None:
        return None
    config = JsonConfig(path)
    config.required("peft_type")
    for key, value in sorted(config.items(), key=lambda item: item[0] not in _ALLOWED_VALUES):
        if not (value in _ALLOWED_VALUES[key] if key in _ALLOWED_VALUES else key in _FREE_KEYS or not value):
            raise _unsupported(source, f"has {key}={str(value)[:80]}")
    rank, alpha = config.size("r"), config.number("lora_alpha")
    # rsLoRA divides alpha by the square root of the rank, where we divide it by the rank.
    lora = LoraConfig(rank=rank, alpha=alpha * math.sqrt(rank) if config.flag("use_rslora", default=False) else alpha)
    if problem := next(iter(value_problems(lora, "lora.")), None):
        raise UserError(f"{path} describes no adapter that can be built: {problem}")

    base = source.name if _holds_base(source) else config.get(BASE_NAME)
    if not (base and isinstance(base, str)):
        raise _bad_base(source, "does not name its base")
    if _QUANTISED_NAME.search(base) and not Path(base).is_dir():
        raise _quantised_base(source, base)
    return base, lora


def _holds_base(source: ModelFiles) -> bool:
    """Returns whether the base lies beside the adapter. As in transformers, that counts only in a local folder."""
    weights = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
    return Path(source.name).is_dir() and bool(source.find("config.json") and source.find(*weights))


class _BaseSource(ModelFiles):
    """A base model's files, except for the tokenizer and the template, which are the adapter's if it has them."""

    def __init__(self, name: str, revision: str | None, adapter: ModelFiles) -> None:
        super().__init__(name, adapter.template, revision)
        groups = [group for group in _FILE_GROUPS if adapter.find(*group)]
        if (settings := adapter.find(CONFIG_FILE)) and JsonConfig(settings).get("chat_template"):
            groups.append(_TEMPLATE_FILES)
        self._adapters_files = {file: adapter.find_if_known(file) for group in groups for file in group}

    def _find_one(self, file: str) -> Path | None:
        return self._adapters_files[file] if file in self._adapters_files else super()._find_one(file)


def base_source(adapter: ModelFiles, name: str) -> ModelFiles:
    """Returns the files of the adapter's base, which is called `name`. A base that cannot be used is refused."""
    revision = JsonConfig(adapter.path(ADAPTER_CONFIG)).get("revision")
    base = _BaseSource(name, str(revision) if revision else None, adapter)
    try:
        config = JsonConfig(base.path("config.json"))
    except UserError as error:
        raise _bad_base(adapter, f"adapts {name}, which cannot be opened ({str(error).rstrip('.')})") from None
    if config.get("quantization_config"):
        raise _quantised_base(adapter, name)
    if config.get("model_type") is None:
        raise _bad_base(
            adapter, f"adapts {name}, which is not in the format that `megaplato export --format hf` writes"
        )
    if name != adapter.name and base.find_if_known(ADAPTER_CONFIG):
        raise _unsupported(adapter, f"adapts {name}, which holds an adapter itself")
    return base


def adapted(base: StoredModel, adapter: ModelFiles, own: LoraConfig, requested: LoraConfig, seed: int) -> StoredModel:
    """Returns `base` with the adapter on it, or merged into it if the `requested` rank is 0.

    `own` has the adapter's rank and alpha. A module that it does not adapt gets a fresh A, drawn from `seed`, and a B
    of zeros.
    """
    for key in "rank", "alpha":
        value, its = vars(requested)[key], vars(own)[key]
        if requested.rank != 0 and value and not math.isclose(value, its):
            raise UserError(
                f"{adapter.name} is an adapter with lora.{key}={its:g}, which it keeps. Leave that key out, or set "
                "lora.rank=0 to merge it and train all weights."
            )
    path = adapter.path(ADAPTER_WEIGHTS, "adapter_model.bin")
    stored = tensors_in(path)
    fresh = with_adapter(base, replace(own, base=requested.base or _trained_base(path)), seed)
    tensors = _by_our_names(adapter, stored, fresh.shapes)

    def read(name: str) -> Tensor:
        if name not in tensors:
            return fresh.weights(name)
        tensor = tensors[name]()
        check_stored_tensor(tensor, name)
        return tensor.float()

    model = replace(fresh, weights=read, name=adapter.name)
    return merged(model) if requested.rank == 0 else model


def _trained_base(path: Path) -> str | None:
    if path.name != ADAPTER_WEIGHTS:
        return None
    with safe_open(path, "pt") as file:
        kind = (file.metadata() or {}).get(BASE_KIND)
    return None if [*value_problems(LoraConfig(base=kind), "lora.")] else kind


def _by_our_names(adapter: ModelFiles, stored: TensorReaders, shapes: Shapes) -> TensorReaders:
    tensors: TensorReaders = {}
    for key, read in stored.items():
        name = TEXT_PART.sub("", key.removeprefix(KEY_PREFIX), count=1)
        if name in shapes:
            tensors[name] = read
        elif not _OTHER_PART.match(key.removeprefix(KEY_PREFIX)):
            raise _unsupported(adapter, f"has the tensor {name}")
    if not tensors:
        raise UserError(f"{adapter.name} adapts nothing in the text part of its base. Name that base in its place.")
    if len(tensors) < len(stored):
        log.info("%s also adapts its base's parts for images or sound, which text does not pass.", adapter.name)
    for name, read in tensors.items():
        module = name.removesuffix(A).removesuffix(B)
        if not {module + A, module + B} <= tensors.keys():
            raise UserError(f"{adapter.name} has only half of the adapter of {module}. Download or save it again.")
        if (shape := tuple(read().shape)) != shapes[name]:
            raise _bad_base(adapter, f"has a {name} of {shape}, where its base and its rank make {shapes[name]}")
    return tensors


def _unsupported(adapter: ModelFiles, fault: str) -> UserError:
    return UserError(
        f"The adapter {adapter.name} {fault}, and only plain LoRA, on the linear modules of a model's layers, can be "
        "taken. If PEFT can merge it, call merge_and_unload(), save the result and its tokenizer in a new folder, and "
        "name that. To take only its base, name that model, or a copy of its folder without the adapter_* files."
    )


def _bad_base(adapter: ModelFiles, fault: str, which: str = "its base") -> UserError:
    copy = "" if Path(adapter.name).is_dir() else f" Do that in a copy: hf download {adapter.name} --local-dir FOLDER"
    return UserError(
        f"The adapter {adapter.name} {fault}. In its {ADAPTER_CONFIG}, set {BASE_NAME} to the folder or the hub name "
        f"of {which}, and revision to null.{copy}"
    )


def _quantised_base(adapter: ModelFiles, name: str) -> UserError:
    fault = f"adapts {name}, which is quantised, whereas megaplato quantises a base itself, with lora.base=nf4"
    return _bad_base(adapter, fault, "the model that that one was made from")
