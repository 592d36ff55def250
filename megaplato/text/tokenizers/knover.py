"""The tokenizer of Knover's models. It loses accents, spacing and unknown characters, so only those models use it."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from megaplato.text.chinese import without_spaces_in_chinese
from megaplato.text.tokenizers.base import SETTINGS_FILE, Tokenizer, parsing
from megaplato.text.tokenizers.sentencepiece_model import SPM_FILE, load_sentencepiece

_VOCAB_FILE = "vocab.txt"
_NO_MATCH = "(?!)"
_PLAIN_PUNCTUATION = str.maketrans("‘’“”—", "''\"\"-")


def _plain(text: str, lower_case: bool) -> str:
    """Returns the text with single spaces and no accents."""
    text = unicodedata.normalize("NFKD", " ".join(text.split()))
    text = "".join(character for character in text if not unicodedata.combining(character))
    return text.lower() if lower_case else text


def _clean(text: str) -> str:
    """Returns the text with ASCII quotes and dashes, and no control characters."""
    text = text.translate(_PLAIN_PUNCTUATION)
    return "".join(character for character in text if not unicodedata.category(character).startswith("C"))


class KnoverTokenizer(Tokenizer):
    """Splits text with SentencePiece, but takes the ids from vocab.txt."""

    kind = "knover"

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        with parsing(files, SPM_FILE) as content:
            self._pieces = load_sentencepiece(content)
        with parsing(files, SETTINGS_FILE) as content:
            settings = json.loads(content)
            self._lower_case = settings["lower_case"]
            # Strings that are never cut. Where one begins with another, the longer must be tried first.
            specials = sorted(settings.get("specials", ()), key=len, reverse=True)
            self._specials = re.compile(f"({'|'.join(map(re.escape, specials)) or _NO_MATCH})")
        with parsing(files, _VOCAB_FILE) as content:
            self._read_vocabulary(content)

    def _read_vocabulary(self, content: bytes) -> None:
        """Reads vocab.txt. A line is a token, and perhaps a tab and its id, which is otherwise the line's number."""
        self._ids: dict[str, int] = {}
        self._names: dict[int, str] = {}
        for number, line in enumerate(content.splitlines()):
            piece, _, given = line.decode().partition("\t")
            self._ids[piece] = int(given) if given else number
            self._names.setdefault(self._ids[piece], piece)  # later names for an id are aliases
        self.size = max(self._names) + 1
        self.unknown = self._ids["[UNK]"]
        self.opening = self._ids["[CLS]"]
        self.closing = self._ids["[SEP]"]
        self.mask = self._ids["[MASK]"]

    @classmethod
    def from_files(cls, spm: Path, vocab: Path, lower_case: bool, specials: Sequence[str] = ()) -> Self:
        files = {SPM_FILE: spm.read_bytes(), _VOCAB_FILE: vocab.read_bytes()}
        return cls(files | cls.settings_file(lower_case=lower_case, specials=specials))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._ids.get(piece, self.unknown) for piece in self._cut(text)] for text in texts]

    def _cut(self, text: str) -> Iterator[str]:
        # Splitting gives ordinary text and special strings by turns.
        for number, part in enumerate(self._specials.split(_plain(text, self._lower_case))):
            if number % 2:
                yield part
            else:
                yield from self._pieces.encode(_clean(part), out_type=str)

    def spelling(self, id_: int) -> str:
        return self._names[id_]

    def decode(self, ids: Sequence[int]) -> str:
        # An unknown id is shown as a square. The vocabulary lacks that too, so it encodes to the same id again.
        pieces = ("□" if id_ == self.unknown else self._names[id_] for id_ in ids)
        return without_spaces_in_chinese(" ".join(filter(None, "".join(pieces).split("▁"))))
