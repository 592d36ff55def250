"""The files and options that a fine-tune's corpus is made from."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Self

from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.paths import InputPath
from megaplato.ingest.preparing.prepare import CorpusRecipe

TEST_SHARE = 0.05  # of the threads, which only the report sees. The validation split gets as many


@dataclass(frozen=True)
class CorpusInputs:
    paths: Mapping[str, Sequence[Path]]  # each split's files, folders and globs, as they were given
    recipe: CorpusRecipe
    files: Mapping[str, Sequence[InputPath]]  # what those paths stand for

    @classmethod
    def find(cls, paths: Mapping[str, Sequence[Path]], recipe: CorpusRecipe) -> Self:
        """Expands the folders and globs into files, and raises if a file is missing."""
        files = {
            split: DialogueFiles(given, recipe.reading, named_splits=False).inputs
            for split, given in paths.items()
            if given
        }
        inputs = cls(paths, recipe, files)
        for file in inputs.all_files:
            if file.size is None:
                file.path.stat()
        return inputs

    @property
    def all_files(self) -> list[InputPath]:
        return [file for files in self.files.values() for file in files]

    def paths_on_disk(self) -> list[Path]:
        """Returns each file once. A zip or a workbook stands for its members."""
        holders = (next(filter(Path.exists, (file.path, *file.path.parents))) for file in self.all_files)
        return list(dict.fromkeys(holders))

    def digest(self) -> str:
        """Returns a digest of the files' names and content, and of the options. It is empty if a file is a pipe."""
        if any(file.size is None for file in self.all_files):
            return ""
        reading = self.recipe.reading
        # The test split's share is no option, so a later release may change it.
        options = replace(self.recipe, scratch=None, test_share=0, reading=replace(reading, tokenizer=None))
        names = {split: [file.path.name for file in files] for split, files in self.files.items()}
        settings = sorted(_chosen(options)), names, reading.tokenizer and reading.tokenizer.fingerprint
        digest = hashlib.sha256(ascii(settings).encode())
        for path in self.paths_on_disk():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _chosen(options: Any) -> Iterator[str]:
    """Yields the options that are not at their defaults, so that a later release's new ones leave a digest as it is."""
    defaults = type(options)()
    for each in fields(options):
        value = getattr(options, each.name)
        if value != getattr(defaults, each.name):
            yield f"{each.name}={sorted(_chosen(value)) if is_dataclass(value) else value!r}"
