"""Infers a file's split from its name, as in dialogues_train.txt, dial.valid or test/part-1.jsonl."""

import re
from collections.abc import Iterable, Sequence

from megaplato.ingest.paths import InputPath
from megaplato.text.message import SPLIT_NAMES

_WORD = re.compile(r"[^\W\d_]+")
_INSIDE_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


def splits_in_names(files: Sequence[InputPath]) -> list[str | None]:
    """Returns each file's split, from its name or that of a folder between it and its root, or None.

    The file's name counts first. But where the folders alone tell training from held-out data, they count first, so
    that test/train_tickets.csv is a test file.
    """
    # Given folders that lie side by side count too, so that `data/train data/test` means what `data` does.
    roots = {file.root for file in files}
    training_roots = [root for root in roots if _split_in(root.name) == "train"]
    siblings = {root for root in roots for other in training_roots if root.parent == other.parent}
    by_folder = []
    for file in files:
        folders = list(file.path.relative_to(file.root).parts[:-1])
        if len(siblings) > 1 and file.root in siblings:
            folders.insert(0, file.root.name)
        by_folder.append(next(filter(None, map(_split_in, reversed(folders))), None))
    by_name = [_split_in(file.path.name) for file in files]
    if has_training_and_held_out(by_folder):
        return [folder or name for folder, name in zip(by_folder, by_name, strict=True)]
    return [name or folder for folder, name in zip(by_folder, by_name, strict=True)]


def has_training_and_held_out(splits: Iterable[str | None]) -> bool:
    found = set(splits)
    return "train" in found and ("valid" in found or "test" in found)


def _split_in(name: str) -> str | None:
    """Returns the split that is a whole word of the name. One with several, such as train_and_test, has none."""
    words = _WORD.findall(_INSIDE_CAMEL_CASE.sub(" ", name).lower())
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None
