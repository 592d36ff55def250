"""One speaker's messages in a row are one turn, with a line for each."""

import json

import pytest
from trees import pairs, threads

from megaplato.data.corpus import Corpus
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.options import ReadOptions


def whatsapp(*said):
    """Each message is its speaker and its text, after any number of minutes since nine o'clock."""
    timed = (each if len(each) == 3 else (0, *each) for each in said)
    return "".join(f"2024/03/13, {9 + at // 60:02}:{at % 60:02} - {who}: {text}\n" for at, who, text in timed)


@pytest.fixture
def prepared(command, tmp_path):
    """The texts of the replies in the corpus of a file with this content."""

    def prepared(content, *options):
        (tmp_path / "chat").write_text(content)
        code, _, errors = command("prepare", tmp_path / "chat", "--out", tmp_path / "corpus", *options)
        assert code == 0, errors
        corpus = Corpus(tmp_path / "corpus")
        return [corpus.text_turn(int(node)).text for node in corpus.replies["train"]]

    return prepared


def test_prepare_merges_a_log_and_convert_shows_it_as_it_is(prepared, command, tmp_path):
    log = whatsapp(("Al", "dinner?"), ("Bo", "omg yes"), ("Bo", "六点见"))
    assert prepared(log, "--no-merge-turns") == ["omg yes", "六点见"]
    assert prepared(log) == ["omg yes\n六点见"]
    assert len(command("convert", tmp_path / "chat")[1].splitlines()) == 3
    assert prepared(command("convert", tmp_path / "chat", "--merge-turns")[1]) == ["omg yes\n六点见"]


@pytest.mark.parametrize("merge_turns", [None, True])
def test_a_pause_ends_a_burst(read, merge_turns):
    log = whatsapp((0, "Al", "a"), (15, "Al", "b"), (30, "Al", "c"), (46, "Al", "d"))
    assert threads(read(log, merge_turns=merge_turns)) == [["a\nb\nc", "d"]]


def test_release_232cdf5_joined_with_spaces_whatever_the_pause(read):
    log = whatsapp((0, "Al", "a"), (200, "Al", "b"))
    assert threads(read(log, merge_turns=True, merges_with_spaces=True)) == [["a b"]]


@pytest.mark.parametrize(
    ("content", "by_default", "on_request"),
    [
        ("Al: a\nAl: b\nBo: c\n", ["a\nb", "c"], ["a\nb", "c"]),
        ("chat,time,who,text\n1,1700000000,Al,a\n1,1700000060,Al,b\n1,1700009000,Al,c\n", ["a\nb", "c"], ["a\nb\nc"]),
        ("chat,who,text\n1,Al,a\n1,Al,b\n", ["a", "b"], ["a\nb"]),
        ("chat,id,parent,who,text\n1,1,,Al,a\n1,2,1,Al,b\n", ["a", "b"], ["a", "b"]),
        (json.dumps({"messages": [{"role": "user", "content": text} for text in "ab"]}), ["a", "b"], ["a\nb"]),
    ],
)
def test_only_logs_are_merged_by_default(read, content, by_default, on_request):
    assert threads(read(content, merge_turns=None)) == [by_default]
    assert threads(read(content, merge_turns=True)) == [on_request]


def test_a_quote_of_a_middle_message_answers_the_whole_burst(read):
    said = [
        ("Al", "a", None),
        ("Al", "b", None),
        ("Al", "c", None),
        ("Cy", "d", None),
        ("Bo", "e", 2),
        ("Bo", "f", None),
    ]
    messages = [
        {"id": n, "type": "message", "date_unixtime": "1", "from": who, "text": text, "reply_to_message_id": to}
        for n, (who, text, to) in enumerate(said, 1)
    ]
    assert pairs(read(json.dumps({"messages": messages}), merge_turns=None)) == [("a\nb\nc", "d"), ("a\nb\nc", "e\nf")]


def test_a_reply_to_write_sees_the_burst_before_it_and_nothing_later(tmp_path):
    rows = [("Al", "a"), ("Al", "b"), ("Bo", ""), ("Al", "c")]
    (tmp_path / "log").write_text("time,who,text\n" + "".join(f"1700000000,{who},{text}\n" for who, text in rows))
    burst, blank, later = DialogueFiles([tmp_path / "log"], ReadOptions(needs_replies=False)).linked()
    assert (burst.text, blank.parent, later.text) == ("a\nb", burst.id, "c")


@pytest.mark.parametrize("more", [(), ("--no-redact",)])
def test_cleaning_takes_only_the_bad_lines_out_of_a_burst(prepared, more):
    good = "that place is shut", "write to bo@example.org about it"
    burst = good[0], "see https://example.com", "so very " * 60, good[1]
    log = whatsapp(("Al", "shall we meet"), *(("Bo", text) for text in burst), ("Al", "www.a.com"), ("Al", "www.b.com"))
    last = good[1] if more else "write to [email] about it"
    assert prepared(log, "--clean", "reddit", "--rule", "max_pieces=30", *more) == [f"{good[0]}\n{last}"]


@pytest.mark.parametrize(
    ("asking", "answering"),
    [
        (["whats the wifi password"], ["one sec", "sunflower", "all lower case"]),
        (["whats the wifi", "mine is so slow " * 20], ["hang on " * 10, "Tiger2345"]),
        (["hi"], ["the password is", "sunflower", "see you"]),
        (["wifi密码是多少", "急"], ["等一下", "sunflower"]),
    ],
)
def test_merging_hides_no_password_from_redaction(prepared, asking, answering):
    log = whatsapp(*(("Al", text) for text in asking), *(("Bo", text) for text in answering))
    apart = prepared(log, "--no-merge-turns")[-len(answering) :]
    assert "[password]" in apart and prepared(log) == ["\n".join(apart)]
