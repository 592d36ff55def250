"""The options and columns that choose which replies are learnt."""

import json

import pytest

from megaplato.errors import UserError


@pytest.fixture
def convert(tmp_path, command):
    def convert(content, *options):
        (tmp_path / "file").write_text(content)
        code, output, errors = command("convert", tmp_path / "file", *options)
        assert code == 0, errors
        return [json.loads(line) for line in output.splitlines()], errors

    return convert


def targets(messages):
    return [message["text"] for message in messages if message.get("target", True) and message.get("thumb", True)]


@pytest.mark.parametrize(("wanted", "chosen"), [("15", "bc"), ("1.05", "a"), ("15.0", "bc"), ("true", "e")])
def test_target_if_compares_whole_values(convert, wanted, chosen):
    content = "chat,text,score\n1,a,1.05\n1,b,15\n1,c,15.00\n1,d,1.005\n1,e,1.0\n"
    assert targets(convert(content, "--target-if", f"score={wanted}")[0]) == list(chosen)


RATED = 'chat,text,rating,score\n1,a,up,10\n1,b,Down,5.0\n1,c,,"4,5"\n1,d,so-so,\n1,e,up,-1e1\n'


@pytest.mark.parametrize(
    ("conditions", "chosen"),
    [
        (["rating!=down"], "acde"),
        (['rating != "down"'], "acde"),
        (["rating==up"], "ae"),
        (["rating!="], "abde"),
        (["score>=5"], "ab"),
        (["score>5"], "a"),
        (["score<5"], "ce"),
        (["score <= 5"], "bce"),
        (["score=4.50"], "c"),
        (["score!=5"], "acde"),
        (["rating!=down", "rating!=so-so", "score>0"], "ac"),
    ],
)
def test_target_if_makes_each_comparison(convert, conditions, chosen):
    messages, _ = convert(RATED, "--column=rating=", *(f"--target-if={condition}" for condition in conditions))
    assert targets(messages) == list(chosen)


@pytest.mark.parametrize(
    ("condition", "complaint"),
    [
        *((text, "one of = != <") for text in ("score", "!rating=down", "rating~=down", "rating！=down", "=5")),
        *((text, "not one comparison") for text in ("score=>5", "rating<>down", "rating=!down", "rating!=down,bad")),
        ("rating=up and score>3", "Repeat the option"),
        ("rating<good", "< compares numbers"),
        ("score>1,000", "> compares numbers"),
        ("rating>3", 'line 2: rating is compared with a number, but here it is "up"'),
    ],
)
def test_a_doubtful_condition_is_refused(command, tmp_path, condition, complaint):
    (tmp_path / "file").write_text(RATED)
    code, output, errors = command("convert", tmp_path / "file", "--target-if", condition)
    assert code == 1 and not output and complaint in errors


def test_a_value_to_leave_out_that_never_occurs_is_named(convert):
    assert "no rating of 'donw' to leave out" in convert(RATED, "--target-if", "rating!=donw")[1]


def test_a_fraction_is_no_role(read):
    with pytest.raises(UserError, match="role suffix must be a whole number"):
        read("src\ttgt\na\x011.05\tb\x010\n")


@pytest.mark.parametrize(("header", "field"), [("context,response,label", "label"), ("chat,text,target", "target")])
def test_rows_that_a_column_keeps_from_being_learnt_are_counted(convert, header, field):
    content = f"{header}\nq,a,0\nq,b,1\nq,c,0\n"
    messages, errors = convert(content)
    assert targets(messages) == ["b"] and "2 row(s)" in errors and f"--column {field}=" in errors
    messages, errors = convert(content, "--column", f"{field}=")
    assert targets(messages) == ["a", "b", "c"] and "row(s)" not in errors
    assert targets(convert(content, "--target-if", f"{field}=0")[0]) == ["a", "c"]


def test_every_field_of_a_table_can_be_named(convert):
    content = "q,more,a,ok\nAdd,1 and 2,3,no\n"
    (question, answer), _ = convert(content, "--column", "input=more", "--column", "label=ok")
    assert question["text"] == "Add\n1 and 2" and answer["thumb"] is False
    content = "chat,day,time,seat,board,text\n1,2024-01-02,09:00,1,tea,b\n1,2024-01-01,10:00,2,tea,a\n"
    named = "--column", "date=day", "--column", "role=seat", "--column", "forum=board"
    for more in [], ["--column", "time="]:
        messages, _ = convert(content, *named, *more)
        assert [(each["text"], each["role"], each["forum"]) for each in messages] == [("a", 2, "tea"), ("b", 1, "tea")]


@pytest.mark.parametrize(
    "content",
    [
        "chat,text,Inbound,other\n1,a,true,x\n",
        "context,response,Inbound,other\na,b,true,x\n",
        json.dumps({"messages": ["a", "b"], "Inbound": True, "other": 1}),
        json.dumps({"thread": 1, "id": 1, "parent": None, "text": "a", "Inbound": True, "other": 1}),
    ],
)
def test_the_column_of_target_if_is_not_called_unused(convert, content):
    _, errors = convert(content, "--target-if", "inbound=true")
    assert "other" in errors and "Inbound" not in errors
