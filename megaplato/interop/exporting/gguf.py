"""Writes a Llama or a Qwen as a GGUF file for llama.cpp, a tensor at a time, with a Modelfile for Ollama."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from megaplato.errors import UserError
from megaplato.interop.exporting.chat import ChatSettings, chat_settings
from megaplato.interop.exporting.folder import GGUF_FILE, writing_export
from megaplato.interop.exporting.gguf_template import llama_cpp_template
from megaplato.interop.exporting.gguf_vocabulary import add_vocabulary
from megaplato.interop.exporting.gguf_weights import GgufTensor, gguf_tensors
from megaplato.interop.exporting.model_card import model_card
from megaplato.interop.exporting.modelfile import modelfile
from megaplato.interop.hugging_face import in_transformers_terms
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.objectives.building import check_tensors

log = logging.getLogger(__name__)

_ARCHITECTURES = "llama", "qwen2", "qwen3"  # llama.cpp has the same names for them
_TYPES = {  # of the matrices, and of the file as a whole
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
    check_tensors(model)
    writer = GGUFWriter(None, model.spec.architecture)
    try:
        _add_network(writer, model.spec)
        _, tokenizer = in_transformers_terms(model)
        chat = chat_settings(model, tokenizer)
        add_vocabulary(writer, tokenizer, chat, model.spec.vocab_size)
        template = llama_cpp_template(chat, tokenizer)
    except ValueError as reason:
        raise UserError(
            f"{model.name} cannot be exported as GGUF: {reason}. To serve it, use `megaplato serve`."
        ) from None
    for_ollama = modelfile(model.spec, chat, template, [*map(tokenizer.token, chat.ends)])
    writer.add_chat_template(template.jinja)
    _add_sampling(writer, chat)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)

    with writing_export(folder) as new:
        _write_file(writer, list(gguf_tensors(model, matrix_type)), new / GGUF_FILE, folder)
        (new / "Modelfile").write_bytes(for_ollama.text.encode())
        (new / "README.md").write_bytes(model_card(model, "gguf", _USAGE, _NAMES).encode())
    for sentence in for_ollama.differences:
        log.warning("%s", sentence)


def _add_network(writer: GGUFWriter, spec: ModelSpec) -> None:
    """Raises ValueError, with the reason, if llama.cpp would not compute what the model does."""
    name = spec.architecture
    if name not in _ARCHITECTURES:
        raise ValueError(f"its architecture is {name}, and only {', '.join(_ARCHITECTURES)} are written")
    if name != "llama" and spec.rope.factor != 1:
        raise ValueError(f"it scales RoPE as Llama 3 does, and llama.cpp's {name} cannot")
    if name != "llama" and spec.attention_bias:
        raise ValueError(f"it has a bias on attention's output, and llama.cpp's {name} has none")
    if name == "qwen2" and spec.query_width != spec.hidden:
        raise ValueError("its heads together are not as wide as the model, which llama.cpp's qwen2 takes them to be")
    writer.add_block_count(spec.layers)
    writer.add_context_length(spec.positions)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_embedding_length(spec.hidden)
    writer.add_feed_forward_length(spec.ffn)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    writer.add_layer_norm_rms_eps(spec.traits.eps)
    writer.add_rope_dimension_count(spec.head_size)
    writer.add_rope_freq_base(spec.rope.theta)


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
