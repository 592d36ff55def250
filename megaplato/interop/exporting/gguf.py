"""Writes a model as a GGUF file for llama.cpp, a tensor at a time, with a Modelfile for Ollama."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from megaplato.errors import UserError
from megaplato.interop.exporting.chat import ChatSettings, chat_settings
from megaplato.interop.exporting.folder import GGUF_FILE, writing_export
from megaplato.interop.exporting.gguf_networks import GgufNetwork, network_of
from megaplato.interop.exporting.gguf_template import llama_cpp_template
from megaplato.interop.exporting.gguf_vocabulary import add_vocabulary
from megaplato.interop.exporting.gguf_weights import GgufTensor, gguf_tensors
from megaplato.interop.exporting.model_card import model_card
from megaplato.interop.exporting.modelfile import modelfile
from megaplato.interop.hugging_face import to_transformers
from megaplato.model.weights import StoredModel
from megaplato.storage.bases import as_wrapped, merged
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer

log = logging.getLogger(__name__)

_TYPES = {  # the type of the matrices, and that of the file as a whole
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "bf16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "fp16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "fp32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
}
_USAGE = f"""\
```sh
ollama create mybot && ollama run mybot    # with Ollama
llama-cli --model {GGUF_FILE}               # with llama.cpp
```"""
_NAMES = 'In `llama-server`, a message may have a `name`, and `"chat_template_kwargs"` takes a `"speaker"`.'


def export_gguf(model: StoredModel, folder: Path, dtype: str) -> None:
    if dtype not in _TYPES:
        raise UserError(f"There is no dtype {dtype} for GGUF. They are: {', '.join(_TYPES)}.")
    matrix_type, file_type = _TYPES[dtype]
    tokenizer = model.tokenizer
    try:
        network = network_of(model.spec)
        if not model.spec.wrapped:
            to_transformers(model)  # this refuses a model that is not a plain causal LM
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        writer = GGUFWriter(None, network.architecture)
        chat = chat_settings(model, tokenizer)
        add_vocabulary(writer, tokenizer, chat, model.spec.vocab_size)
        template = llama_cpp_template(chat, tokenizer)
        tensors = list(gguf_tensors(as_wrapped(merged(model)), network, matrix_type))  # no weights are read yet
    except ValueError as reason:
        raise UserError(f"{model.name} cannot be exported as GGUF: {reason}. {_remedy(model)}") from None
    if network.context < chat.context_tokens:
        log.warning(
            "llama.cpp has no sliding window for this family, so the export's context is one window: %s tokens.",
            f"{network.context:,}",
        )
        chat = chat._replace(context_tokens=network.context)
    _add_network(writer, network)
    for_ollama = modelfile(model.spec, chat, template, [*map(tokenizer.token, chat.ends)])
    writer.add_chat_template(template.jinja)
    _add_sampling(writer, chat)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)

    with writing_export(folder) as new:
        _write_file(writer, tensors, new / GGUF_FILE, folder)
        (new / "Modelfile").write_bytes(for_ollama.text.encode())
        (new / "README.md").write_bytes(model_card(model, "gguf", _USAGE, _NAMES).encode())
    for sentence in for_ollama.differences:
        log.warning("%s", sentence)


def _remedy(model: StoredModel) -> str:
    if not model.spec.wrapped:
        return "To serve it, use `megaplato serve`."
    return (
        "llama.cpp's own converter takes more models. Run `megaplato export MODEL --format hf --out FOLDER`, and then "
        "llama.cpp's `python convert_hf_to_gguf.py FOLDER`. If the original model has a tokenizer.model, copy that "
        "into FOLDER first."
    )


def _add_network(writer: GGUFWriter, network: GgufNetwork) -> None:
    adders: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in network.keys.items():
        adders[type(value)](f"{network.architecture}.{key}", value)


def _add_sampling(writer: GGUFWriter, chat: ChatSettings) -> None:
    writer.add_sampling_temp(chat.temperature)
    writer.add_sampling_top_k(chat.top_k)
    writer.add_sampling_top_p(1)
    writer.add_sampling_min_p(0)


def _write_file(writer: GGUFWriter, tensors: list[GgufTensor], path: Path, destination: Path) -> None:
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type)
    try:
        with closing(writer):
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                writer.write_tensor_data(tensor.encoded())
    except OSError as error:  # numpy reports a full disk as a count of bytes
        raise UserError(f"{destination} could not be written ({error}). Is its disk full?") from None
