import json
from functools import partial

import pytest

from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions
from megaplato.terminal import start_logging


def _read(folder, content, **options):
    start_logging()
    (folder / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return list(DialogueFiles([folder / "file"], ReadOptions(**{"merge_turns": False} | options)))


@pytest.fixture
def read(tmp_path):
    """The messages of a file with this content."""
    return partial(_read, tmp_path)


@pytest.fixture(scope="session")
def read_often(tmp_path_factory):
    """As `read`, for Hypothesis, which takes no fixture that is made anew for each test."""
    return partial(_read, tmp_path_factory.mktemp("read"))


@pytest.fixture
def folder(tmp_path):
    """The messages of a folder with these files, each given by its name and its text or JSON value."""

    def folder(files, **options):
        start_logging()
        for name, content in files.items():
            path = tmp_path / "folder" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return list(DialogueFiles([tmp_path / "folder"], ReadOptions(**{"merge_turns": False} | options)))

    return folder
