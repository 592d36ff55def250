"""Tokens that a Hugging Face model declares outside its vocabulary's file, which transformers adds on loading."""

from collections.abc import Iterator
from typing import Any

import tokenizers
from tokenizers import AddedToken

from megaplato.errors import UserError
from megaplato.interop.hub import Source
from megaplato.interop.json_config import JsonConfig
from megaplato.text.tokenizers.chat import CONFIG_FILE, SPECIALS_FILE

_OLD_FILE = "added_tokens.json"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# In the order in which transformers gives them ids.
_NAMES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_LISTS = "additional_special_tokens", "extra_special_tokens"


def with_added_tokens(description: bytes, source: Source, config: JsonConfig) -> bytes:
    """Returns the `description` of a `tokenizers.Tokenizer` with those tokens, or unchanged if it has them all.

    A token for which the embedding has no row is left out, since the model can neither read nor write it.
    """
    tokenizer = tokenizers.Tokenizer.from_buffer(description)
    vocabulary = tokenizer.get_vocab()
    if max(vocabulary.values(), default=-1) >= len(vocabulary):
        raise ValueError("its ids have gaps")
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    files = [JsonConfig(path) for name in (CONFIG_FILE, SPECIALS_FILE) if (path := source.find_if_known(name))]
    named = [token for file in files for token in _named(file)]
    numbered = _numbered(source, files, {token.content for token in named})
    spare_rows = (config.optional_size("vocab_size") or 0) - len(vocabulary)

    missing: dict[str, AddedToken] = {}
    for token in numbered + [each for each in named if each.content not in vocabulary]:
        needs_row = token.content not in vocabulary
        if token.content not in added and token.content not in missing and (spare_rows > 0 or not needs_row):
            missing[token.content] = token
            spare_rows -= needs_row
    if not missing:
        return description
    tokenizer.add_tokens(list(missing.values()))
    return tokenizer.to_str().encode()


def _numbered(source: Source, files: list[JsonConfig], special: set[str]) -> list[AddedToken]:
    """Returns the tokens that are declared with an id, in the order of those ids."""
    try:
        if files and (file := files[0]).get("added_tokens_decoder") is not None:
            by_id = {int(id_): _token(token) for id_, token in file.section("added_tokens_decoder").items()}
        elif path := source.find_if_known(_OLD_FILE):
            file = JsonConfig(path)
            by_id = {int(id_): _token(text, special=text in special) for text, id_ in file.items()}
        else:
            return []
    except (KeyError, TypeError, ValueError):
        raise _damaged(file) from None
    return [by_id[id_] for id_ in sorted(by_id)]


def _named(file: JsonConfig) -> Iterator[AddedToken]:
    """Yields the special tokens that have a name, such as pad_token, and then those that are only listed."""
    try:
        tokens = [file.get(name) for name in _NAMES]
        for key in _LISTS:
            listed = file.get(key) or []
            tokens += listed.values() if isinstance(listed, dict) else listed
        yield from (_token(token, special=True) for token in tokens if token)
    except (KeyError, TypeError):
        raise _damaged(file) from None


def _token(given: Any, **flags: bool) -> AddedToken:
    """A token is given as its text, or as an object with its text and its flags."""
    if isinstance(given, str):
        return AddedToken(given, **flags)
    return AddedToken(given["content"], **{flag: given[flag] for flag in _FLAGS if flag in given} | flags)


def _damaged(file: JsonConfig) -> UserError:
    return UserError(f"{file.path} does not list its tokens as transformers does. Correct it, or download it again.")
