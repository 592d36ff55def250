"""`DialogueFiles.linked`, which gives the trees that `prepare` would store."""

import json

import pytest

from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions
from megaplato.terminal import start_logging


@pytest.fixture
def files(tmp_path):
    """Of native records, each given as its id, parent and text, and perhaps its split."""

    def files(*records, **options):
        start_logging()
        keys = "id", "parent", "text", "split"
        lines = (json.dumps({"thread": "t", **dict(zip(keys, record, strict=False))}) for record in records)
        (tmp_path / "file").write_text("\n".join(lines))
        return DialogueFiles([tmp_path / "file"], ReadOptions(**options))

    return files


def parents(messages):
    return [(message.id, message.parent) for message in messages]


def test_repeats_orphans_cycles_and_blanks(files, capfd):
    records = [("b", "a", "x"), ("a", "b", "y"), ("b", "a", "x"), ("c", "gone", "z"), ("d", "c", " "), ("e", "d", "w")]
    messages = files(*records, ("f", "f", "v"), ("g", "gone", "")).linked()
    assert parents(messages) == [
        ("b", None),
        ("a", "b"),
        ("c", None),
        ("d", "c"),
        ("e", None),
        ("f", None),
        ("g", None),
    ]
    errors = capfd.readouterr().err
    assert all(
        note in errors for note in ("2 cycle(s)", "1 message(s) repeat", "answer an empty", "not in their thread")
    )


def test_a_shared_id_is_refused_or_skipped_on_request(files):
    records = ("a", None, "x"), ("b", "a", "y"), ("b", "a", "z")
    with pytest.raises(UserError, match=r"line 3: thread t already has another message .*line 2"):
        files(*records).linked()
    assert [message.text for message in files(*records, skip_malformed=True).linked()] == ["x", "y"]


def test_links_stay_inside_a_split(files):
    messages = files(("a", None, "x", "train"), ("b", "a", "y"), ("c", "a", "z", "test")).linked()
    assert [(message.split, message.parent) for message in messages] == [
        ("train", None),
        ("train", "a"),
        ("test", None),
    ]


@pytest.mark.parametrize("content", ["context\na [SEP] b\nc\n", "chat,time,text\n1,2,b\n2,1,c\n1,1,a\n"])
def test_well_linked_files_give_what_iteration_does(tmp_path, capfd, content):
    start_logging()
    (tmp_path / "file").write_text(content)
    files = DialogueFiles([tmp_path / "file"], ReadOptions(needs_replies=False))
    assert files.linked() == list(files) and "warning" not in capfd.readouterr().err
