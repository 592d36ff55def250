"""Long logs: silences, cleaning, files whose ids restart, and whose replies are learnt."""

import json
import re
import shlex

import pytest
from trees import lines, pairs, threads

from megaplato.data.corpus import Corpus
from megaplato.errors import UserError


def whatsapp(*said):
    """Each message is its day in March, its speaker and its text."""
    return "".join(f"2024/03/{day:02}, 09:00 - {speaker}: {text}\n" for day, speaker, text in said)


def samples(folder):
    corpus = Corpus(folder)
    walks = (corpus.path_to_root(reply) for replies in corpus.replies.values() for reply in replies)
    return sorted([corpus.tokenizer.decode(turn.token_ids) for turn in walk][::-1] for walk in walks)


def test_the_gap_can_be_changed_or_switched_off(read):
    log = whatsapp((1, "Al", "a"), (2, "Bo", "b"), (9, "Al", "c"))
    assert threads(read(log)) == [["a"], ["b"], ["c"]]
    assert threads(read(log, session_gap=1440)) == [["a", "b"], ["c"]]
    assert threads(read(log, session_gap=0)) == [["a", "b", "c"]]
    with pytest.raises(UserError, match="--session-gap takes"):
        read(log, session_gap=-1)


@pytest.mark.parametrize("ticks", [1, 1000, 10**9])
def test_a_table_is_cut_only_on_request(read, ticks):
    rows = (f"1,{(1_700_000_000 + second) * ticks},{text}\n" for second, text in [(0, "a"), (1800, "b"), (90_000, "c")])
    table = "chat,timestamp,text\n" + "".join(rows)
    assert threads(read(table)) == [["a", "b", "c"]]
    assert threads(read(table, session_gap=30)) == [["a", "b"], ["c"]]


def test_a_gap_that_cannot_be_applied_is_not_ignored_in_silence(read, capfd):
    assert threads(read("chat,text\n1,a\n1,b\n", session_gap=30)) == [["a", "b"]]
    assert "--session-gap does not cut them" in capfd.readouterr().err
    with pytest.raises(UserError, match="could begin with the day"):
        read("chat,date,text\n1,01/02/2024 23:59,a\n1,02/02/2024 00:01,b\n", session_gap=30)


def test_merging_stops_at_a_silence_and_keeps_quotes(read):
    log = whatsapp((1, "Al", "a"), (1, "Al", "b"), (2, "Al", "c"))
    assert threads(read(log, merge_turns=True)) == [["a\nb"], ["c"]]
    said = [("Al", "a", None), ("Al", "b", None), ("Bo", "c", None), ("Bo", "d", 2)]
    messages = [
        {"id": n, "type": "message", "date_unixtime": "1", "from": who, "text": text, "reply_to_message_id": to}
        for n, (who, text, to) in enumerate(said, 1)
    ]
    assert pairs(read(json.dumps({"messages": messages}), merge_turns=True)) == [("a\nb", "c"), ("a\nb", "d")]


def test_a_long_chat_has_a_validation_split(command, tmp_path):
    log = whatsapp(*((day, name, f"{name} on day {day}") for day in range(1, 29) for name in ("Al", "Bo")))
    (tmp_path / "chat").write_text(log)
    code, output, errors = command("prepare", tmp_path / "chat", "--out", tmp_path / "corpus")
    assert code == 0 and "valid: " in output and "warning" not in errors
    assert samples(tmp_path / "corpus") == sorted([f"Al on day {day}", f"Bo on day {day}"] for day in range(1, 29))


@pytest.mark.parametrize("is_converted", [False, True])
def test_cleaning_a_log_drops_only_the_bad_message(command, tmp_path, is_converted):
    texts = ["shall we meet today", "yes after lunch", "see https://example.com", "that place is shut", "what a pity"]
    (file := tmp_path / "chat").write_text(whatsapp(*((1, "AB"[n % 2], text) for n, text in enumerate(texts))))
    if is_converted:
        file.write_text(command("convert", file)[1])
    assert command("prepare", file, "--clean", "reddit", "--out", tmp_path / "corpus")[0] == 0
    assert samples(tmp_path / "corpus") == [texts[:2], texts[3:]]


@pytest.mark.parametrize(
    "content",
    [
        "chat,text\n0,{0}1\n0,{0}2\n",
        "chat,id,time,text\n0,0,1,{0}1\n0,1,2,{0}2\n",
        "chat,id,parent,text\n0,0,,{0}1\n0,1,0,{0}2\n",
        "id,parent,text\n0,,{0}1\n1,0,{0}2\n",
        '{{"thread": 0, "id": 0, "parent": null, "text": "{0}1"}}\n'
        '{{"thread": 0, "id": 1, "parent": 0, "text": "{0}2"}}',
    ],
)
def test_files_whose_ids_restart_stay_apart(folder, command, tmp_path, content):
    expected = [[f"{name}1", f"{name}2"] for name in "abc"]
    assert threads(folder({name: content.format(name) for name in "abc"})) == expected
    assert command("prepare", tmp_path / "folder", "--out", tmp_path / "corpus")[0] == 0
    assert samples(tmp_path / "corpus") == expected


def test_shards_and_overlapping_exports_stay_together(folder):
    rows = [{"chat": 1, "id": n, "time": n, "text": f"text {n}"} for n in range(9)]
    messages = folder({"a": lines(*rows[:4]), "b": lines(*rows[2:6]), "c": lines(*rows[6:])})
    assert threads(messages) == [[row["text"] for row in rows]]


def test_an_edit_or_a_deletion_does_not_part_two_exports(folder):
    said = [{"id": n, "type": "message", "date_unixtime": "1", "from": "Al", "text": f"text {n}"} for n in range(9)]
    edited = [each | {"text": "edited"} if each["id"] == 4 else each for each in said]
    messages = folder({"a": {"id": 1, "messages": said[:7]}, "b": {"id": 1, "messages": edited}})
    assert threads(messages) == [[each["text"] for each in said]]
    native = [
        {"thread": "t", "id": n, "parent": n - 1, "text": text} for n, text in [(1, "a"), (1, "[deleted]"), (2, "b")]
    ]
    assert {each.thread for each in folder({"a": lines(native[0]), "b": lines(*native[1:])})} == {"t"}


@pytest.mark.parametrize("name", ["Al", "+1 (555) 01", "Jo's $HOME `x` .*"])
def test_the_report_offers_an_option_that_learns_one_speaker(command, tmp_path, name):
    speakers = ["Bo", name, f"{name}x", name, name]
    (tmp_path / "chat").write_text(whatsapp(*((1, speaker, f"text {n}") for n, speaker in enumerate(speakers))))
    arguments = "prepare", tmp_path / "chat", "--no-merge-turns", "--out", tmp_path / "corpus"
    _, output, _ = command(*arguments)
    assert f"Training on 4 replies, by {name} 75%, {name}x 25%." in output
    _, output, _ = command(*arguments, *shlex.split(re.search(r"give (--target-speaker .*)\.$", output)[1]))
    assert f"Training on 3 replies, by {name} 100%." in output and "--target-speaker" not in output
