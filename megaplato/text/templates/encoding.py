"""Encodes a rendered dialogue as token ids.

A rendering is one string, in which a control token that a user typed would be read as that token. So a mark is first
put inside each one, and the tokenizer is made to split its text at the marks and to drop them.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import pre_tokenizers

Ids = NDArray[np.int32]

_MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for such use
_CACHED_CHARACTERS = 2**22


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in sorted(tokens) if len(token) > 1) or "(?!)")


class TemplateEncoder:
    def __init__(self, description: bytes, jinja: str, reserved: Iterable[str]) -> None:
        """`description` is a `tokenizers.Tokenizer` as JSON. In a reply, the `reserved` tokens are encoded as text."""
        self._tokenizer = tokenizers.Tokenizer.from_buffer(description)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        steps = pre_tokenizers.Split(_MARK, "removed"), self._tokenizer.pre_tokenizer
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: token for token in added.values()}
        self.ids = {token.content: id_ for id_, token in added.items()}
        self.special = {text for text, token in self.added.items() if token.special}
        self._reserved: set[str] = set()
        self.reserve({*reserved, *(text for text in self.added if text in jinja and not text.isspace())})
        self._boundary = ""
        self._cache: dict[str, Ids] = {}
        self._cached_characters = 0

    def reserve(self, tokens: Iterable[str]) -> None:
        """Reserves more tokens that give a dialogue its structure."""
        self._reserved.update(self.added.keys() & tokens)
        self._in_replies, self._in_prompts = _any_of(self._reserved), _any_of(self._reserved | self.special)

    def split_at(self, token: str) -> None:
        """Makes `encode` split its text into runs that each begin with this token, if that cannot change the ids.

        The prompts of a thread have most runs in common, so each is then encoded once.
        """
        flags = self.added[token]
        is_in_another = any(token in other for other in self.added if other != token)
        if not (flags.lstrip or flags.single_word or flags.normalized or is_in_another):
            self._boundary = token

    def marked(self, value: Any, *, is_reply: bool = False) -> Any:
        """Returns a text, or a JSON value, with a mark inside each control token.

        A reply keeps the special tokens that the template has no use for, such as one that its trainer has added.
        """
        if isinstance(value, str):
            tokens, count = self._in_replies if is_reply else self._in_prompts, 1
            while count:  # one token may hold another
                value, count = tokens.subn(lambda found: found[0][0] + _MARK + found[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item, is_reply=is_reply) for key, item in value.items()}
        return [self.marked(item, is_reply=is_reply) for item in value] if isinstance(value, list) else value

    def unmarked(self, text: str) -> str:
        return text.replace(_MARK, "")

    def encode(self, text: str) -> Ids:
        if not self._boundary:
            return self._encode_run(text)
        first, *rest = text.split(self._boundary)
        return np.concatenate([self._encode_run(first), *(self._encode_run(self._boundary + run) for run in rest)])

    def encode_after(self, prompt: str, prompt_ids: Ids, text: str) -> Ids:
        """Returns the ids of a text that follows a prompt. No token may span the two, as the prompt's are fixed."""
        whole = self.encode(prompt + text)
        if np.array_equal(whole[: len(prompt_ids)], prompt_ids):
            return whole[len(prompt_ids) :]
        # SentencePiece would add a space to a text that stood alone.
        return self._encode_run(f"\n{_MARK}{text}")[len(self._encode_run("\n")) :]

    def _encode_run(self, text: str) -> Ids:
        if (ids := self._cache.get(text)) is not None:
            return ids
        found = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if self._cached_characters > _CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0
        self._cached_characters += len(text)
        ids = self._cache[text] = np.array(found, np.int32)
        return ids
