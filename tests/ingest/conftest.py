import json

import pytest

from megaplato.ingest.files import Files
from megaplato.ingest.options import Reading
from megaplato.terminal import start_logging


@pytest.fixture
def read(tmp_path):
    """The messages of a file with this content."""

    def read(content, **options):
        start_logging()
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Files([tmp_path / "file"], Reading(**options)))

    return read


@pytest.fixture
def folder(tmp_path):
    """The messages of a folder with these files, each given by its name and its text or JSON value."""

    def folder(files, **options):
        start_logging()
        for name, content in files.items():
            path = tmp_path / "folder" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return list(Files([tmp_path / "folder"], Reading(**options)))

    return folder
