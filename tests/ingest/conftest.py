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
