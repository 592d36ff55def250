import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

SETTINGS_FILE = "settings.json"


class Tokenizer(ABC):
    """Text to ids and back. No text gives a special id."""

    kind: ClassVar[str]
    size: int
    unknown: int
    opening: int
    closing: int
    mask: int

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def __init__(self, files: dict[str, bytes]) -> None:
        """A tokenizer is built from its files, and so is stored and compared as exactly what it was built from."""
        self.files = files

    @classmethod
    def settings_file(cls, **settings: object) -> dict[str, bytes]:
        return {SETTINGS_FILE: json.dumps({"kind": cls.kind, **settings}).encode()}

    @property
    def plato_delimiters(self) -> tuple[int, int]:
        """What opens and closes an utterance in the first PLATO's layout."""
        return self.opening, self.closing

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(repr(sorted(self.files.items())).encode(), digest_size=8).hexdigest()

    def save(self, owner: Path) -> None:
        """Into a corpus or model folder."""
        (owner / "tokenizer").mkdir()
        for name, content in self.files.items():
            (owner / "tokenizer" / name).write_bytes(content)
