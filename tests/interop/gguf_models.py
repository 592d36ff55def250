"""Small random models of the families that GGUF takes, whose tokenizers split text by real families' rules."""

import inspect
import io
import json
import shutil
from functools import cache
from itertools import islice

import sentencepiece
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from chat_models import MESSAGES, SPECIAL, save_model
from megaplato.ingest.chitchat import read_chitchat
from megaplato.interop.hugging_face import open_hugging_face
from peft_models import random_adapter, update
from trl_templates import FOLDER, NAMES, description_of, jinja_of
from wrapped_models import save_wrapped

FAMILIES = "llama", "qwen2", "qwen3"
TEXTS = [
    "I'm sure it's broken, and I don't know why. WE'LL see; they'Re 'ere.",
    "Call 12345678 at 7:40, or pay $1,299.50 in 2026. ½ of ３４",
    "one  two   three\t\tfour \n\n  five      6   7\r\nend",
    "def f(x):\n    if x >= 10:\n        return {'a': x[0]}  # ok\n\n\nprint(f(3));",
    "你好，世界！今天是2026年3月5日，渡轮晚点了吗？Café 🙂🙂",
]
DIALOGUES = [
    MESSAGES,
    MESSAGES[1:],
    [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(TEXTS)],
    [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "\n  Hi!\t \n"}],
]
# Ollama's messages have no names, and it joins those of one role that follow each other.
DIALOGUES_BEYOND_OLLAMA = [
    [*MESSAGES, {"role": "user", "name": "Ann", "content": "Hello."}],
    [{"role": "assistant", "name": "bob_", "content": "Hi."}, {"role": "user", "name": "李娜", "content": "你好"}],
]
_PORT = {"type": "string", "description": 'A <port> & its "pier": 港口, or \\'}
_PARAMETERS = {"port": _PORT, "day": {"type": "integer", "description": "[1, 7]"}, "cars": {"type": "boolean"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Gives the {name}.", "parameters": parameters}}
    for name, parameters in (
        ("times", {"type": "object", "properties": _PARAMETERS, "required": ["port", "day"]}),
        ("weather", {"type": "object", "properties": {}}),
    )
]
CALLS = [
    {"id": "000000001", "type": "function", "function": {"name": "times", "arguments": {"port": "Ö, <a>", "day": 2}}},
    {"id": "000000002", "type": "function", "function": {"name": "weather", "arguments": {}}},
]
_RESULTS = [{"role": "tool", "tool_call_id": call["id"], "content": '{"at": "7:40 <am>"}'} for call in CALLS]
_CALLING = {"role": "assistant", "content": "", "reasoning_content": "I must look.", "tool_calls": CALLS[:1]}
DIALOGUES_WITH_TOOLS = [
    MESSAGES[1:],
    [*MESSAGES, _CALLING, _RESULTS[0]],
    [*MESSAGES[:2], _CALLING, _RESULTS[0], *MESSAGES[2:]],
    [MESSAGES[1], _CALLING | {"content": "One moment.", "tool_calls": CALLS}, *_RESULTS],
]
SPEAKER = '{{ 7 }}"""\\ `好\x1b[31m\x9b\u202e'  # it holds what each of the files could take for more than text


@cache
def _description(family):
    """The merges are learnt from whole texts, so any other rule gives other ids. The rules are transformers'."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=family == "llama"))
    tokenizer.pre_tokenizer = bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=499, initial_alphabet=bytes_.alphabet(), special_tokens=SPECIAL, show_progress=False
    )
    # Runs of spaces get tokens, as in the real vocabularies. Ollama 0.24's own BPE may merge others in another order.
    spaces = [" " * length for length in range(2, 7)] * 3
    tokenizer.train_from_iterator([*TEXTS, *" ".join(TEXTS).split(), *spaces, "user\n\n", "assistant\n\n"], trainer)
    llama3 = inspect.signature(TikTokenConverter).parameters["pattern"].default
    qwen = (tokenization_qwen3_5 if family == "qwen3.5" else tokenization_qwen2).PRETOKENIZE_REGEX
    words = tokenizers.Regex(llama3 if family == "llama" else qwen)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), bytes_])
    if family != "llama":
        tokenizer.normalizer = normalizers.NFC()
    if family == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer.to_str()


def gguf_model(family, folder, edit=None, template=None, **changed):
    """Returns the import of a model that is saved in `folder`. `edit` may change its tokenizer.json first.

    `template` is one of megaplato's or of TRL's, whose tokens are then added.
    """
    description = json.loads(_description(family))
    if edit:
        edit(description)
    save_model(family, folder, max_position_embeddings=2048, **changed)  # so that no dialogue is cut
    (folder / "tokenizer.json").write_text(json.dumps(description))
    if template in NAMES:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        tokenizer.add_special_tokens(control_tokens(template))
        tokenizer.save(str(folder / "tokenizer.json"))
        template = str(FOLDER / f"{template}.jinja")
    return open_hugging_face(str(folder), template=template)


def _layers(count, period, other):
    kinds = [other if number % period else "full_attention" for number in range(1, count + 1)]
    return {"num_hidden_layers": count, "layer_types": kinds}


_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 64}
_GRANITE4 = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 2}
# By a name for tests: a family of wrapped_models.py, and what it takes to be like the released models.
WRAPPED = {
    "llama": ("llama", {"rope_parameters": _LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", {"head_dim": 8}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 1024}),
    "gemma3": ("gemma3", _layers(7, 6, "sliding_attention") | {"rope_parameters": _GEMMA_ROPE}),
    "gemma3 27B": ("gemma3", _layers(62, 6, "sliding_attention") | {"rope_parameters": _GEMMA_ROPE}),
    "granite": ("granite", {"residual_multiplier": 0.3}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE4
        | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 64}
        | {"position_embedding_type": "rope", "mamba_n_heads": 4},
    ),
    "phi3": ("phi3", {"sliding_window": None, "partial_rotary_factor": 0.5}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4, "num_hidden_layers": 5}),
    "qwen3.5": ("qwen3.5", _layers(5, 4, "linear_attention")),
}


def wrapped_gguf_model(name, folder, **changed):
    """Returns a random adapter on one of WRAPPED. Gemma has a SentencePiece vocabulary, in Gemma's own class."""
    family, settings = WRAPPED[name]
    save_wrapped(family, folder, **settings | {"max_position_embeddings": 2048} | changed)
    if family != "gemma3":
        (folder / "tokenizer.json").write_text(_description(family if family.startswith("qwen") else "llama"))
        return random_adapter(folder)
    save_sentencepiece_model(other := folder / "other", "gemma", legacy=True, as_json=True)
    for file in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        shutil.copy(other / file, folder)
    update(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", pad_token="<unk>", mask_token=None)
    return random_adapter(folder)


def control_tokens(template):
    added = json.loads(description_of(template))["added_tokens"]
    return [token["content"] for token in added if token["special"] and token["content"] in jinja_of(template)]


@cache
def _sentencepiece():
    """Returns a tokenizer.model with Llama 2's settings."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, *(message.text for message in islice(read_chitchat(), 300))]),
        model_writer=file,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=0.999,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        minloglevel=2,
    )
    return file.getvalue()


def save_sentencepiece_model(folder, template, legacy, as_json=False, **settings):
    """Saves a Llama under one of TRL's templates, or none. Its control tokens are only in tokenizer_config.json."""
    from transformers import AutoTokenizer

    save_model("llama", folder, max_position_embeddings=2048, bos_token_id=1, eos_token_id=2)
    for name in "tokenizer.json", "chat_template.jinja":
        (folder / name).unlink()
    (folder / "tokenizer.model").write_bytes(_sentencepiece())
    own = ["<unk>", "<s>", "</s>"]
    added = [token for token in control_tokens(template) if token not in own] if template else []
    tokens = [*enumerate(own), *enumerate(added, 500)]
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": legacy,
        "added_tokens_decoder": {id_: {"content": text, "special": True, "normalized": False} for id_, text in tokens},
        "chat_template": template and jinja_of(template),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    if as_json:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    return folder
