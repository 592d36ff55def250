"""The tokenizer of a model that chats in a template, as Llama and Qwen do.

It keeps Hugging Face's files unchanged, for `export`. It never runs their Jinja: interop/chat_template.py has taken the
template apart into the texts of a `ChatTemplate`, and those are in settings.json.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from megaplato.text.tokenizers.base import SETTINGS_FILE, parsing
from megaplato.text.tokenizers.hugging_face import HuggingFaceTokenizer

USER, ASSISTANT = "user", "assistant"
CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
_LONGEST_LABEL = 64  # characters


class ChatTemplate(NamedTuple):
    """What a template writes round the texts. The examples are Qwen's."""

    start: str  # all that precedes the first turn if there is no system prompt. It may hold a default one
    before_system: str  # <|im_start|>system\n
    after_system: str  # <|im_end|>\n
    before_label: str  # <|im_start|>, which a role or a name follows
    after_label: str  # \n
    before_reply: str  # what only the turn that is being written has after that: Qwen3's empty <think> block
    end: str  # the token that ends a turn: <|im_end|>
    separator: str  # \n


class ChatTokenizer(HuggingFaceTokenizer):
    kind = "chat"

    @classmethod
    def of(cls, files: dict[str, bytes], template: ChatTemplate, spare: str) -> Self:
        """`spare` is a token that neither the template nor any text has."""
        return cls(files | cls.settings_file(template=template._asdict(), spare=spare))

    def __init__(self, files: dict[str, bytes]) -> None:
        with parsing(files, SETTINGS_FILE) as content:
            settings = json.loads(content)
            self.template = ChatTemplate(**settings["template"])
            self._spare = settings["spare"]
        super().__init__(files)

    def _find_special_ids(self) -> None:
        special = [token.content for token in self._inner.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})")
        self.closing = self._id(self.template.end)
        self.unknown = self.mask = self._id(self._spare)
        opening = self._special.match(self.template.before_label)
        self.opening = self._id(opening[0]) if opening else self.closing

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """White space at either end is dropped, since it could merge with the template's into other tokens."""
        return super().encode([text.strip() for text in texts])

    def framed(self, before: str, text: str = "", after: str = "") -> list[int]:
        """The ids of a user's `text` between two of the template's. Only the template's can spell special tokens."""
        encode = _framed_label if len(text) <= _LONGEST_LABEL else _framed_prompt
        return list(encode(self, before, text, after))


def _framed(tokenizer: ChatTokenizer, before: str, text: str, after: str) -> tuple[int, ...]:
    *left, last = tokenizer._special.split(before)
    first, *right = tokenizer._special.split(after)
    ids = []
    for number, run in enumerate([*left, last + text + first, *right]):  # plain runs and special tokens alternate
        ids += [tokenizer._id(run)] if number % 2 else HuggingFaceTokenizer.encode(tokenizer, [run])[0]
    return tuple(ids)


# Roles and names are many and short. System prompts can be of any size, so only the latest few are kept.
_framed_label = lru_cache(4096)(_framed)
_framed_prompt = lru_cache(8)(_framed)
