"""megaplato's own tokenizer: SentencePiece BPE with byte fallback. Decoding gives back the text exactly."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from sentencepiece import SentencePieceTrainer

from megaplato.text.tokenizers.base import Tokenizer, parsing
from megaplato.text.tokenizers.sentencepiece_model import SPM_FILE, load_sentencepiece

MIN_SIZE = 300
MAX_SIZE = 1_000_000
DEFAULT_SIZE = 8001  # as in the published English models
CHINESE_SIZE = 30_000  # as in the published Chinese ones
_FIXED_PIECES = 4 + 256  # special ids and bytes
_SPACE_SIGN = "▁"  # SentencePiece's own sign for a space
_CHUNK = 1000  # characters in a training sentence; the trainer drops long ones


class LosslessTokenizer(Tokenizer):
    kind = "sentencepiece"
    unknown = 0
    opening = 1
    closing = 2
    mask = 3

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        with parsing(files, SPM_FILE) as content:
            self._pieces = load_sentencepiece(content)
        self._space_sign = [self._pieces.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_SIGN.encode()]
        self.size = len(self._pieces)

    @classmethod
    def train(cls, texts: Sequence[str], size: int) -> Self:
        """Learns a vocabulary of `size` ids, or of fewer if there is too little text."""
        # Characters too rare to earn an id are spelt in bytes. A quarter of the ids is left for longer pieces.
        counts: Counter[str] = Counter()
        for text in texts:
            counts.update(text)
        most_characters = (size - _FIXED_PIECES) * 3 // 4
        rare = {ord(character): " " for character, _ in counts.most_common()[most_characters:]}
        spaced = (" " + text.translate(rare) for text in texts)
        model = io.BytesIO()
        SentencePieceTrainer.train(
            sentence_iterator=(text[at : at + _CHUNK] for text in spaced for at in range(0, len(text), _CHUNK)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=0.9999,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            control_symbols=["[MASK]"],
            minloglevel=2,
        )
        return cls({SPM_FILE: model.getvalue(), **cls.settings_file()})

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self._encode_as_arrays(texts)]

    def encode_joined(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Keeps the ids in NumPy throughout, which saves a sixth of the time."""
        encoded = self._encode_as_arrays(texts)
        return np.concatenate([np.empty(0, np.int32), *encoded]), [len(ids) for ids in encoded]

    def _encode_as_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        # The leading space makes a first word the same piece as a later one.
        spaced = [" " + text if text else "" for text in texts]
        return [
            np.array(self._encode_with_space_signs(text), np.int32) if _SPACE_SIGN in text else ids
            for text, ids in zip(spaced, self._pieces.encode_as_numpy(spaced), strict=True)
        ]

    def _encode_with_space_signs(self, text: str) -> list[int]:
        """Spells each ▁ of the text in bytes. As a piece, it would decode to a space."""
        first, *rest = (self._pieces.encode(part) for part in text.split(_SPACE_SIGN))
        return first + [id_ for part in rest for id_ in self._space_sign + part]

    def spelling(self, id_: int) -> str:
        return str(self._pieces.id_to_piece(id_))

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids)).removeprefix(" ")
