"""Describes a byte-level BPE tokenizer, or a SentencePiece one, in GGUF's metadata.

A GGUF file cannot hold the rule by which text is split before BPE. It names one of the pre-tokenizers that are built
into llama.cpp, and with the wrong one a model loads and gets other tokens than it was trained on.
"""

import json
from typing import Any

from gguf import GGUFWriter, TokenType

from megaplato.interop.exporting.chat import ChatSettings
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_DIGIT = r"\p{N}"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# llama.cpp's pre-tokenizer names, keyed by the patterns that split a text, in order, and by BPE's ignore_merges, which
# keeps a word whole if it is in the vocabulary.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",  # Granite 4's, and Llama 3's as older versions of tokenizers saved it
}


def add_vocabulary(writer: GGUFWriter, tokenizer: HuggingFaceTokenizer, chat: ChatSettings, rows: int) -> None:
    """Adds the tokenizer to the file, padded to the embedding's `rows`.

    Raises ValueError, with the reason, if llama.cpp would give a text other token ids.
    """
    description = json.loads(tokenizer.files[DESCRIPTION_FILE])
    added = {token["id"]: token for token in description["added_tokens"]}
    tokens = [*map(tokenizer.token, range(tokenizer.size)), *(f"[PAD{id_}]" for id_ in range(tokenizer.size, rows))]
    types = [_token_type(added[id_]) if id_ in added else TokenType.NORMAL for id_ in range(tokenizer.size)]
    types += [TokenType.UNUSED] * (rows - tokenizer.size)
    types[tokenizer.opening] = types[tokenizer.closing] = TokenType.CONTROL
    bpe = description["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe.get("merges", ())]
    if prefix := space_prefix(description):
        _check_sentencepiece(description, merges)
        for byte in _BYTES:
            types[bpe["vocab"][byte]] = TokenType.BYTE
        # llama.cpp makes the token with the highest score first, as BPE does the one with the earliest merge.
        ranks = {"".join(merge): rank for rank, merge in reversed([*enumerate(merges)])}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, 0)) for token in tokens])
        writer.add_add_space_prefix(prefix == "always")
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(description))
        writer.add_token_merges([*map(" ".join, merges)])
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    bos = chat.named.get("bos_token", "")
    writer.add_bos_token_id(tokens.index(bos) if bos in tokens else tokenizer.opening)
    # llama.cpp stops at these three, and at the usual end tokens, which it knows by their spelling.
    writer.add_eos_token_id(chat.ends[0])
    writer.add_eot_token_id(chat.ends[:2][-1])
    writer.add_eom_token_id(chat.ends[-1])
    # The chat template writes any BOS token itself, and not every program would notice that before adding another.
    writer.add_add_bos_token(False)
    writer.add_add_eos_token(False)


def space_prefix(description: dict[str, Any]) -> str | None:
    """Returns where a SentencePiece tokenizer adds a space to a text, or None if the tokenizer is of another kind.

    Added tokens cut a text into runs. The answer is "never", "first" for the run that opens the text, "always" for
    every run, or "where missing" for those that do not begin with a space.
    """
    normalizers = _steps(description["normalizer"], "normalizers")
    others = [step for step in normalizers if step != _MARK_SPACES]
    match others, _steps(description["pre_tokenizer"], "pretokenizers"):
        case [], [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": str(scheme), "split": False}]:
            return "where missing" if scheme == "always" else scheme
        case (
            [{"type": "Replace", "pattern": {"Regex": "\\A▁"}, "content": "▁▁"}],
            [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}],
        ):
            return "always"
        case [{"type": "Prepend", "prepend": "▁"}], [] if _MARK_SPACES in normalizers:
            return "always"
        case [], [] | [{"type": "Split", "pattern": {"String": " "}}] if normalizers:  # no space is left to split at
            return "never"
    return None


def _check_sentencepiece(description: dict[str, Any], merges: list[list[str]]) -> None:
    """Raises ValueError if llama.cpp would tokenize differently from this SentencePiece-style BPE.

    llama.cpp has no list of merges for these. It joins any two tokens that spell a third, as SentencePiece does.
    """
    vocabulary = description["model"]["vocab"]
    if not (description["model"].get("byte_fallback") and all(byte in vocabulary for byte in _BYTES)):
        raise ValueError("its SentencePiece tokenizer is no BPE with a token for each byte")
    if description["normalizer"] and any(token["normalized"] for token in description["added_tokens"]):
        raise ValueError("its tokenizer adds a space before it looks for added tokens, which llama.cpp would not")
    known = {(left, right) for left, right in merges}
    for token in vocabulary.keys() - {each["content"] for each in description["added_tokens"]}:
        for halves in ((token[:cut], token[cut:]) for cut in range(1, len(token))):
            if halves[0] in vocabulary and halves[1] in vocabulary and halves not in known:
                raise ValueError("its tokenizer lacks some merges that llama.cpp would make")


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
        raise ValueError("its tokenizer is neither a byte-level BPE nor a SentencePiece one like Llama 2's")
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
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern] if pattern == _LLAMA3 else ["Split"]  # it matches all text, so nothing is removed
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
    return [step["type"]]
