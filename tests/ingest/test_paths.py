"""Which files a command reads, and paths with odd names."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile

import duckdb
import pyarrow as pa
import pytest
from pyarrow import parquet

from fixtures import ROOT
from megaplato.data.corpus import Corpus
from megaplato.ingest.files import DialogueFiles

STORED = ROOT / "tests/stored/1"
DIALOGUES = 300  # more than an output buffer holds


@pytest.fixture
def chats(tmp_path, monkeypatch):
    """The working directory has chats/a.txt."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats").mkdir()
    (tmp_path / "chats/a.txt").write_text("".join(f"hi {n} __eou__ hello {n} __eou__\n" for n in range(DIALOGUES)))
    return tmp_path / "chats"


def shell(line):
    """Runs `megaplato LINE` with its redirections. A command that reads its own output soon meets the size limit."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))

    line = f"{sys.executable} -m megaplato {line}"
    return subprocess.run(line, shell=True, capture_output=True, text=True, preexec_fn=limit_file_size)


def line_count(path):
    return len(path.read_text().splitlines())


@pytest.mark.parametrize("given", ["chats", "'chats/*'", "chats/*", "list", "chats/a.txt link"])
def test_output_that_is_redirected_among_the_inputs_is_not_read(chats, given):
    (chats / "all.jsonl").touch()
    (chats.parent / "link").hardlink_to(chats / "all.jsonl")
    (chats.parent / "list").write_text("chats/a.txt\nchats/all.jsonl\n")
    done = shell(f"convert {given} > chats/all.jsonl")
    assert done.returncode == 0 and "this command's own output. Move it away" in done.stderr
    assert line_count(chats / "all.jsonl") == 2 * DIALOGUES


def test_output_that_is_appended_to_a_file_of_the_folder_is_not_read(chats):
    for _ in range(2):
        assert shell("convert chats >> chats/all.jsonl").returncode == 0
    assert line_count(chats / "all.jsonl") == 4 * DIALOGUES


def test_standard_error_is_not_read(chats):
    (chats / "log").write_text("from __eou__ the log __eou__\n")
    done = shell("convert chats 2>> chats/log")
    assert done.returncode == 0 and "the log" not in done.stdout


def test_appending_to_a_named_input_is_refused(chats):
    before = (chats / "a.txt").read_text()
    done = shell("convert chats/a.txt >> chats/a.txt")
    assert done.returncode == 1 and "this command's own output" in done.stderr
    assert (chats / "a.txt").read_text() == before


def test_a_file_is_read_only_as_far_as_it_went_at_the_start(chats):
    """So `convert chats | tee -a chats/b.txt` ends too, though the command cannot tell where its pipe leads."""
    (chats / "b.txt").write_text("old __eou__ lines __eou__\n")
    files = DialogueFiles([chats])
    with (chats / "b.txt").open("a") as file:
        file.write("new __eou__ ones __eou__\n")
    assert [message.text for message in files][2 * DIALOGUES :] == ["old", "lines"]


@pytest.mark.parametrize("given", [["chats"], ["chats/**"], ["chats/**/*.*"], ["chats/a.txt", "chats/corpus"]])
def test_what_megaplato_stored_among_the_inputs_is_passed_over(chats, command, given):
    assert command("prepare", "chats", "--out", "chats/corpus")[0] == 0
    first = Corpus(chats / "corpus").fingerprint
    for name in "run", "run/model", "run/checkpoints/step-00000002":
        copy = shutil.copytree(STORED / name, chats / name.replace("/", "-"))
        (copy / "samples.txt").write_text("not __eou__ an input __eou__\n")
    code, _, errors = command("prepare", *given, "--out", "chats/corpus")
    assert code == 0 and "is a megaplato corpus" in errors and "hold no dialogue" not in errors
    assert Corpus(chats / "corpus").fingerprint == first


def test_a_users_own_corpus_json_is_read(chats, command):
    (chats / "corpus.json").write_text(json.dumps({"format": "mine", "data": [["a", "b"]]}))
    (chats / "config.json").write_text(json.dumps([["c", "d"]]))
    assert len(command("convert", "chats")[1].splitlines()) == 2 * DIALOGUES + 4
    shutil.copy(chats / "a.txt", shutil.copytree(STORED / "corpus", chats.parent / "corpus"))
    assert len(command("convert", "corpus/a.txt")[1].splitlines()) == 2 * DIALOGUES


@pytest.mark.parametrize(
    ("name", "kind"),
    [("corpus", "corpus"), ("corpus/tokens.bin", "corpus"), ("corpus/*", "corpus"), ("run", "run"), (".", "corpus")],
)
def test_convert_says_what_a_stored_folder_is(chats, command, name, kind):
    for folder in "corpus", "run":
        shutil.copytree(STORED / folder, chats.parent / "data" / folder)
    code, output, errors = command("convert", f"data/{name}")
    assert (code, output) == (1, "") and f"is a megaplato {kind}" in errors and "\\u0000" not in errors


@pytest.mark.parametrize("name", ["what?", "a\\b", "[x]*", "it's #1; x=y", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_any_character_may_be_in_a_path(tmp_path, command, monkeypatch, name):
    folder = tmp_path / name
    (folder / "in").mkdir(parents=True)
    (folder / "in" / f"{name}.csv").write_text("chat,text\n1,a\n1,b\n2,c\n2,d\n2,\n")
    with (folder / "in" / f"{name}.parquet").open("wb") as file:
        parquet.write_table(pa.table({"context": ["e"], "response": ["f"], "knowledge": ["k"]}), file)
    for more in [], ["--scratch", folder]:
        code, _, errors = command("prepare", folder / "in", "--out", folder / name, *more)
        assert code == 0, errors
        assert sum(map(len, Corpus(folder / name).replies.values())) == 3
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    code, output, _ = command("convert", folder / "in")
    assert code == 0 and len(output.splitlines()) == 7


@pytest.mark.parametrize(
    ("error", "said", "unsaid"),
    [
        (duckdb.IOException("IO Error: Permission denied"), "Permission denied", "too little"),
        (duckdb.IOException("IO Error: No space left on device"), "too little disk", "memory"),
        (duckdb.OutOfMemoryException("failed to allocate"), "too little memory", "disk"),
    ],
)
def test_each_failure_of_the_database_gets_its_own_cause(chats, command, monkeypatch, error, said, unsaid):
    def connect(*_, **__):
        raise error

    monkeypatch.setattr(duckdb, "connect", connect)
    code, _, errors = command("prepare", "chats")
    assert code == 1 and said in errors and unsaid not in errors
