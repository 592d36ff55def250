"""Describes a byte-level BPE tokenizer as GGUF does.

A GGUF file cannot hold the rule by which text is split before BPE. It names one of the pre-tokenizers that are built
into llama.cpp, and with the wrong one a model loads and is fed other tokens than it was trained on.
"""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_DIGIT = r"\p{N}"
# llama.cpp's names, by the patterns that split a text in turn and by BPE's ignore_merges, which takes a word that is in
# the vocabulary whole.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",  # Llama 3's, as older versions of the tokenizers library saved it
}


def add_vocabulary(writer: GGUFWriter, tokenizer: HuggingFaceTokenizer, rows: int) -> None:
    """Raises ValueError, with the reason, if llama.cpp would give a text other ids. `rows` are the embedding's."""
    description = json.loads(tokenizer.files[DESCRIPTION_FILE])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(description))

    added = {token["id"]: token for token in description["added_tokens"]}
    types = [_token_type(added[id_]) if id_ in added else TokenType.NORMAL for id_ in range(tokenizer.size)]
    types[tokenizer.opening] = types[tokenizer.closing] = TokenType.CONTROL
    tokens = [*map(tokenizer.token, range(tokenizer.size))]
    writer.add_token_list(tokens + [f"[PAD{id_}]" for id_ in range(tokenizer.size, rows)])
    writer.add_token_types(types + [TokenType.UNUSED] * (rows - tokenizer.size))
    merges = description["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])

    bos = getattr(tokenizer, "named", {}).get("bos_token")
    writer.add_bos_token_id(tokens.index(bos) if bos in tokens else tokenizer.opening)
    writer.add_eos_token_id(tokenizer.closing)
    writer.add_eot_token_id(tokenizer.closing)
    # The chat template writes any BOS token itself, and not every program would notice that before adding another.
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)


def _token_type(added: dict[str, Any]) -> TokenType:
    if added["special"]:
        return TokenType.CONTROL
    if added["lstrip"] or added["rstrip"] or added["single_word"]:
        raise ValueError(f"its token {added['content']} depends on the text round it, which GGUF cannot say")
    return TokenType.USER_DEFINED


def _pre_tokenizer(description: dict[str, Any]) -> str:
    bpe = description["model"]
    steps = _steps(description["pre_tokenizer"], "pretokenizers")
    has_affixes = bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix")
    if bpe.get("type", "BPE") != "BPE" or has_affixes or not any(step["type"] == "ByteLevel" for step in steps):
        raise ValueError("its tokenizer is no byte-level BPE")
    # llama.cpp does not normalise. Qwen's NFC is let through, since it leaves nearly all typed text as it is.
    if other := [step["type"] for step in _steps(description["normalizer"], "normalizers") if step["type"] != "NFC"]:
        raise ValueError(f"its tokenizer normalises text by {other[0]}, which llama.cpp would not")
    patterns = tuple(pattern for step in steps for pattern in _patterns(step))
    if name := _PRE_TOKENIZERS.get((patterns, bpe.get("ignore_merges", False))):
        return name
    raise ValueError("its tokenizer splits text by another rule than those of Llama 3, Qwen, SmolLM2 and GPT-2")


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """Returns the steps of a normalizer or a pre-tokenizer, which may be a sequence that lists them under `key`."""
    if stage is None:
        return []
    return [step for each in stage[key] for step in _steps(each, key)] if stage["type"] == "Sequence" else [stage]


def _patterns(step: dict[str, Any]) -> list[str]:
    """Returns the regular expression, if any, whose matches a step splits off. An unknown step gives its type."""
    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
    return [step["type"]]
