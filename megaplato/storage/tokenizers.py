"""Finds the tokenizer that a user means by a path."""

from pathlib import Path

from megaplato.data.mixture import corpus_folders
from megaplato.folders import stored_kind
from megaplato.text.tokenizers import Tokenizer, load_tokenizer


def open_tokenizer(path: Path) -> Tokenizer:
    """Returns the tokenizer of a corpus or its parts, a model, a checkpoint, or a run that has saved anything."""
    owners = corpus_folders(str(path))
    if not stored_kind(owners[0]) or stored_kind(path) == "run":
        from megaplato.storage.run_folder import RunFolder  # imports torch, which `prepare` otherwise does without

        run = RunFolder(path)
        checkpoints = run.checkpoints()
        owners = [run.model, *map(checkpoints.path, reversed(checkpoints.steps()))]
    return load_tokenizer(next(filter(stored_kind, owners), path))
