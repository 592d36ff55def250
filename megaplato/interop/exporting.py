"""Writes a thread model as a folder that transformers loads, and that Ollama imports."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaplato.data.layouts.framing import Template
from megaplato.errors import UserError
from megaplato.folders import FolderFormat
from megaplato.inference.options import Decoding
from megaplato.inference.responder import default_decoding
from megaplato.interop.chat_template import text_of
from megaplato.interop.family import Exported
from megaplato.interop.hub import TensorReaders
from megaplato.interop.hugging_face import FAMILIES
from megaplato.interop.jinja_writing import jinja_of, template_as_trained, template_with_names
from megaplato.interop.model_card import model_card
from megaplato.interop.modelfile import IMPORTED_BY_OLLAMA, modelfile
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import check_tensors
from megaplato.storage.model_folder import save_tensors
from megaplato.text.tokenizers.chat import (
    ASSISTANT,
    CONFIG_FILE,
    SPECIALS_FILE,
    TEMPLATE_FILE,
    USER,
    ChatTemplate,
    ChatTokenizer,
)
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

log = logging.getLogger(__name__)

_WEIGHTS, _INDEX, _SHARDS = "model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"
_TOKENIZER_FILES = DESCRIPTION_FILE, CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE
_OTHER_FILES = "config.json", "generation_config.json", "README.md", "Modelfile"
EXPORT = FolderFormat(
    "export", 1, "export.json", (_WEIGHTS, _INDEX, _SHARDS, *_TOKENIZER_FILES, *_OTHER_FILES), telling=0
)
FILE_BYTES = 2 * 2**30  # one file's tensors are in memory together


def export_hugging_face(model: StoredModel, folder: Path) -> None:
    check_tensors(model)
    try:
        exported, tokenizer = _expressed(model)
    except ValueError as reason:
        raise UserError(
            f"transformers cannot express {model.name}: {reason}. It would load there, and reply wrongly. To serve it, "
            "use `megaplato serve`."
        ) from None
    layout = model.spec.sample_layout
    parts, jinja, labels = _template(model, tokenizer)
    decoding = Decoding.of(default_decoding(model.spec))
    most_tokens = min(decoding.max_tokens, layout.max_response - 1)
    ids = {"bos_token_id": tokenizer.opening, "eos_token_id": tokenizer.closing, "pad_token_id": tokenizer.closing}
    sampling = {"temperature": decoding.temperature, "top_k": decoding.top_k}
    generation = {"do_sample": True, **sampling, "min_new_tokens": decoding.min_tokens, "max_new_tokens": most_tokens}
    # Ollama's own defaults would narrow the choice, and penalise every token that the context has.
    parameters = sampling | {"top_p": 1, "repeat_penalty": 1, "num_predict": most_tokens, "num_ctx": layout.longest}

    with EXPORT.writing(folder) as new:
        dtype = str(_write_weights(exported.tensors, new, folder)).removeprefix("torch.")
        config = {"model_type": model.spec.architecture, "vocab_size": tokenizer.size, **exported.config, **ids}
        _write_json(new / "config.json", config | {"dtype": dtype, "torch_dtype": dtype})
        _write_json(new / "generation_config.json", ids | generation | {"suppress_tokens": [tokenizer.mask]})
        _write_tokenizer(tokenizer, jinja, parts.end, new)
        (new / "README.md").write_bytes(model_card(model).encode())
        (new / "Modelfile").write_bytes(modelfile(_for_ollama(parts, tokenizer), labels, parameters).encode())
        EXPORT.write_manifest(new, {})
    if model.spec.architecture not in IMPORTED_BY_OLLAMA:
        log.warning(
            "Ollama 0.24 cannot import a %s from safetensors. If yours cannot either, convert the folder to GGUF with "
            "llama.cpp, and name that file in the Modelfile's first line.",
            model.spec.architecture,
        )


def _expressed(model: StoredModel) -> tuple[Exported, HuggingFaceTokenizer]:
    """Raises ValueError, with the reason, if transformers has no class that computes what the model does."""
    spec, layout = model.spec, model.spec.sample_layout
    family = next((each for each in FAMILIES if each.model_type == spec.architecture), None)
    if not layout.is_threaded:
        raise ValueError(
            f"it was trained with data.style={layout.style}, in which a context is read in both directions"
        )
    if family is None or family.export is None:
        raise ValueError(f"it has no causal model with the architecture {spec.architecture}")
    if spec.roles:
        raise ValueError("it tells speakers apart by a table of roles, which `import hf --style thread` does without")
    if spec.types and layout.max_knowledge:
        raise ValueError("it tells knowledge from turns by a table of token types")
    if not isinstance(model.tokenizer, HuggingFaceTokenizer):
        raise ValueError("its tokenizer is not one of Hugging Face's")
    return family.export(model), model.tokenizer


def _template(model: StoredModel, tokenizer: HuggingFaceTokenizer) -> tuple[ChatTemplate, str, tuple[str, str]]:
    """The template that the model was trained in, as parts and as Jinja, and the labels of the user and the model."""
    layout = model.spec.sample_layout
    if not (layout.is_templated and isinstance(tokenizer, ChatTokenizer)):
        opening, closing = tokenizer.token(tokenizer.opening), tokenizer.token(tokenizer.closing)
        parts = ChatTemplate("", opening, closing, opening, "", "", closing, "")
        return parts, jinja_of(parts, "''", "''"), ("", "")
    if layout.shows_names:
        usual = Template(layout, tokenizer).label_of(layout.speaker or ASSISTANT)
        return tokenizer.template, template_with_names(tokenizer.template, usual), (USER, usual)
    return tokenizer.template, template_as_trained(tokenizer.files[TEMPLATE_FILE].decode()), (USER, ASSISTANT)


def _for_ollama(parts: ChatTemplate, tokenizer: HuggingFaceTokenizer) -> ChatTemplate:
    """Where the tokenizer says add_bos_token, Ollama adds that token itself."""
    settings = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}"))
    bos = text_of(settings.get("bos_token")) if settings.get("add_bos_token") else ""
    return parts._replace(start=parts.start.removeprefix(bos), before_system=parts.before_system.removeprefix(bos))


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_tokenizer(tokenizer: HuggingFaceTokenizer, jinja: str, end: str, folder: Path) -> None:
    """The source's files stay as they are, unless they name another template or another token to stop at."""
    for name in tokenizer.files.keys() & _TOKENIZER_FILES:
        (folder / name).write_bytes(tokenizer.files[name])
    (folder / TEMPLATE_FILE).write_bytes(jinja.encode())
    for name in CONFIG_FILE, SPECIALS_FILE:
        old = json.loads(tokenizer.files.get(name, b"{}"))
        new = dict(old)
        if name == CONFIG_FILE and "chat_template" in old:
            new["chat_template"] = jinja
        if (old or name == CONFIG_FILE) and text_of(old.get("eos_token")) != end:
            new["eos_token"] = end
        if new != old:
            _write_json(folder / name, new)


def _files_of(tensors: TensorReaders) -> Iterator[dict[str, Tensor]]:
    """The same dictionary each time, so that the last file's tensors are let go."""
    file: dict[str, Tensor] = {}
    for name, read in tensors.items():
        if sum(each.nbytes for each in file.values()) >= FILE_BYTES:
            yield file
            file.clear()
        file[name] = read().contiguous()
    yield file


def _write_weights(tensors: TensorReaders, folder: Path, destination: Path) -> torch.dtype:
    """In one file, or in shards with an index. Returns their type."""
    names: list[list[str]] = []
    size = 0
    for file in _files_of(tensors):
        save_tensors(file, folder / str(len(names)), {"format": "pt"}, destination)
        names.append(list(file))
        size += sum(each.nbytes for each in file.values())
        dtype = next(iter(file.values())).dtype
    shards = [f"model-{number:05}-of-{len(names):05}.safetensors" for number in range(1, len(names) + 1)]
    for number, shard in enumerate(shards):
        (folder / str(number)).rename(folder / (shard if len(shards) > 1 else _WEIGHTS))
    if len(shards) > 1:
        weight_map = {name: shard for shard, own in zip(shards, names, strict=True) for name in own}
        _write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return dtype
