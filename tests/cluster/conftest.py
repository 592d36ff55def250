from contextlib import ExitStack

import pytest
from network import Network


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    with ExitStack() as stack:
        yield Network(tmp_path_factory.mktemp("network"), stack)
