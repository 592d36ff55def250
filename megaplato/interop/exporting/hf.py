"""Writes a thread-style model as a folder that transformers loads."""

import json
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import shown_name, template_of
from megaplato.errors import UserError
from megaplato.inference.response_templates import response_template
from megaplato.interop.exporting.chat import ChatSettings, chat_settings
from megaplato.interop.exporting.folder import INDEX_FILE, WEIGHTS_FILE, write_json, writing_export
from megaplato.interop.exporting.model_card import model_card
from megaplato.interop.exporting.saved_layout import saved_tensors
from megaplato.interop.hugging_face import to_transformers
from megaplato.model.weights import StoredModel
from megaplato.storage.model_folder import save_tensors
from megaplato.terminal import printable
from megaplato.text.templates.writing import literal
from megaplato.text.tokenizers.chat import CONFIG_FILE, TEMPLATE_FILE, ChatTokenizer
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

FILE_BYTES = 2 * 2**30  # one file's tensors are in memory together
_USAGE = """\
```python
from transformers import pipeline

chat = pipeline("text-generation", model=".")
print(chat([{"role": "user", "content": "Hi!"}])[0]["generated_text"][-1]["content"])
```"""
NAMING = "A message may have a `name`, and `apply_chat_template` takes `speaker=NAME`."


def export_hugging_face(model: StoredModel, folder: Path) -> None:
    """Writes the folder. Any adapter must have been merged into `model` already."""
    spec, tokenizer = model.spec, model.tokenizer
    if spec.wrapped:
        config, tensors = json.loads(spec.wrapped.config), saved_tensors(model)
    else:
        config, tensors = _own_layers(model)
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    chat = chat_settings(model, tokenizer)
    ids = _token_ids(tokenizer, chat)
    if spec.wrapped:
        del ids["pad_token_id"]  # as padding_idx, it would stop that token's embedding from training

    with writing_export(folder) as new:
        dtype = str(_write_weights(tensors, new, folder)).removeprefix("torch.")
        write_json(new / "config.json", ids | config | {"dtype": dtype, "torch_dtype": dtype})
        write_chat_files(model, tokenizer, chat, new)
        (new / "README.md").write_bytes(model_card(model, "transformers", _USAGE, NAMING).encode())


def _own_layers(model: StoredModel) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
    """Returns the config and the tensors of a model that is not wrapped."""
    try:
        exported, _ = to_transformers(model)
    except ValueError as reason:
        raise UserError(
            f"transformers cannot express {model.name}: {reason}. It would load there, and reply wrongly. To serve it, "
            "use `megaplato serve`."
        ) from None
    config = {"model_type": model.spec.architecture, "vocab_size": model.spec.vocab_size, **exported.config}
    return config, ((name, read()) for name, read in exported.tensors.items())


def _token_ids(tokenizer: HuggingFaceTokenizer, chat: ChatSettings) -> dict[str, Any]:
    ends = chat.ends if len(chat.ends) > 1 else chat.ends[0]
    return {"bos_token_id": tokenizer.opening, "eos_token_id": ends, "pad_token_id": tokenizer.closing}


def write_chat_files(model: StoredModel, tokenizer: HuggingFaceTokenizer, chat: ChatSettings, folder: Path) -> None:
    """Writes the tokenizer, the chat template and the generation config."""
    length = {"max_new_tokens": chat.max_tokens} if chat.max_tokens else {"max_length": chat.context_tokens}
    generation = {
        "do_sample": True,
        "temperature": chat.temperature,
        "top_k": chat.top_k,
        "min_new_tokens": chat.min_tokens,
        **length,
        "suppress_tokens": [tokenizer.mask, *range(tokenizer.size, model.spec.vocab_size)],
    }
    write_json(folder / "generation_config.json", _token_ids(tokenizer, chat) | generation)
    _write_tokenizer(model, tokenizer, chat, folder)


def _write_tokenizer(model: StoredModel, tokenizer: HuggingFaceTokenizer, chat: ChatSettings, folder: Path) -> None:
    """Writes the tokenizer's files and the chat template.

    They name the generic tokenizer class, which uses tokenizer.json as it is. A family's own class would rebuild it.
    """
    layout = model.spec.sample_layout
    jinja = chat.jinja
    for text in literal(layout.system or ""), literal(shown_name(layout.speaker, tokenizer) or ""):
        jinja = jinja.replace(text, printable(text))  # so that the file is safe to show in a terminal
    (folder / DESCRIPTION_FILE).write_bytes(tokenizer.files[DESCRIPTION_FILE])
    (folder / TEMPLATE_FILE).write_bytes(jinja.encode())
    source = json.loads(tokenizer.files.get(CONFIG_FILE, b"{}"))
    settings = {key: value for key, value in source.items() if key not in ("chat_template", "auto_map")}
    if style_of(layout).is_templated and isinstance(tokenizer, ChatTokenizer):
        parsing = response_template(template_of(layout, tokenizer), tokenizer)
        settings |= {"response_template": parsing} if parsing else {}
    # transformers stops at the ids in generation_config.json, and some other programs only at eos_token.
    named = chat.named | ({} if "eos_token" in chat.jinja else {"eos_token": tokenizer.token(tokenizer.closing)})
    write_json(folder / CONFIG_FILE, settings | named | {"tokenizer_class": "PreTrainedTokenizerFast"})


def _shards_of(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yields the tensors of each shard. It reuses one dictionary, so that the previous shard's memory is freed."""
    file: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if sum(each.nbytes for each in file.values()) >= FILE_BYTES:
            yield file
            file.clear()
        file[name] = tensor.contiguous()
    yield file


def _write_weights(tensors: Iterator[tuple[str, Tensor]], folder: Path, destination: Path) -> torch.dtype:
    """Writes one file, or shards with an index. Returns the widest dtype of any matrix, for loading them all."""
    names: list[list[str]] = []
    size, dtypes = 0, set()
    for file in _shards_of(tensors):
        save_tensors(file, folder / str(len(names)), {"format": "pt"}, destination)
        names.append(list(file))
        size += sum(each.nbytes for each in file.values())
        dtypes |= {each.dtype for each in file.values() if each.is_floating_point() and each.ndim > 1}
    shards = [f"model-{number:05}-of-{len(names):05}.safetensors" for number in range(1, len(names) + 1)]
    for number, shard in enumerate(shards):
        (folder / str(number)).rename(folder / (shard if len(shards) > 1 else WEIGHTS_FILE))
    if len(shards) > 1:
        weight_map = {name: shard for shard, own in zip(shards, names, strict=True) for name in own}
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})
    return reduce(torch.promote_types, dtypes)
