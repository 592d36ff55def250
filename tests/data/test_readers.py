import bz2
import gzip
import json
import lzma

import pytest

from fixtures import REFERENCE, ROOT
from megaplato.data.readers import read_messages
from megaplato.errors import UserError

ROOT_LINE = '{"thread": "t", "id": 1, "parent": null, "speaker": "Ana", "text": "Café? 你好"}\n'
SAMPLES = {
    "native": ROOT_LINE
    + '{"thread": "t", "id": "2", "parent": 1.0, "text": "a\\nb\u2028c", "knowledge": ["k"], "role": 3}\n',
    "dialogues": "Café ? __eou__ 你好 。 __eou__ Bye . __eou__\nOne __eou__ Two __eou__\n",
    "pairs": "Café\t你好\nCafé __eou__ 你好\tBye\nNew\tTopic\n",
    "knover": 'src\ttgt\tknowledge\nCafé\x011 [SEP] "你好"\x012\tBye\x010\tk1 [SEP] k2\nOne\tTwo\t\n',
}
SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzipped utf-32": lambda text: gzip.compress(text.encode("utf-32")),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
    "no last line end": lambda text: text[:-1].encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_messages([tmp_path / "file"], **options))

    return read


def test_native(read):
    root, reply = read(SAMPLES["native"])
    assert (root.id, root.parent, root.speaker, root.text, root.target) == ("1", None, "Ana", "Café? 你好", True)
    assert (reply.parent, reply.speaker, reply.text, reply.knowledge, reply.role) == (
        "1",
        None,
        "a\nb\u2028c",
        ("k",),
        3,
    )


def test_a_dialogue_a_line(read):
    messages = read(SAMPLES["dialogues"])
    assert [(m.text, m.speaker, m.parent) for m in messages[:3]] == [
        ("Café ?", "A", None),
        ("你好 。", "B", "1"),
        ("Bye .", "A", "2"),
    ]
    assert len(messages) == 5 and len({m.thread for m in messages}) == 2 and all(m.target for m in messages)


def test_rows_that_repeat_the_dialogue_so_far_are_one_thread(read):
    messages = read(SAMPLES["pairs"])
    assert [(m.text, m.target) for m in messages] == [
        ("Café", False),
        ("你好", True),
        ("Bye", True),
        ("New", False),
        ("Topic", True),
    ]
    assert [m.thread == messages[0].thread for m in messages] == [True, True, True, False, False]


def test_such_rows_keep_their_own_roles(read):
    messages = read("src\ttgt\na\x011\tb\x010\na\x010 [SEP] b\x011\tc\x010\n")
    assert [(m.text, m.role, m.parent) for m in messages] == [
        ("a", 1, None),
        ("b", 0, "1"),
        ("a", 0, None),
        ("b", 1, "3"),
        ("c", 0, "4"),
    ]
    assert len({m.thread for m in messages}) == 1


def test_knover(read):
    assert [(m.text, m.role, m.target, m.knowledge) for m in read(SAMPLES["knover"])] == [
        ("Café", 1, False, ()),
        ('"你好"', 2, False, ()),
        ("Bye", 0, True, ("k1", "k2")),
        ("One", None, False, ()),
        ("Two", None, True, ()),
    ]


def test_a_false_pair_is_not_a_target(read):
    assert [m.target for m in read("SRC\tTgt\tlabel\na\tb\t0\nc\td\t1\n")] == [False, False, False, True]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_how_a_file_was_saved_does_not_matter(read, sample, saved_as):
    assert read(SAVED_AS[saved_as](SAMPLES[sample])) == read(SAMPLES[sample])


def test_a_named_encoding(read):
    assert read(SAMPLES["knover"].encode("gb18030"), encoding="gb18030") == read(SAMPLES["knover"])


@pytest.mark.parametrize("sample", SAMPLES)
def test_converting_loses_nothing(read, command, tmp_path, sample):
    messages = read(SAMPLES[sample])
    code, output, _ = command("convert", tmp_path / "file")
    assert code == 0 and read(output) == messages


def test_convert_prints_no_terminal_codes(read, command, tmp_path):
    text = "\x1b[2J \x9b2J \u202e"
    read(json.dumps({"thread": 1, "id": 1, "parent": None, "text": text}))
    _, output, _ = command("convert", tmp_path / "file")
    assert output.isascii() and "\x1b" not in output and json.loads(output)["text"] == text


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is empty"),
        ("3 2 3 4\n1 2\n", "line 1: this is no dialogue format"),
        (ROOT_LINE + '{"thread": \n', "line 2: this is not JSON"),
        (ROOT_LINE + "[1]\n", "line 2: each line must be one JSON object"),
        (ROOT_LINE + "[" * 100_000, "line 2"),
        ('{"messages": []}', "line 1: the message has no thread, id, parent, text"),
        (ROOT_LINE.replace('"Café? 你好"', "null"), "text must be a string"),
        (ROOT_LINE.replace("Café", "\\ud83d"), "half of a character"),
        (ROOT_LINE.replace('"speaker"', '"role"'), "role must be a whole number"),
        (ROOT_LINE.replace('"speaker"', '"target"'), "target must be true or false"),
        (ROOT_LINE.replace('"speaker"', '"knowledge"'), "knowledge must be a list"),
        (ROOT_LINE.replace('"speaker"', '"text"'), "text is given twice"),
        ("a __eou__ b __eou__\nplain\n", "line 2: there is no __eou__"),
        ("a __eou__ b\tc\nd\te\nf\tg\th\n", "line 3: this line has 3"),
        ("src\ttgt\na\tb\tc\n", "line 2: this line has 3"),
        ("src\treply\na\tb\n", "no column tgt"),
        ("src\ttgt\na\x01x\tb\n", "role suffix must be a whole number"),
        ("src\ttgt\na\x011 [SEP] b\tc\n", "all or none"),
        ("src\ttgt\na\tb\ncafé\tb\n".encode("cp1252"), "line 3: this is not utf-8 text"),
        ("src\ttgt\na\tb\n".encode("utf-16-le"), "--encoding"),
        ("src\ttgt\n", "nothing after this header"),
        ("src\ttgt\na\tb [SEP] c\n", "one utterance"),
        ('"src","tgt"\n"a","b"\n', "with tabs between its names and no quotes"),
        ("a\tb\nc\td\n", "add a first line"),
        ("a __eou__ b\tc\t1\nd\te\t0\n", "column 3 is not dialogue"),
        ("a __eou__ b\tc\t\nd\te\t\n", "column 3 is not dialogue"),
        ("Context\tResponse\na __eou__ b\tc\n", "looks like a header"),
        (gzip.compress(SAMPLES["dialogues"].encode() * 500)[:-30], "cannot be read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_is_named(read, content, complaint):
    with pytest.raises(UserError, match=complaint):
        read(content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [('src\ttgt\n"a ""b"" c"\td\n', "added quotes"), ("a __eou__ __eot__ b __eou__\n", "'__eot__' means nothing")],
)
def test_what_may_be_misread_gets_a_warning(command, tmp_path, content, warning):
    (tmp_path / "file").write_text(content)
    code, _, errors = command("convert", tmp_path / "file")
    assert code == 0 and warning in errors


def test_a_mistake_is_one_message(command):
    assert command("convert", REFERENCE / "none") == (
        1,
        "",
        f"error: {REFERENCE / 'none'} cannot be read: No such file or directory.\n",
    )


DAILYDIALOG = ROOT.parent / "shared/corpora/dailydialog/dialogues_test.txt.gz"


@pytest.mark.skipif(not DAILYDIALOG.exists(), reason="DailyDialog's licence keeps it out of the repository")
def test_dailydialog_has_its_published_size():
    messages = list(read_messages([DAILYDIALOG]))
    assert (len({message.thread for message in messages}), len(messages)) == (1000, 7740)
