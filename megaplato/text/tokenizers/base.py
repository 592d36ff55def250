"""The contract of a tokenizer.

A tokenizer is built from a few files, which it keeps as bytes. Saving writes those bytes back and the fingerprint is
their hash, so two tokenizers are the same exactly if their files are.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import ClassVar

import numpy as np

FOLDER = "tokenizer"  # inside a corpus, a model or a checkpoint
SETTINGS_FILE = "settings.json"


class BadFileError(ValueError):
    """One of a tokenizer's files is missing or damaged. The message begins with the file's name."""


@contextmanager
def parsing(files: dict[str, bytes], name: str) -> Iterator[bytes]:
    """Yields a file's content, and raises BadFileError with the file's name for whatever goes wrong in the block."""
    if name not in files:
        raise BadFileError(f"{name} is missing")
    if not files[name]:
        raise BadFileError(f"{name} is damaged: it is empty")
    try:
        yield files[name]
    except KeyError as error:
        raise BadFileError(f"{name} is damaged: it has no {error}") from None
    except Exception as error:  # Hugging Face's library raises nothing narrower
        raise BadFileError(f"{name} is damaged: {str(error).strip().removesuffix('.')}") from None


class Tokenizer(ABC):
    """Turns text into ids and back. No text encodes to `opening`, `closing` or `mask`, however it is spelt.

    A subclass names its `kind`, is listed in this package's `_KINDS`, and sets the numbers below in `__init__`. There
    it reads each file inside `parsing`, so that damage is named.
    """

    kind: ClassVar[str]  # stored in settings.json, from which `load_tokenizer` chooses the class
    size: int  # the number of ids, special ones included
    unknown: int  # stands for a character that the vocabulary lacks
    opening: int  # begins a context, a response or the knowledge
    closing: int  # ends an utterance or a sentence of knowledge
    mask: int  # hides a token from a masked language model

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files  # each file's content, by its name

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each text, with no opening or closing id."""

    def encode_joined(self, texts: Sequence[str]) -> tuple[np.ndarray, list[int]]:
        """Returns the ids of all the texts in one array, and how many each text has."""
        encoded = self.encode(texts)
        return np.fromiter(chain.from_iterable(encoded), np.int32), [len(ids) for ids in encoded]

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of one utterance."""

    @abstractmethod
    def spelling(self, id_: int) -> str:
        """Returns one token as text for people to read."""

    @classmethod
    def settings_file(cls, **settings: object) -> dict[str, bytes]:
        """Returns the entry of `files` that holds the tokenizer's kind and settings."""
        return {SETTINGS_FILE: json.dumps({"kind": cls.kind, **settings}).encode()}

    @property
    def plato_delimiters(self) -> tuple[int, int]:
        """The ids that open and close an utterance in the first PLATO's sample layout."""
        return self.opening, self.closing

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(repr(sorted(self.files.items())).encode(), digest_size=8).hexdigest()

    def gives_ids_of(self, other: "Tokenizer") -> bool:
        """Returns whether a model with this tokenizer can train on a corpus that has the other."""
        return self.fingerprint == other.fingerprint

    def save(self, owner: Path) -> None:
        """Writes the files into tokenizer/ inside `owner`, which is a corpus, a model or a checkpoint."""
        (owner / FOLDER).mkdir()
        for name, content in self.files.items():
            (owner / FOLDER / name).write_bytes(content)
