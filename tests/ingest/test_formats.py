"""What each format means."""

import io
import json
import subprocess
import sys
from importlib import import_module
from inspect import signature
from types import SimpleNamespace

import pyarrow as pa
import pytest
from pyarrow import parquet
from trees import lines

from fixtures import ROOT, knover_tokenizer, reference_json
from megaplato.errors import UserError
from megaplato.ingest.conditions import Condition
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.formats import RECORD_FORMATS, TEXT_FORMATS
from megaplato.ingest.formats.contract import RecordFormat, TextFormat
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance


def tree(messages):
    """Each message's text, with its parent's."""
    texts = {(message.thread, message.id): message.text for message in messages}
    return {message.text: texts.get((message.thread, message.parent)) for message in messages}


def test_pushshift_across_files_in_any_order(tmp_path):
    def comment(id_, parent, body, author="[deleted]"):
        return {"id": id_, "link_id": "t3_a", "parent_id": parent, "body": body, "author": author, "subreddit": "s"}

    (tmp_path / "1").write_text(lines(comment("b", "t1_a", "x &gt; y\r\nz"), comment("c", "t1_b", "[removed]")))
    (tmp_path / "2").write_text(lines(comment("a", "t3_a", "first"), {"id": "a", "title": "T", "selftext": "body"}))
    messages = list(DialogueFiles([tmp_path]))
    assert tree(messages) == {"x > y\nz": "first", "": "x > y\nz", "first": "T\nbody", "T\nbody": None}
    assert len({message.speaker for message in messages}) == 4 and messages[0].forum == "s"


def test_convokit(read):
    records = [{"id": "r", "reply-to": None, "text": "a"}, {"id": "c", "reply-to": "r", "text": "b"}]
    assert tree(read(lines(*(r | {"conversation_id": "r", "speaker": "u"} for r in records)))) == {"a": None, "b": "a"}


def test_oasst(read):
    def node(text, *replies, **more):
        return {"message_id": text, "text": text, "role": "assistant", "replies": replies, **more}

    messages = read(lines({"message_tree_id": "t", "prompt": node("q", node("a", node("f")), node("b", deleted=True))}))
    assert tree(messages) == {"q": None, "a": "q", "f": "a", "b": "q"}
    assert [message.target for message in messages] == [True, True, True, False]


def test_openai(read, capfd):
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {}}]},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "count"}]},
        {"role": "tool", "content": "42"},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "Nice", "weight": 0},
        {"role": "assistant", "content": [{"type": "text", "value": "Bye"}]},
    ]
    assert [(m.speaker, m.text, m.knowledge, m.target) for m in read(lines({"messages": turns}))] == [
        ("user", "Look", (), True),
        ("assistant", "", ("Be brief.",), True),
        ("tool", "42", (), False),
        ("assistant", "Nice", ("Be brief.",), False),
        ("assistant", "Bye", ("Be brief.",), True),
    ]
    errors = capfd.readouterr().err
    assert "1 part(s) of messages are not text" in errors and "1 turn(s) have no text" in errors
    assert read(lines({"messages": turns, "label": False}))[-1].thumb is False
    assert tree(read(lines({"messages": [turns[1], turns[-1], turns[-1]]}), merge_turns=True))["Bye\nBye"] == "Look"


def test_sharegpt_in_an_array_or_inside_an_object(read):
    chat = {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"}
    messages = read(json.dumps([chat, chat], indent=1))
    assert [(m.speaker, m.knowledge) for m in messages[:2]] == [("human", ()), ("gpt", ("s",))]
    assert messages == read(lines(chat, chat)) == read(json.dumps({"version": 1, "items": [chat, chat]}))


def test_kdconv(read):
    fact = {"name": "长城", "attrname": "位置", "attrvalue": "北京"}
    messages = read(
        json.dumps([{"name": "长城", "messages": [{"message": "在哪"}, {"message": "北京", "attrs": [fact]}]}])
    )
    assert [(m.speaker, m.knowledge) for m in messages] == [("A", ()), ("B", ("长城 位置 北京",))]


def test_molweni(read):
    edus = [{"speaker": speaker, "text": text} for speaker, text in zip("xyzx", "abcd", strict=True)]
    messages = read(json.dumps([{"edus": edus, "relations": [{"x": 0, "y": 1}, {"x": 0, "y": 2}]}]))
    assert tree(messages) == {"a": None, "b": "a", "c": "a", "d": None}


def test_persona_chat_reads_the_same_in_its_three_forms(read):
    parlai = read("1 your persona: i ski.\n2 __SILENCE__\thi\t\tno|hi\n3 hey\tbye\n")
    assert [(m.speaker, m.text, m.knowledge) for m in parlai] == [
        ("you", "hi", ("i ski.",)),
        ("partner", "hey", ()),
        ("you", "bye", ("i ski.",)),
    ]
    assert parlai == read(json.dumps([{"persona": ["i ski."], "dialogue": [["__SILENCE__", "hi"], ["hey", "bye"]]}]))
    last = {"history": ["__SILENCE__", "hi", "hey"], "candidates": ["no", "bye"]}
    assert parlai == read(json.dumps([{"personality": ["i ski."], "utterances": [{}, last]}]))
    both = read("1 partner's persona: i row.\n2 a\tb\n1 c\td\n")
    assert [m.knowledge for m in both] == [("i row.",), (), (), ()] and both[2].parent is None


def test_lccc(read):
    assert (
        tree(read("我 是 V I P 用 户\t你 好 啊 朋 友\n今 天 下 雨 了\t带 伞 了 没 有\n"))["你好啊朋友"] == "我是VIP用户"
    )
    messages = read(json.dumps({"valid": [["你 好", "再 见"]], "train": [["今 天", "明 天"]]}))
    assert [(m.text, m.split) for m in messages[1:3]] == [("再见", "valid"), ("今天", "train")]


def test_knovers_tokenized_and_numerical_forms(read):
    tokenizer, records = knover_tokenizer(), reference_json("xl/expected.json")["records"]
    del records[2]  # its knowledge is cut inside a word
    keys = "token_ids", "type_ids", "pos_ids", "role_ids"
    content = "".join(";".join(" ".join(map(str, record[key])) for key in keys) + "\n" for record in records)
    messages = read(content, tokenizer=tokenizer)
    expected = [id_ for record in records for id_ in record["token_ids"] if id_ not in (1, 2)]
    texts = [text for m in messages for text in (*m.knowledge, m.text)]
    assert [id_ for ids in tokenizer.encode(texts) for id_ in ids] == expected
    assert [m.role for m in messages[2:6]] == [2, 0, 1, 0]
    with pytest.raises(UserError, match="--tokenizer MODEL"):
        read(content)
    assert read("src\ttgt\n▁So up ▁? [SEP] ▁No\t▁Ye s ▁sir\n") == read("src\ttgt\nSoup ? [SEP] No\tYes sir\n")


def test_lists_folders_and_globs(tmp_path, capfd, read):
    (tmp_path / "in [1]").mkdir()
    files = [tmp_path / "in [1]" / name for name in ("a.txt", "b.txt")]
    for file in files:
        file.write_text(f"{file.name} __eou__ reply __eou__\n")
    (tmp_path / "in [1]/README").write_text("About these files.\n")
    expected = list(DialogueFiles(files))
    assert read(f"{files[0]}\nin [1]/b.txt\n") == expected
    assert (
        list(DialogueFiles([tmp_path / "in [1]", files[0]])) == list(DialogueFiles([tmp_path / "**/?.txt"])) == expected
    )
    assert "1 file(s) in folders hold no dialogue" in capfd.readouterr().err
    with pytest.raises(UserError, match="line 2: this is a list of files, and there is no file gone"):
        read(f"{files[0]}\ngone\n")


def test_a_table_with_parents_finds_its_threads(read):
    messages = read("tweet_id,author_id,text,in_response_to_tweet_id\n3,a,c,2.0\n2,b,,1.0\n1,a,NA,\n4,b,null,99\n")
    assert tree(messages) == {"c": "", "": "NA", "NA": None, "null": None}
    assert [message.thread for message in messages] == ["1", "1", "1", "4"]


@pytest.mark.parametrize(
    "times",
    [
        (3, 1, 20),
        ("2024-03-01T10:00:00Z", "2024-03-01T11:00:00+02:00", "2024-03-01 10:30"),
        ("02/03/2024 9:00", "13/02/2024 9:00", "01/04/2024 9:00"),
        ("Jan 5 2024 9:00 PST", "Jan 5 2024 11:00 EST", "Jan 5 2024 18:00 UTC"),
        ("1/2/2024 1:00 PM", "1/2/2024 2:00 AM", "1/2/2024 3:00 PM"),
        ("Wed Oct 11 06:55:44 +0000 2017", "Tue Oct 10 06:55:44 +0000 2017", "Fri Oct 13 06:55:44 +0000 2017"),
    ],
)
def test_messages_follow_by_time(read, times):
    rows = "".join(f"7;{time};{text}\n8;{time};other {text}\n" for time, text in zip(times, "bac", strict=True))
    assert {"a": None, "b": "a", "c": "b"}.items() <= tree(read("Chat ID;Sent at;Message\n" + rows)).items()


def test_an_ambiguous_date_is_not_guessed(read):
    content = "chat,date,text\n1,01/02/2024,a\n1,02/01/2024,b\n"
    with pytest.raises(UserError, match="could begin with the day, the month"):
        read(content)
    assert tree(read(content, time_format="%d/%m/%Y")) == {"b": None, "a": "b"}
    assert tree(read(content, columns={"time": ""})) == {"a": None, "b": "a"}


def test_merging_and_choosing_targets(read):
    content = (
        "ticket,who,kind,said\n1,Ann,customer,a\n1,Ann,customer,\n1,Ann,customer,b\n1,Bot 7,agent,c\n1,Ann,customer,d\n"
    )
    options = {"columns": {"text": "SAID"}, "merge_turns": True}
    assert tree(read(content, **options)) == {"": "a\nb", "a\nb": None, "c": "a\nb", "d": "c"}
    for choice in {"target_speaker": r"^Bot \d"}, {"target_if": (Condition.parse("Kind=Agent"),)}:
        assert [message.text for message in read(content, **options, **choice) if message.target] == ["c"]
    with pytest.raises(UserError, match="no column or key type"):
        read(content, **options, target_if=(Condition.parse("type=agent"),))


@pytest.mark.parametrize("content", ["dialog_id,text\n1,{0}1\n1,{0}2\n", "dialog_id,turn,text\n1,2,{0}2\n1,1,{0}1\n"])
def test_files_that_number_their_conversations_alike_do_not_continue_each_other(tmp_path, content):
    for name in "ab":
        (tmp_path / name).write_text(content.format(name))
    assert tree(list(DialogueFiles([tmp_path]))) == {"a1": None, "a2": "a1", "b1": None, "b2": "b1"}


def test_a_table_reads_the_same_as_csv_json_and_parquet(read):
    rows = [{"Context": ["a", "b, c"], "Response": "d", "label": 1}, {"Context": ["e"], "Response": "42", "label": 0}]
    parquet.write_table(pa.Table.from_pylist(rows), packed := io.BytesIO())
    messages = read(lines(*rows))
    assert [(m.text, m.thumb) for m in messages[1:]] == [("b, c", None), ("d", True), ("e", None), ("42", False)]
    assert messages == read(packed.getvalue()) == read("context,response,label\n\"['a', 'b, c']\",d,1\ne,42,0\n")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(
            {
                "participants": [{"name": "Ann"}],
                "messages": [{"sender_name": "x", "timestamp_ms": -n, "content": text} for n, text in enumerate("cba")],
            }
        ),
        lines({"dialog": ["a", "b"], "response": "c"}),
        lines({"history": [["a"]], "question": "b", "answer": "c"}),
        "context,response\n['a' 'b'],c\n",
        'prompt,response\n"[{""role"": ""user"", ""content"": ""a""}, {""content"": ""b""}]",c\n',
        "Context,Utterance,Label\na __eou__ __eot__ b __eou__ __eot__,c __eou__,1\n",
        "chat,id,author,text\n1,1,x,a\n1,2,y,b\n1,2,y,b\n1,3,x,c\n",
        "chat,created_at,turn,text\n1,2024-01-01,2,b\n1,2024-01-02,1,c\n1,2024-01-01,1,a\n",
        "Chat export,Message\nchat,who,text\n1,x,a\n1,y,b\n1,x,c\n",
        "A title\t\na __eou__ b\tc\t\n",
        json.dumps({"data": [["a", "b", "c"]], "labels": [["x", "y"]]}),
    ],
)
def test_shapes_that_were_once_misread(read, content):
    assert [*tree(read(content)).items()] == [("a", None), ("b", "a"), ("c", "b")]


def test_a_table_takes_system_prompts_as_a_chat_does(read):
    def said(messages):
        return [(m.speaker, m.text, m.knowledge, m.parent is None, m.target) for m in messages]

    turns = [("System", "Be brief."), ("system", "Be kind."), ("User", "a"), ("Assistant", "b"), ("User", "c")]
    chats = turns, turns[2:]
    rows = "".join(f"{number},{role},{text}\n" for number, chat in enumerate(chats) for role, text in chat)
    records = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats)
    assert said(read("conversation_id,role,content\n" + rows)) == said(read(lines(*records)))


def test_a_developer_who_opens_a_thread_keeps_their_turn(read):
    assert tree(read("chat,speaker,text\n1,developer,a\n1,tester,b\n")) == {"a": None, "b": "a"}


def test_a_file_with_no_chosen_speaker_is_named(read, capfd):
    read("question,answer\nWhen?,At noon.\n", target_speaker="agent")
    assert "1 file(s) have no message that --target-speaker" in capfd.readouterr().err
    read("chat,speaker,text\n1,agent,a\n1,client,b\n", target_speaker="agent")
    assert "have no message" not in capfd.readouterr().err


def test_who_speaks_and_what_is_merged(read, capfd):
    content = "chat,user_id,role,public,text\n1,7,user,1,a\n1,7,System,1,s\n1,7,assistant,0,b\n1,7,assistant,1,c\n"
    messages = read(content, merge_turns=True, target_if=(Condition.parse("public=true"),))
    assert [(m.speaker, m.target) for m in messages] == [
        ("user", True),
        ("system", False),
        ("assistant", False),
        ("assistant", True),
    ]
    read("chat,id,reply_to,text\n1,1,,a\n1,2,,b\n1,3,,c\n1,4,1,d\n")
    assert "--column quote=reply_to" in capfd.readouterr().err
    with pytest.raises(UserError, match="--column text=NAME"):
        read("Case,Note,Kind\n1,a,email\n1,b,comment\n1,c,email\n")


def test_times_in_nanoseconds(read):
    table = pa.table({"chat": [1, 1], "text": ["b", "a"], "sent_at": pa.array([10**9 + 1, 1], pa.timestamp("ns"))})
    parquet.write_table(table, packed := io.BytesIO())
    assert tree(read(packed.getvalue())) == {"a": None, "b": "a"}


CORPORA = ROOT.parent / "shared/corpora"
PUBLISHED = {
    "dailydialog/dialogues_test*": (1000, 7740),
    "personachat/valid_both*": (1000, 15_602),
    "personachat/En*": (1000, 13_632),
    "personachat/Zh*": (444, 6898),
    "kdconv": (900, 19_058),
    "lccc": (13_400, 29_104),
    "cped": (3749, 38_575),
    "reddit/RC*": (3452, 12_761),
    "convokit_reddit": (50, 1519),
    "molweni": (1000, 8816),
    "formats/oasst*": (25, 272),
    "formats/twitter*": (27, 93),  # 25 roots and 2 orphans
    "formats/sharegpt*": (54, 232),
    "formats/messages*": (50, 136),
    "formats/openai*": (5, 15),  # and 4 system prompts, which are knowledge
}


@pytest.mark.skipif(not CORPORA.exists(), reason="their licences keep these corpora out of the repository")
@pytest.mark.parametrize("name", PUBLISHED)
def test_real_corpora_have_their_published_sizes(name):
    messages = list(DialogueFiles([CORPORA / name]))
    assert (len({message.thread for message in messages}), len(messages)) == PUBLISHED[name]


@pytest.mark.parametrize("name", [*RECORD_FORMATS, *TEXT_FORMATS])
def test_each_registered_module_keeps_the_contract(name):
    contract = RecordFormat if name in RECORD_FORMATS else TextFormat
    for function in "recognises", "read":
        defined = getattr(import_module(f"megaplato.ingest.formats.{name}"), function)
        assert ["self", *signature(defined).parameters] == [*signature(getattr(contract, function)).parameters]


def test_a_format_takes_one_module_and_one_line(read, monkeypatch):
    def parse(record):
        return [utterance(text, record) for text in record.value["volley"].split("/")]

    module = SimpleNamespace(
        recognises=lambda record: record.has("volley"),
        read=lambda file, records: threads_of_dialogues(file.each(records, parse)),
    )
    monkeypatch.setitem(sys.modules, "megaplato.ingest.formats.volleys", module)
    monkeypatch.setitem(RECORD_FORMATS, "volleys", ("volleys",))
    for content in lines({"volley": "a/b"}), "number,volley\n1,a/b\n":
        assert tree(read(content)) == {"a": None, "b": "a"}


def test_the_formats_names_need_no_slow_import():
    script = "import sys, megaplato.cli; print(*{'torch', 'numpy', 'duckdb', 'pyarrow', 'hydra'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split() == []
