import os
import signal
import sys
from functools import cache
from itertools import chain, count, islice, zip_longest

import pytest
import torch
from hypothesis import settings

# Triton decides between its compiler and its interpreter when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", DS_ACCELERATOR="cpu")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

# Under nohup or in a background job these signals are ignored, and the programs that the tests start would inherit
# that. A handler is not inherited, so with one that does nothing those programs get the default.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("jobs")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="how often the SIGKILL test kills its run")


def pytest_collection_modifyitems(items):
    """A worker is dealt two tests at a time, and a whole run on a GPU takes minutes. So a short test follows each."""
    long, short = ([each for each in items if bool(each.get_closest_marker("gpu")) == is_so] for is_so in (True, False))
    long.sort(key=lambda each: each.callspec.params["ranks"] if hasattr(each, "callspec") else 1)  # most skip the last
    items[:] = filter(None, chain.from_iterable(zip_longest(long, short)))


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory):
    """Real chats, with a vocabulary that no tensor-parallel degree divides."""
    from megaplato.ingest.chitchat import read_chitchat
    from megaplato.ingest.preparing.prepare import prepare

    folder = tmp_path_factory.mktemp("chats") / "corpus"
    prepare({"train": islice(read_chitchat(), 6000)}, folder, 503)
    return folder


@pytest.fixture(scope="session")
def corpus(corpus_path):
    from megaplato.data.corpus import Corpus

    return Corpus(corpus_path)


@pytest.fixture(scope="session")
def new_run(corpus_path, tmp_path_factory):
    from jobs import Run

    folder, numbers = tmp_path_factory.mktemp("runs"), count()
    return lambda: Run(corpus_path, folder / str(next(numbers)))


@pytest.fixture(scope="session")
def single(new_run):
    """The small run on one process, which the others are compared with."""
    return new_run().train()


@pytest.fixture(autouse=True)
def no_default_device(monkeypatch):
    """A test that left the device open would pass here, and get a GPU and half precision elsewhere."""
    monkeypatch.setattr("megaplato.inference.loading.default_device", lambda: pytest.fail("name a device"))


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs `megaplato ARGUMENTS` in this process, and gives its exit code, output and errors.

    A model runs on the CPU in fp32, unless the arguments say otherwise.
    """
    from megaplato.cli import main

    def run(*arguments):
        if arguments[0] in ("chat", "self-chat", "generate", "evaluate", "score"):
            arguments = arguments[0], "--device=cpu", "--dtype=fp32", *arguments[1:]
        monkeypatch.setattr(sys, "argv", ["megaplato", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capfd.readouterr()

    return run


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Gives a family's small model: the folder that transformers saved, and its import. Leave both as they are."""
    from chat_models import save_model
    from megaplato.interop.hugging_face import open_hugging_face
    from megaplato.storage.model_folder import write_model

    @cache
    def folders(family):
        folder = tmp_path_factory.mktemp(family)
        write_model(open_hugging_face(str(save_model(family, folder / "hf")), styles=["thread"]), folder / "model")
        return folder / "hf", folder / "model"

    return folders
