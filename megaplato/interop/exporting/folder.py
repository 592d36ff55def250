"""Writes the folder of an export for other programs. Its manifest has each file's checksum, to detect edits."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megaplato.errors import UserError
from megaplato.folders import FolderFormat, required
from megaplato.interop.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megaplato.text.tokenizers.chat import CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

WEIGHTS_FILE, INDEX_FILE, GGUF_FILE = "model.safetensors", "model.safetensors.index.json", "model.gguf"
TOKENIZER_FILES = DESCRIPTION_FILE, CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE
_CONTENTS = (
    *(WEIGHTS_FILE, INDEX_FILE, "model-?????-of-?????.safetensors", GGUF_FILE, *TOKENIZER_FILES),
    *("config.json", "generation_config.json", "README.md", "Modelfile", ADAPTER_CONFIG, ADAPTER_WEIGHTS),
)
_EXPORT = FolderFormat("export", 2, "export.json", _CONTENTS, distinctive=0)  # version 1 has no checksums


@contextmanager
def writing_export(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose content then replaces an earlier export of any of these formats."""
    with _EXPORT.writing(folder) as new:
        times = _modification_times(folder)
        _check_unedited(folder)
        yield new
        _EXPORT.write_manifest(new, {"crc32": {path.name: _checksum(path) for path in _files(new)}})
        if _modification_times(folder) != times:  # a large model takes minutes
            _check_unedited(folder)


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _files(folder: Path) -> list[Path]:
    return sorted(path for pattern in _CONTENTS for path in folder.glob(pattern))


def _modification_times(folder: Path) -> dict[Path, int]:
    return {path: path.lstat().st_mtime_ns for path in _files(folder)}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _check_unedited(folder: Path) -> None:
    if not (files := _files(folder)):
        return
    with _EXPORT.parsing(folder) as manifest:
        if manifest["version"] == 1:
            raise UserError(
                f"{folder} was exported by an earlier megaplato, which kept no checksums by which to tell your edits. "
                "Move or delete that folder, or choose another."
            )
        written = required(manifest, "crc32", dict)
    if edited := [path.name for path in files if not path.is_file() or written.get(path.name) != _checksum(path)]:
        raise UserError(
            f"Exporting to {folder} would lose what you have edited or added there: {', '.join(edited)}. Move that "
            "out of the folder, or choose another."
        )
