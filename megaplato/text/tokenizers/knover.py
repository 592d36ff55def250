"""The tokenizer of Knover's models. It loses accents, spacing and unknown characters, so only those models use it."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from sentencepiece import SentencePieceProcessor

from megaplato.text.chinese import without_spaces_in_chinese
from megaplato.text.tokenizers.base import SETTINGS_FILE, Tokenizer

_PLAIN_PUNCTUATION = str.maketrans("‘’“”—", "''\"\"-")


def _plain(text: str, lower_case: bool) -> str:
    text = unicodedata.normalize("NFKD", " ".join(text.split()))
    text = "".join(character for character in text if not unicodedata.combining(character))
    return text.lower() if lower_case else text


def _clean(text: str) -> str:
    text = text.translate(_PLAIN_PUNCTUATION)
    return "".join(character for character in text if not unicodedata.category(character).startswith("C"))


class KnoverTokenizer(Tokenizer):
    """SentencePiece cuts the text, but the ids are those of vocab.txt."""

    kind = "knover"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self._pieces = SentencePieceProcessor(model_proto=files["spm.model"])
        settings = json.loads(files[SETTINGS_FILE])
        self._lower_case = settings["lower_case"]
        specials = sorted(settings.get("specials", ()), key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
        self._ids: dict[str, int] = {}
        self._names: dict[int, str] = {}
        for number, line in enumerate(files["vocab.txt"].splitlines()):
            piece, _, given = line.decode().partition("\t")
            self._ids[piece] = int(given) if given else number
            self._names.setdefault(self._ids[piece], piece)  # later names for an id are aliases
        self.size = max(self._names) + 1
        self.unknown, self.opening, self.closing, self.mask = (
            self._ids[name] for name in ("[UNK]", "[CLS]", "[SEP]", "[MASK]")
        )

    @classmethod
    def from_files(cls, spm: Path, vocab: Path, lower_case: bool, specials: Sequence[str] = ()) -> Self:
        files = {"spm.model": spm.read_bytes(), "vocab.txt": vocab.read_bytes()}
        return cls(files | cls.settings_file(lower_case=lower_case, specials=specials))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._ids.get(piece, self.unknown) for piece in self._cut(text)] for text in texts]

    def _cut(self, text: str) -> Iterator[str]:
        for number, part in enumerate(self._specials.split(_plain(text, self._lower_case))):
            yield from [part] if number % 2 else self._pieces.encode(_clean(part), out_type=str)

    def decode(self, ids: Sequence[int]) -> str:
        # The sign for an unknown character is one itself, so the text gives the same ids again.
        pieces = ("□" if id_ == self.unknown else self._names[id_] for id_ in ids)
        return without_spaces_in_chinese(" ".join(filter(None, "".join(pieces).split("▁"))))
