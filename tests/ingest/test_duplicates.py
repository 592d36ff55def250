"""What is in the files twice is learnt once, and what only looks like a copy is not lost."""

import shutil

import pytest
from trees import lines, pairs

from megaplato.data.corpus import Corpus
from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.preparing.prepare import prepare
from megaplato.text.tokenizers.lossless import MIN_SIZE


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("chat,text\n1,a\n1,b\n1,c\n", "chat,text\n1,a\n1,b\n1,c\n"),
        ("chat,text\n1,a\n1,b\n1,c\n", "chat,text\n1,x\n2,a\n2,b\n2,c\n"),
        ("chat,text\n1,a\n1,b\n", "chat,text\n1,a\n1,b\n1,c\n"),
        ("who,time,text\nAl,1,a\nBo,2,b\nAl,3,c\n", "who,time,text\nAl,1,a\nBo,2,b\n"),
    ],
)
def test_a_conversation_in_two_tables_is_kept_once(folder, capfd, first, second):
    assert pairs(folder({"a.csv": first, "a copy.csv": second})) == [("a", "b"), ("b", "c")]
    assert "another file has too" in capfd.readouterr().err


def test_a_dialogue_in_two_files_is_learnt_once_unless_their_splits_differ(tmp_path):
    def chats(*names):
        return lines(*({"messages": [name, "yes"]} for name in names))

    (tmp_path / "in").mkdir()
    for name, content in {"train 1": chats("a", "a", "b"), "train 2": chats("b", "c"), "valid": chats("b")}.items():
        (tmp_path / "in" / name).write_text(content)
    prepare({"train": DialogueFiles([tmp_path / "in"])}, tmp_path / "corpus", MIN_SIZE + 20)
    replies = Corpus(tmp_path / "corpus").replies
    assert (len(replies["train"]), len(replies["valid"])) == (4, 1)


def write_chat(folder, name, count=5):
    """Writes an iOS export, as a zip in `folder`/in, and gives its unpacked _chat.txt."""
    (folder / name).mkdir(exist_ok=True)
    chat = folder / name / "_chat.txt"
    chat.write_text("".join(f"[04/03/2024, 09:0{n}:00] {('Me', name)[n % 2]}: {name} {n}\n" for n in range(count)))
    shutil.make_archive(folder / "in" / name, "zip", folder / name)
    return chat


def test_an_unpacked_chat_stands_only_for_its_own_zip(tmp_path):
    write_chat(tmp_path, "Al")
    shutil.copy(write_chat(tmp_path, "Bo"), tmp_path / "in")
    texts = [message.text for message in DialogueFiles([tmp_path / "in"])]
    assert sorted(texts) == [f"{name} {number}" for name in ("Al", "Bo") for number in range(5)]


def test_a_zip_beside_another_version_of_its_chat_is_refused(tmp_path):
    shutil.copy(write_chat(tmp_path, "Al", 5), tmp_path / "in")
    write_chat(tmp_path, "Al", 7)
    with pytest.raises(UserError, match="two versions of one file"):
        DialogueFiles([tmp_path / "in"])


def test_an_edit_on_instagram_takes_its_messages_place(folder):
    said = [
        (0, "Al", "See you at sx"),
        (5, "Al", "Bring the map"),
        (10, "Bo", "See you at ten?"),
        (20, "Al", "See you at six (edited)"),
        (30, "Al", "See you at six! (edited)"),
        (2000, "Al", "Bring the maps (edited)"),
    ]
    messages = [{"sender_name": who, "timestamp_ms": 1000 * time, "content": text} for time, who, text in said[::-1]]
    texts = [message.text for message in folder({"m.json": {"participants": [{"name": "Al"}], "messages": messages}})]
    assert texts == ["See you at six!", "Bring the map", "See you at ten?", "Bring the maps"]
