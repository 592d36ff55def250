"""The tokenizers of BERT and GPT-2, for models that start from their weights."""

from collections.abc import Sequence
from typing import Self

import tokenizers

from megaplato.text.chinese import without_spaces_in_chinese
from megaplato.text.tokenizers.base import Tokenizer


class _HuggingFaceTokenizer(Tokenizer):
    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from None
        self._inner.encode_special_tokens = True  # meaning: as the ordinary text that spells them
        self._inner.no_padding()
        self._inner.no_truncation()
        self.size = self._inner.get_vocab_size()

    @classmethod
    def from_json(cls, description: str) -> Self:
        return cls({"tokenizer.json": description.encode(), **cls.settings_file()})

    def _id(self, piece: str) -> int:
        if (id_ := self._inner.token_to_id(piece)) is None:
            raise ValueError(f"the vocabulary has no {piece}")
        return id_

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoded.ids for encoded in self._inner.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))


class BertTokenizer(_HuggingFaceTokenizer):
    kind = "bert"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.unknown, self.opening, self.closing, self.mask = map(self._id, ("[UNK]", "[CLS]", "[SEP]", "[MASK]"))

    @property
    def plato_delimiters(self) -> tuple[int, int]:
        if self._inner.token_to_id("[unused0]") is None:  # as in Chinese BERT
            return super().plato_delimiters
        return self._id("[unused0]"), self._id("[unused1]")

    def decode(self, ids: Sequence[int]) -> str:
        return without_spaces_in_chinese(super().decode(ids))  # WordPiece makes each character a word


class Gpt2Tokenizer(_HuggingFaceTokenizer):
    kind = "gpt2"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.opening = self.closing = self._id("<|endoftext|>")
        # GPT-2 has no other special id. This one is the byte 0xFF, which no UTF-8 text contains.
        self.unknown = self.mask = self._id("ÿ")
