"""How files are saved, and what is wrong with them."""

import bz2
import gzip
import json
import lzma

import pytest

from fixtures import REFERENCE
from megaplato.errors import UserError
from megaplato.ingest.containers.file import MAX_RECORD, zstd

ROOT_LINE = '{"thread": "t", "id": 1, "parent": null, "speaker": "Ana", "text": "Café? 你好"}\n'
SAMPLES = {
    "native": ROOT_LINE
    + '{"thread": "t", "id": "2", "parent": 1.0, "text": "a\\nb\u2028c", "knowledge": ["k"], "role": 3}\n',
    "dialogues": "Café ? __eou__ 你好 。 __eou__ Bye . __eou__\nOne __eou__ Two __eou__\n",
    "pairs": "Café\t你好\nCafé __eou__ 你好\tBye\nNew\tTopic\n",
    "table": 'chat,user,text\n1,Ana,"Café, ""你好""\nmore"\n1,Ben,NA\n',
    "array": '[\n{"messages": [{"role": "user", "content": "Café 你好"},\n{"role": "bot", "content": "b"}]}\n]\n',
    "knover": 'src\ttgt\tknowledge\nCafé\x011 [SEP] "你好"\x012\tBye\x010\tk1 [SEP] k2\nOne\tTwo\t\n',
}
SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd with a 2 GB window": lambda text: with_long_window(text.encode()),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be with no mark": lambda text: text.encode("utf-16-be"),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzipped utf-32": lambda text: gzip.compress(text.encode("utf-32")),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n").replace("\n \t\nmore", "\nmore")).encode(),
    "no last line end": lambda text: text[:-1].encode(),
}


def with_long_window(content):
    frame = bytearray((packer := zstd.ZstdCompressor()).compress(content) + packer.flush())
    frame[5] = (31 - 10) << 3  # the window descriptor
    return bytes(frame)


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


def test_a_false_pair_has_a_thumb_down(read):
    assert [m.thumb for m in read("SRC\tTgt\tlabel\na\tb\t0\nc\td\t1\n")] == [None, False, None, True]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_how_a_file_was_saved_does_not_matter(read, sample, saved_as):
    assert read(SAVED_AS[saved_as](SAMPLES[sample])) == read(SAMPLES[sample])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Zażółć gęślą jaźń, proszę"),
        ("cp1250", "Dobrý den, děkuji, mám se příliš dobře"),
        ("cp1251", "Привет, как дела"),
        ("cp1254", "Günaydın, nasılsın? Teşekkürler"),
        ("cp1252", "Perché il pacco è in ritardo? Arriverà lunedì"),
        ("cp1252", "It is £5 at the café"),
        ("koi8-r", "Привет, как дела"),
        ("cp949", "주문한 우산이 아직 안 왔어요"),
        ("big5", "今天天氣很好，我們一起去公園"),
        ("cp932", "こんにちは、元気ですか"),
    ],
)
def test_a_code_page_is_found_and_announced(read, capfd, encoding, text):
    content = f"src\ttgt\n{text}\t{text}\n"
    assert read(content.encode(encoding)) == read(content)
    assert text[:10] in capfd.readouterr().err
    assert read(content.encode(encoding), encoding=encoding) == read(content) and not capfd.readouterr().err


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_sample_reads_in_gb18030(read, sample):
    content = SAMPLES[sample].replace("你好", "你好，今天天气很好")
    assert read(content.encode("gb18030")) == read(content)


def test_a_stray_byte_in_utf8_is_named_by_its_line_and_garbles_no_other(read):
    clean = "src\ttgt\nUn thé\tVoici\n"
    damaged = clean.encode() + b"caf\xe9\tb\n"
    with pytest.raises(UserError, match="line 3: the byte 0xE9"):
        read(damaged)
    assert read(damaged, skip_malformed=True) == read(clean)


def test_a_doubtful_encoding_is_refused(read):
    with pytest.raises(UserError, match="Give --encoding"):
        read(b"src\ttgt\nok \xf8\tok\n")
    western = "src\ttgt\nLe café était déjà très froid\tDésolé, voilà\n".encode("cp1252")
    with pytest.raises(UserError, match="mixes UTF-8 with Windows-1252"):
        read(western + "Un thé glacé, s’il vous plait\tOui\n".encode())


def test_an_encoding_is_found_far_into_one_line(read):
    content = json.dumps([["a" * 400_000, "b"], ["今天天气很好", "我们出去玩吧"]], ensure_ascii=False)
    assert read(content.encode("gb18030")) == read(content)


def test_windows_1252_is_found_however_late_it_shows(read):
    content = "src\ttgt\n" + f"{'a' * 50_000}\tb\n" * 60 + "“Café” à côté\tit’s 5 €\n"
    assert read(content.encode("cp1252")) == read(content)


@pytest.mark.parametrize(
    "content",
    [
        'CHAT;User;Text\n1.0;Ana;"Café, ""你好""\nmore"\n;;\n1;Ben;NA\n',
        'Export of all chats,,\n\n"chat","user","text",\n1,Ana,"Café, ""你好""\nmore",\n1, Ben, NA,\n',
        'chat\tuser\ttext\n1\tAna\t"Café, ""你好""\nmore"\nchat\tuser\ttext\n1\tBen\tNA\n',
    ],
)
def test_what_spreadsheets_do_to_a_table(read, content):
    assert read(content) == read(SAMPLES["table"])


def test_a_name_or_number_that_is_typed_otherwise_is_the_same(read):
    assert read("chat,who,text\n12,Zoé,a\n１２,ZOE\u0301,b\n") == read("chat,who,text\n12,Zoé,a\n12,Zoé,b\n")


@pytest.mark.parametrize("labels", ["", '\t"1"\t"2 2"'])
def test_a_spreadsheets_quotes_around_a_dialogue_are_no_text(read, labels):
    assert read(f'"a, ""b"" __eou__ c __eou__"{labels}\n') == read('a, "b" __eou__ c __eou__\n')


def test_quotes_between_tabs_are_text_unless_a_spreadsheet_wrote_them(read):
    assert [m.text for m in read('src\ttgt\n"a ""b"" c"\td\n')] == ['a "b" c', "d"]
    assert [m.text for m in read('src\ttgt\n"a" b\t"c, d"\n"e\tf\n')] == ['"a" b', '"c, d"', '"e', "f"]


def test_an_array_that_is_larger_than_a_block(read):
    chats = [{"messages": [f"{number} é\n" * 300, "b"]} for number in range(1500)]
    messages = read(json.dumps(chats, indent=1))
    assert messages == read("\n".join(map(json.dumps, chats))) and messages[-1].source.endswith(f"line {6 * 1499 + 2}")


@pytest.mark.parametrize(
    ("sample", "broken"),
    [
        ("native", '{"id": \n'),
        ("native", '{"text": 3}\n'),
        ("table", '1,"Ana,open\n'),
        ("table", "1\n"),
        ("knover", "x\n"),
    ],
)
def test_a_malformed_record_is_skipped_and_counted_on_request(read, capfd, sample, broken):
    first, _, rest = SAMPLES[sample].partition("\n")
    with pytest.raises(UserError, match=r"line 2: .*--skip-malformed"):
        read(f"{first}\n{broken}{rest}")
    assert read(f"{first}\n{broken}{rest}", skip_malformed=True) == read(SAMPLES[sample])
    assert "1 malformed record(s) are skipped" in capfd.readouterr().err


@pytest.mark.parametrize("opening", [ROOT_LINE * 2 + '{"text": "', '[{"text": "'])
def test_a_huge_record_is_refused(read, opening):
    with pytest.raises(UserError, match="shorter than 16,000,000"):
        read(gzip.compress(opening.encode() + b"a" * (MAX_RECORD + 2**21), 1))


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
        (ROOT_LINE + '{"thread": \n', "line 2: this is not one whole JSON value"),
        (ROOT_LINE + "[1]\n", "line 2: each record must be an object"),
        (ROOT_LINE + "[" * 100_000, "line 2: JSON may nest at most 500 deep"),
        ("[" * 502 + "]" * 502, "nest at most 500"),
        ('[{"messages": ["a", "b"]},\n{"messages": ', "line 2: this is not JSON"),
        ('[{"messages": ["a", "b"]}\n{"messages": ["c", "d"]}]', "line 2: this is not JSON"),
        ('{"data": [{"a": 1,\n"a": 2}]}', "a is given twice"),
        ("id,parent,text\n1.19237E+17,,a\n", "a spreadsheet has rounded the id"),
        ("chat,text,message\n1,a,b\n", "could be in text or message"),
        ("nr,said\n1,a\n", "--column text=NAME"),
        ("id,parent,text\n1,,a\n1,,b\n", "line 3: the table already has another message with the id 1"),
        (b"PK\x03\x04", "cannot be read as a zip"),
        (zstd.compress(SAMPLES["dialogues"].encode() * 500)[:-3], "cannot be read"),
        ('{"messages": []}', "holds no records"),
        (ROOT_LINE.replace('"Café? 你好"', "null"), "text must be a string"),
        (ROOT_LINE.replace("Café", "\\ud83d"), "half of a character"),
        (ROOT_LINE.replace('"speaker"', '"role"'), "role must be a whole number"),
        (ROOT_LINE.replace('"speaker"', '"target"'), "target must be true or false"),
        (ROOT_LINE.replace('"speaker"', '"knowledge"'), "knowledge must be a list"),
        (ROOT_LINE.replace('"speaker"', '"text"'), "text is given twice"),
        ("a __eou__ b __eou__\nplain\n", "line 2: there is no __eou__"),
        ("a __eou__ b\tc\nd\te\nf\tg\th\n", "line 3: this line has 3"),
        ("src\ttgt\na\tb\tc\n", "line 2: this row has 3"),
        ("src\tsaid\na\tb\n", "--column response=NAME"),
        ("src\ttgt\na\x01x\tb\n", "role suffix must be a whole number"),
        ("src\ttgt\na\x011 [SEP] b\tc\n", "all or none"),
        (("src\ttgt\n" + "你好\tb\n" * 20).encode() + b"caf\xe9\tb\n", "line 22: the byte 0xE9 is not text here"),
        ("```csv\nchat,text\n1,a\n```\n", "line 1: this is a Markdown fence"),
        ('// saved today\n[["a", "b"]]\n', "delete the comments"),
        ("chat,text\n1,a\nNA,b\nNA,c\n", "line 3: chat is missing"),
        ("src\ttgt\n", "holds no records"),
        ("src\ttgt\na\tb [SEP] c\n", "one utterance"),
        ("a\tb\nc\td\n", "give --format pairs"),
        ("a __eou__ b\tc\t1\nd\te\t0\n", "column 3 is not dialogue"),
        ("chat,date,text\n1,23/12/31,a\n1,24/01/01,b\n", "or the year"),
        (gzip.compress(SAMPLES["dialogues"].encode() * 500, mtime=0)[:-30], "cannot be read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_is_named(read, content, complaint):
    with pytest.raises(UserError, match=complaint):
        read(content)


def test_a_mistake_is_one_message(command):
    assert command("convert", REFERENCE / "none") == (
        1,
        "",
        f"error: {REFERENCE / 'none'} cannot be read: No such file or directory.\n",
    )
