"""The tokenizers of BERT and GPT-2, for models that start from their weights."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

import tokenizers

from megaplato.text.chinese import without_spaces_in_chinese
from megaplato.text.tokenizers.base import Tokenizer, parsing

DESCRIPTION_FILE = "tokenizer.json"


class HuggingFaceTokenizer(Tokenizer):
    """Wraps a tokenizer of the `tokenizers` library, whose whole description is one JSON file."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        with parsing(files, DESCRIPTION_FILE) as content:
            self._inner = tokenizers.Tokenizer.from_buffer(content)
            self._find_special_ids()
        self._inner.encode_special_tokens = True  # so a typed "[SEP]" is ordinary text
        self._inner.no_padding()
        self._inner.no_truncation()
        self.size = self._inner.get_vocab_size()

    @classmethod
    def from_json(cls, description: str) -> Self:
        return cls({DESCRIPTION_FILE: description.encode(), **cls.settings_file()})

    @abstractmethod
    def _find_special_ids(self) -> None:
        """Sets `unknown`, `opening`, `closing` and `mask`."""

    def gives_ids_of(self, other: Tokenizer) -> bool:
        """Compares the rules too, since the files may differ, as when two releases have imported one model."""
        return super().gives_ids_of(other) or (isinstance(other, type(self)) and self._rules() == other._rules())

    def _rules(self) -> list[object]:
        """Returns all that decides a text's ids."""
        description = json.loads(self._inner.to_str())
        return [description[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")]

    def _id(self, piece: str) -> int:
        if (id_ := self._inner.token_to_id(piece)) is None:
            raise ValueError(f"the vocabulary has no {piece}")
        return id_

    def token(self, id_: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return str(self._inner.id_to_token(id_))

    def spelling(self, id_: int) -> str:
        """Decodes whole non-ASCII characters, since a byte-level vocabulary spells Chinese as Latin letters."""
        text = self.decode([id_])
        return self.token(id_) if text.isascii() or "\ufffd" in text else text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoded.ids for encoded in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))


class BertTokenizer(HuggingFaceTokenizer):
    kind = "bert"

    def _find_special_ids(self) -> None:
        self.unknown = self._id("[UNK]")
        self.opening = self._id("[CLS]")
        self.closing = self._id("[SEP]")
        self.mask = self._id("[MASK]")

    @property
    def plato_delimiters(self) -> tuple[int, int]:
        if self._inner.token_to_id("[unused0]") is None:  # as in Chinese BERT
            return super().plato_delimiters
        return self._id("[unused0]"), self._id("[unused1]")

    def decode(self, ids: Sequence[int]) -> str:
        return without_spaces_in_chinese(super().decode(ids))  # WordPiece makes each character a word


class Gpt2Tokenizer(HuggingFaceTokenizer):
    kind = "gpt2"

    def _find_special_ids(self) -> None:
        self.opening = self.closing = self._id("<|endoftext|>")
        # GPT-2 has no other special id. This one is the byte 0xFF, which no UTF-8 text contains.
        self.unknown = self.mask = self._id("ÿ")
