"""A file that could be read in two ways stops the command, which names the option that settles it."""

import json

import pytest
from trees import lines, pairs, threads

from megaplato.errors import UserError

MANY_ROWS = "".join(f"{('Al', 'Bo')[number % 2]},x,text {number}\n" for number in range(1200))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Peer,sender,text\nx,Al,a\nx,Bo,b\ny,Al,c\ny,Bo,d\n", "its column Peer"),
        ("Nr,sender,text\n1,Al,a\n,Bo,b\n2,Al,c\n,Bo,d\n,Al,e\n", "its column Nr"),
        (f"sender,Peer,text\n{MANY_ROWS}Al,y,last\n", r"its column Peer .*line 1202"),
        ("sender,text\nAl,a\nBo,b\nCy,c\n", "more than two speakers"),
        ("role,text\nuser,a\nassistant,b\nuser,c\n", 'the speaker "user"'),
        ("channel,author,text\nemail,customer,a\nemail,agent,b\n", 'the speaker "customer"'),
        ("turn,text\n1,a\n2,b\n1,c\n", "its turn comes again"),
        ("time,text\n1,a\n2,b\n", "no speakers"),
        (json.dumps({"comments": [{"author": name, "text": name} for name in ("Al", "Bo", "Cy")]}), "more than two"),
    ],
    ids=lambda value: value[:24],
)
def test_a_table_that_may_hold_several_conversations(read, content, cause):
    with pytest.raises(UserError, match=f"{cause}.*--column thread=NAME"):
        read(content)
    assert len(threads(read(content, columns={"thread": ""}))) == 1


@pytest.mark.parametrize(
    "content",
    [
        "sender,address,length,text\nAl,al@example.com,1,a\nBo,bo@example.com,2,b\nAl,al@example.com,3,c\n",
        "turn,text\n2,b\n1,a\n3,c\n",
        "conversation_uuid,text\nu,a\nv,other\nu,b\nu,c\n",
        json.dumps({"messages": [{"role": "user", "content": text, "time": ord(text)} for text in "cab"]}),
    ],
)
def test_a_table_that_is_plainly_one_conversation_needs_no_option(read, capfd, content):
    assert pairs(read(content)) == [("a", "b"), ("b", "c")]
    assert "warning" not in capfd.readouterr().err


def test_a_doubtful_table_in_a_folder_is_not_passed_over(folder):
    with pytest.raises(UserError, match="more than two speakers"):
        folder({"a.jsonl": lines({"messages": ["a", "b"]}), "b.csv": "sender,text\nAl,a\nBo,b\nCy,c\n"})


@pytest.mark.parametrize("label", ["\thappy", "\tOrdinary Life\tno emotion", ",travel", "\t开心"])
def test_worded_labels_after_a_dialogue_are_not_learnt(read, label):
    content = "".join(f"Q{number} ? __eou__ A{number} . __eou__{label}\n" for number in range(2))
    assert pairs(read(content)) == [("Q0 ?", "A0 ."), ("Q1 ?", "A1 .")]


def test_a_reply_after_a_dialogue_is_learnt(read):
    assert pairs(read("Hi . __eou__ Yes ? __eou__\tIt is me .\n"))[-1] == ("Yes ?", "It is me .")


@pytest.mark.parametrize(
    ("content", "cause", "format_", "last"),
    [
        ("a __eou__ b __eou__\thappy\nc __eou__ d __eou__\tsad\n", "follows the last", "eou", ("c", "d")),
        ("a __eou__ b __eou__\tyes\nc __eou__ d __eou__\tno\n", "follows the last", "pairs", ("d", "no")),
        ("a __eou__ b\thappy\nc __eou__ d\tsad\n", "may hold labels", "pairs", ("d", "sad")),
        ("a __eou__ b __eou__\tc d __eou__\n", "part of the text", "pairs", ("b", "c d")),
        ("a __eou__ __eot__ b __eou__\n", "'__eot__' would become", "eou", ("a", "__eot__ b")),
        ("1,a __eou__ b __eou__\n", "seems to part columns", "eou", ("1,a", "b")),
        ("k __eou__ l\tHi there\tHello you\n", "three columns", "pairs", ("Hi there", "Hello you")),
        ("Frage\tAntwort\nWer?\tIch.\nWo?\tHier.\n", "may be a header", "pairs", ("Wo?", "Hier.")),
        ("Al: a\nBo: b\n" * 4 + "PS: c\n", "line 9: PS speaks only here", "transcript", ("b", "c")),
    ],
)
def test_lines_that_may_hold_more_than_dialogue(read, content, cause, format_, last):
    with pytest.raises(UserError, match=f"{cause}.*--format {format_}"):
        read(content)
    assert pairs(read(content, format=format_))[-1] == last


def test_in_a_cast_someone_may_have_one_line(read):
    assert read("Al: a\nBo: b\nCy: c\n" * 3 + "Waiter: d\n")[-1].speaker == "Waiter"


def test_verse_in_a_folder_is_not_taken_for_dialogue(folder):
    files = {"a.jsonl": lines({"messages": ["a", "b"]}), "b.txt": "Snow on the hill\nAll is still\n\nRain\nAgain\n"}
    with pytest.raises(UserError, match=r"b\.txt may be dialogue .*--format lines"):
        folder(files)
