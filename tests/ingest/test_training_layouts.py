"""Other forms of the training and plain-text layouts, and the remedies that messages offer."""

import csv
import io
import json
import re
import shlex

import pytest
from trees import lines, pairs, threads

from fixtures import ROOT
from megaplato.errors import UserError
from megaplato.ingest.files import DialogueFiles

Q, A, Q2, A2 = "Is it far?", "Not very.", "Can we walk?", "Yes, easily."
CHAT = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate((Q, A, Q2, A2))]
WORSE = [{"role": "assistant", "content": "Dunno."}]


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        lines({"prompt": CHAT[:3], "completion": CHAT[3:]}),
        lines({"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": WORSE}),
        lines({"prompt": CHAT[:3], "chosen": CHAT, "rejected": WORSE}),
        lines({"chosen_messages": CHAT, "rejected_messages": WORSE}),
        lines({"conversations": CHAT[:3], "chosen": CHAT[3], "rejected": WORSE[0]}),
        lines({"prompt": f"\n\nHuman: {Q}\n\nAssistant: {A}\n\nHuman: {Q2}\n\nAssistant:", "chosen": f" {A2}"}),
        lines({"conversation": [{"system": "Be brief.", "input": Q, "output": A}, {"input": Q2, "output": A2}]}),
        lines(
            {"text": f"<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n{Q} [/INST] {A} </s><s>[INST] {Q2} [/INST] {A2} </s>"}
        ),
        lines({"text": "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in CHAT)}),
        lines({"text": f"Human: {Q}\nAssistant: {A}\nHuman: {Q2}\nAssistant: {A2}"}),
        lines(
            {
                "text": "".join(
                    f"<|start_header_id|>{each['role']}<|end_header_id|>{each['content']}<|eot_id|>" for each in CHAT
                )
            }
        ),
        lines({"id": "1", "data": [Q, A, Q2, A2]}),
        f"Ann (00:01): {Q}\n(They stop.)\nBo (00:05): {A}\nAnn (00:09): {Q2}\nBo (00:12): {A2}\n",
        f"Ann:\n{Q}\n\nBo:\n{A}\n\nAnn:\n{Q2}\n\nBo:\n{A2}\n",
        lines({"id": "1", "dialogue": f"Ann Lee: {Q}\r\nBo: {A}\r\nAnn Lee: {Q2}\r\nBo: {A2}"}),
        json.dumps({"PMUL1.json": {"goal": {"taxi": {}}, "log": [{"text": each["content"]} for each in CHAT]}}),
        table(["fname", "dialogue", "topic"], ["d0", f"#P1#: {Q}\n#P2#: {A}\n#P1#: {Q2}\n#P2#: {A2}", "x"]),
        table(["messages"], [str(CHAT)]),
        table(["text"], [f"### Human: {Q}### Assistant: {A}### Human: {Q2}### Assistant: {A2}"]),
        table(["dialog", "act"], [str([Q, A, Q2, A2]), "[1 2 1 2]"]),
        table(["response", "context", "context/0", "context/1", "context/2"], [A2, Q2, A, Q, ""]),
        f"{Q} EOS {A} EOS {Q2}\t{A2}\n",
        f"t3_a,t1_b\t0.0 {Q} EOS 1.0 {A}\t1.0 {Q2}\nt3_a,t1_c\t0.0 {Q} EOS 1.0 {A} EOS 1.0 {Q2}\t1.0 {A2}\n",
        f"id:x\ttext:your persona: i walk.\\n{Q}\teval_labels:{A}|No.\ntext:{Q2}\tlabels:{A2}\n",
        f"A title\n\n[10:01] Ann: {Q}\n\n[10:02] Bo: {A}\n\n[10:03] Ann: {Q2}\n\n[10:04] Bo: {A2}\n",
        f"Conversation 1\n小满：{Q}\n阿禾：{A}\n小满：{Q2}\n阿禾：{A2}\n---\n",
        f"System: Be brief.\n**User:** {Q}\n**Assistant:**\n{A}\n**User:** {Q2}\n**Assistant:** {A2}\n",
        f"conversations:\n  - [{Q!r}, {A!r}, {Q2!r}, {A2!r}]\n",
        f"{Q}\t{A}\t{Q2}\t{A2}\t\n",
    ],
)
def test_one_conversation_in_many_layouts(read, capfd, content):
    assert pairs(read(content)) == [(Q, A), (A, Q2), (Q2, A2)]
    assert "warning" not in capfd.readouterr().err or content.startswith("A title")


@pytest.mark.parametrize(
    ("content", "learnt"),
    [
        (lines({"prompt": CHAT[:3], "completion": CHAT[3:]}), [A2]),
        (f"0.0 {Q} EOS 1.0 {A} EOS 0.0 {Q2}\t1.0 {A2}\n", [A, A2]),
        (lines({"messages": [CHAT[0], {"role": "ipython", "content": "7"}, CHAT[1]], "kto_tag": False}), [Q]),
        (lines({"question": Q, "chosen": A, "rejected": "Dunno."}), [A]),
        (lines({"goal": [], "knowledge": [["a", "b", "c"]], "history": [Q, A], "response": Q2}), [Q2]),
    ],
)
def test_which_turns_a_layout_learns(read, content, learnt):
    assert [message.text for message in read(content) if message.target and not message.is_bad] == learnt


def test_reference_texts_and_system_prompts_are_knowledge(read):
    for record in (
        {"instruction": Q, "context": "It is near.", "response": A},
        {"conversation": [{"system": "It is near.", "input": Q, "output": A}]},
    ):
        assert [message.knowledge for message in read(lines(record))] == [(), ("It is near.",)]


def test_empathetic_dialogues_has_no_quoting_and_a_ninth_cell(read):
    header = "conv_id,utterance_idx,context,prompt,speaker_idx,utterance,selfeval,tags\n"
    rows = 'h,1,sad,"Oh,4,"Oh_comma_ no,5|5,\nh,2,sad,"Oh,9,"Why" is that,5|5,,other|replies\n'
    assert pairs(read(header + rows)) == [('"Oh, no', '"Why" is that')]


def test_an_assistants_headings_and_rules_are_part_of_its_answer(read):
    answer = "Sure.\n\nStep 1: Mix.\n\n---\n\nNote: it is hot."
    assert pairs(read(f"User: {Q}\nAssistant: {answer}\nUser: {Q2}\n")) == [(Q, answer), (answer, Q2)]


def test_a_readme_or_a_contact_card_in_a_folder_is_no_transcript(folder):
    card = "BEGIN:VCARD\nFN:Al\nTEL:+1\nEND:VCARD\n"
    files = {"README.txt": "User: hi\nAssistant: yo\n", "team.vcf": card * 3, "chat.txt": f"User: {Q}\nAssistant: {A}"}
    assert pairs(folder(files)) == [(Q, A)]


def rows(*more, **shared):
    """Two messages, each with its own further keys."""
    return [
        {"speaker": who, "text": text} | own | shared
        for who, text, own in zip("xy", (Q, A), more or ({}, {}), strict=True)
    ]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"id": 7, "body": "A ticket", "messages": rows({"time": 1}, {"time": 2})}),
        json.dumps({"conversations": [{"question": Q, "answer": A}, {"question": Q2, "answer": ""}]}),
        json.dumps({"personal_information": {}, "messages": CHAT[:2]}),
        lines(*rows(type="message", ts="2024-03-04T10:00:00")),
        lines(*rows({"id": "a", "from": "x"}, {"id": "b", "from": "y"}, type="message", date=1700000000)),
        lines(*rows({"message_id": 1}, {"message_id": 2}, replies=[])),
        lines(*rows(log=[{"text": "delivered"}])),
        lines(*rows(conversation='["earlier", "turns"]', chat_id=1)),
        lines(*rows(answer="a note", chat_id=1)),
        f"prompt,assistant,chosen\n{Q},{A},1\n",
        f'context,response,note\n{Q},{A},"pasted:\n04/03/24, 09:00 - Al: a\n04/03/24, 09:01 - Bo: b"\n',
        f"chat,time,text\n1,25.3.2024 10.06.10,{A}\n1,25.3.2024 10.05.30,{Q}\n",
    ],
)
def test_no_specific_format_takes_over_an_ordinary_file(read, content):
    assert pairs(read(content)) == [(Q, A)]


def test_a_few_pairs_are_not_taken_for_dialogpts(read):
    for pair in ("Is the Canon EOS good?", "It is fine."), ("How much is left?", "0.5 litres or so."):
        assert pairs(read("\t".join(pair))) == [pair]


def test_texts_that_yaml_and_conv_could_mangle(read):
    assert threads(read("conversations:\n- - no\n  - 3.10\n  - Yes: two\n")) == [["no", "3.10", "Yes: two"]]
    assert threads(read("E\nM 你/叫/什/么\nM 小/豆\n")) == [["你叫什么", "小豆"]]
    assert threads(read("E\nM 三分之一\nM 1/3\n")) == [["三分之一", "1/3"]]


def test_either_half_of_cornell_reads_both(read):
    halves = sorted((ROOT / "tests/exports/cornell").iterdir())
    assert list(DialogueFiles(halves[:1])) == list(DialogueFiles(halves[1:])) == list(DialogueFiles(halves))
    with pytest.raises(UserError, match="half of a Cornell corpus"):
        read(halves[0].read_text())


@pytest.mark.parametrize("name", ["LICENSE", "Makefile", "Dockerfile", "pyproject.toml", "docs/data.md", "README.md"])
def test_prose_and_code_are_no_dialogue(read, name):
    with pytest.raises(UserError, match="no dialogue format"):
        read((ROOT / name).read_text())


@pytest.mark.parametrize(
    "content",
    [
        "name: tiny\nlayers: 2\nheads: 4\n",
        "1\n00:00:01,000 --> 00:00:02,000\nHello.\n\n2\n00:00:03,000 --> 00:00:04,000\nHi.\n",
        "2024-01-02 21:00:00 小满\n在吗\n\n2024-01-02 21:00:09 阿禾\n在\n",
        "good film\tquite good\nnot my kind\tquite bad\nloved it\tquite good\nso so\tquite good\n",
        json.dumps({"first": ["a b", "c d"], "second": ["e f", "g h"]}),
    ],
)
def test_what_only_looks_like_dialogue_is_refused(read, content):
    with pytest.raises(UserError, match="no dialogue format"):
        read(content)


@pytest.mark.parametrize("column", ["reply", "bot", "target"])
def test_a_count_or_a_flag_beside_a_text_is_no_response(read, column):
    assert pairs(read(f"chat,speaker,text,{column}\n1,al,{Q},false\n1,bo,{A},true\n")) == [(Q, A)]


TWO_WAYS = f"chat,user,message,response\n1,al,{Q},{A}\n1,al,{Q2},Yes\n"
WITH_A_COMMENT = f"question,answer,comment\n{Q},{A},good\n{Q2},Yes,short\n"
TOPICAL = f"conv_id,speaker,context,utterance\n1,al,travel,{Q}\n1,bo,travel,{A}\n"
THREE_COLUMNS = f"{Q}\t{A}\t{Q2}\nIs it late?\tNot yet.\tThen stay.\n"
UNCLEAR_DATES = f"chat,date,text\n1,02/01/2024 09:00,{Q}\n1,01/02/2024 09:00,{A}\n"


@pytest.mark.parametrize(
    ("content", "offered", "expected"),
    [
        (TWO_WAYS, "--column text=message", [(Q, Q2)]),
        (TWO_WAYS, "--column context=message --column response=response", [(Q, A), (Q2, "Yes")]),
        (WITH_A_COMMENT, "--column text=comment", [("good", "short")]),
        (WITH_A_COMMENT, "--column context=question --column response=answer", [(Q, A), (Q2, "Yes")]),
        (TOPICAL, "--column text=utterance", [(Q, A)]),
        (TOPICAL, "--column context=context --column response=utterance", [("travel", Q), ("travel", A)]),
        (lines({"text": Q}, {"text": A}), "--column thread=", [(Q, A)]),
        (f"nr,text\n1,{Q}\n2,x\n1,{A}\n", "--column thread=NAME/nr", [(Q, A)]),
        (f"who,nr,text\nal,1,{Q}\nal,2,x\nbo,1,{A}\n", "--column thread=NAME/nr", [(Q, A)]),
        (f"who,time,text\nal,0,x\nal,9000,{Q}\nbo,9001,{A}\n", "--session-gap MINUTES/60", [(Q, A)]),
        (f"nr,said\n1,{Q}\n1,{A}\n", "--column text=NAME/said", [(Q, A)]),
        (f"x,y\n{Q},{A}\n", "--column context=NAME/x --column response=NAME/y", [(Q, A)]),
        (lines({"x": Q, "y": A}), "--column context=NAME/x --column response=NAME/y", [(Q, A)]),
        (f"chat,text,body\n1,{Q},x\n1,{A},y\n", "--column text=NAME/text", [(Q, A)]),
        (f"nr,parent,text\n1,,{Q}\n2,1,{A}\n", "--column id=NAME/nr", [(Q, A)]),
        (f"id,speaker,text\n1,al,{Q}\n1,bo,{A}\n2,al,x\n", "--column thread=NAME/id", [(Q, A)]),
        (f"chat,id,reply_to,text\n1,1,,{Q}\n1,2,,{A}\n", "--column parent=", [(Q, A)]),
        (THREE_COLUMNS, "--format pairs", [(A, Q2), ("Not yet.", "Then stay.")]),
        (THREE_COLUMNS, "--format tabbed", [(Q, A), (A, Q2), ("Is it late?", "Not yet."), ("Not yet.", "Then stay.")]),
        (f"{Q}\n{A}\n", "--format lines", [(Q, A)]),
        (f"al: {Q}\nbo: {A}\n", "--format transcript", [(Q, A)]),
        (UNCLEAR_DATES, "--time-format '%d/%m/%Y %H:%M'", [(Q, A)]),
        (UNCLEAR_DATES, "--column time=", [(Q, A)]),
        (f"chat,time,text\n1,,{Q}\n1,5,{A}\n", "--column time=", [(Q, A)]),
        (f"context,response\n{Q},{A}\nbroken\n", "--skip-malformed", [(Q, A)]),
    ],
)
def test_each_remedy_that_is_offered_gives_the_right_result(command, read, tmp_path, content, offered, expected):
    """In `offered`, NAME/x means that the message says NAME, and the user types x."""
    (tmp_path / "given").write_text(content)
    _, _, errors = command("convert", tmp_path / "given")
    words = shlex.split(offered)
    assert all(re.sub(r"(NAME|MINUTES)/.*", r"\1", word) in errors for word in words), errors
    typed = [re.sub("(NAME|MINUTES)/", "", word) for word in words]
    code, output, errors = command("convert", tmp_path / "given", *typed)
    if "no speakers either" in errors:  # the texts are found, and that raises the next question
        code, output, errors = command("convert", tmp_path / "given", *typed, "--column", "thread=")
    assert code == 0 and pairs(read(output)) == expected, errors


def test_gemini_with_a_system_prompt_thoughts_calls_and_files(read):
    def turn(role, *parts):
        return {"role": role, "parts": list(parts)}

    for result_role in "user", "function":
        contents = [
            turn("user", {"fileData": {"fileUri": "gs://a"}}, {"text": "Rain?"}),
            turn("model", {"text": "Look", "thought": True}, {"functionCall": {"name": "sky", "args": {"at": 1}}}),
            turn(result_role, {"functionResponse": {"name": "sky", "response": {"wet": True}}}),
            turn("model", {"text": "Yes."}),
        ]
        tools = [{"functionDeclarations": [{"name": "sky", "parameters": {"type": "object"}}]}]
        record = {"system_instruction": {"parts": [{"text": "Be brief."}]}, "contents": contents, "tools": tools}
        question, call, result, answer = read(lines(record))
        assert (question.text, call.extras.reasoning, call.extras.calls[0][:2]) == (
            "Rain?",
            "Look",
            ("sky", '{"at": 1}'),
        )
        assert (result.text, result.extras.result_of.name, result.target) == ('{"wet": true}', "sky", False)
        assert (answer.text, answer.knowledge) == ("Yes.", ("Be brief.",)) and '"name": "sky"' in answer.tools[0]


def test_gemmas_template_with_several_turns_and_no_opening_token(read):
    text = "".join(f"<start_of_turn>{role}\n{role} {n}<end_of_turn>\n" for n in (1, 2) for role in ("user", "model"))
    assert threads(read(lines({"text": f"{text}<eos>"}))) == [["user 1", "model 1", "user 2", "model 2"]]


def test_turns_that_are_a_speaker_and_a_text(read):
    turns = [["agent", "Hi"], ["customer", "A refund"], ["action", "Account has been pulled up"], ["agent", "Done"]]
    named = [["Al", "Hi"], ["Bo", "A refund"], ["Al", "Done"]]
    abcd = {"train": [{"convo_id": 1, "scenario": {}, "original": turns, "delexed": [{"text": "hi"}]}]}
    for saved in abcd, [{"dialogue": turns}], [{"dialogue": named}], turns, [turns]:
        assert threads(read(json.dumps(saved))) == [["Hi", "A refund", "Done"]]
    asked = [["Hi", "Hello"], ["Hi", "Hey"], ["Bye", "See you"]]
    assert pairs(read(json.dumps(asked))) == list(map(tuple, asked))


@pytest.mark.parametrize(
    "saved", ["question,context,answer\nq,k,a\n", lines({"context": "k", "question": "q", "answer": "a"})]
)
def test_the_context_beside_a_question_is_a_text_to_answer_from(read, saved):
    assert [(each.text, each.knowledge) for each in read(saved)] == [("q", ()), ("a", ("k",))]


def test_pairs_in_which_one_prompt_has_several_answers(read):
    for prompt, answers in (
        ("how are you", ("fine thanks", "not bad", "so so")),
        ("你吃了吗", ("吃过了你呢", "还没有吃呢", "正在吃饭呢")),
    ):
        assert pairs(read("".join(f"{prompt}\t{answer}\n" for answer in answers))) == [
            (prompt, each) for each in answers
        ]


def test_open_webui_with_a_retry_reasoning_and_a_tool(read):
    thought = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> It&#x27;s 2\n> surely\n</details>\n'
    )
    call = '<details type="tool_calls" id="c" name="add" arguments="&quot;{\\&quot;a\\&quot;: 1}&quot;" '
    call += 'result="&quot;2&quot;">\n<summary>Tool Executed</summary>\n</details>\n'
    said = {
        "1": (None, "user", "1+1?"),
        "2": ("1", "assistant", f"{thought}{call}Two."),
        "3": ("1", "assistant", "Three."),
        "4": (None, "user", "In my file?"),
    }
    messages = {id_: dict(zip(("parentId", "role", "content"), each, strict=True)) for id_, each in said.items()}
    messages["5"] = {"parentId": "4", "role": "assistant", "content": "On page 2.", "sources": [{"document": ["x"]}]}
    chat = {"params": {"system": "Count."}, "history": {"currentId": "2", "messages": messages}}
    _, retried, unanswered, calling, result, answer = read(json.dumps([{"id": "c", "chat": chat}]))
    assert (calling.extras.reasoning, calling.extras.calls[0][:2]) == ("It's 2\nsurely", ("add", '{"a": 1}'))
    assert (result.text, answer.text, answer.knowledge, answer.rejected) == ("2", "Two.", ("Count.",), False)
    assert (retried.text, retried.rejected, unanswered.text) == ("Three.", True, "In my file?")
