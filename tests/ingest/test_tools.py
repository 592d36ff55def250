"""Tools, calls, results and reasoning, from each layout to the corpus."""

import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet
from trees import lines

from fixtures import ROOT, TOKENIZER
from megaplato.data.corpus import Corpus, read_report
from megaplato.errors import UserError
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.prepare import CorpusRecipe, prepare_files
from megaplato.ingest.preparing.rules import CleaningRules
from megaplato.terminal import start_logging
from megaplato.text.message import Extras, ToolCall
from megaplato.text.tokenizers import load_tokenizer

TIDE = {
    "name": "tide",
    "description": "Tides.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
}
WIND = {
    "name": "wind",
    "description": "Wind.",
    "parameters": {"type": "object", "properties": {"day": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": each} for each in (TIDE, WIND)]
CALLS = [{"name": "tide", "arguments": {"port": "Cádiz"}}, {"name": "wind", "arguments": {"day": 2}}]
ASKED, THOUGHT, ANSWER = "Can we sail?", "I need both.", "Yes, at noon."


def user(text=ASKED):
    return {"role": "user", "content": text}


def assistant(text=ANSWER, **more):
    return {"role": "assistant", "content": text} | more


def calling(*calls, spell=json.dumps, **more):
    made = [{"id": each["name"][0], "function": each | {"arguments": spell(each["arguments"])}} for each in calls]
    return assistant(None, tool_calls=made) | more


def result(text, id_=None):
    return {"role": "tool", "content": text, "tool_call_id": id_}


def openai(spell=json.dumps, key="reasoning_content"):
    turns = [
        user(),
        calling(*CALLS, spell=spell, **{key: THOUGHT}),
        result("low", "t"),
        result("calm", "w"),
        assistant(),
    ]
    return {"messages": turns, "tools": TOOLS}


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


def tagged(tag, *values):
    return "\n".join(f"<{tag}>\n{value if isinstance(value, str) else json.dumps(value)}\n</{tag}>" for value in values)


def as_parquet(*records):
    sink = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(list(records)), sink)
    return sink.getvalue()


def said(messages):
    """Returns each message's text, its calls, the tool whose result it is, and whether it is a target."""
    return [
        (
            each.text,
            [{"name": call.name, "arguments": json.loads(call.arguments)} for call in each.extras.calls],
            each.extras.result_of and each.extras.result_of.name,
            each.target,
        )
        for each in messages
    ]


USES = [{"type": "tool_use", "id": each["name"][0], "name": each["name"], "input": each["arguments"]} for each in CALLS]
RESULTS = [
    {"type": "tool_result", "tool_use_id": "t", "content": "low"},
    {"type": "tool_result", "tool_use_id": "w", "content": [{"type": "text", "text": "calm"}]},
]
THINKING = {"type": "thinking", "thinking": THOUGHT}
HERMES = (
    f"Be brief. Your tools are within <tools></tools> tags.\n<tools>\n{json.dumps(TOOLS)}\n</tools>\n"
    "Put each call within <tool_call></tool_call> tags:\n<tool_call>\n{'name': <name>}\n</tool_call>"
)
# The same chat in each layout. Those whose names end in a plus have the thought.
LAYOUTS = {
    "openai+": lines(openai()),
    "arguments as objects+": lines(openai(dict, "thinking")),
    "arguments as Python prints them+": lines(openai(repr, "reasoning")),
    "parquet+": as_parquet(openai(dict)),
    "JSON that has passed through Arrow+": lines(*pa.Table.from_pylist([openai(dict)]).to_pylist()),
    "legacy functions": lines(
        {
            "functions": [TIDE, WIND],
            "messages": [
                user(),
                assistant(None, function_call=CALLS),
                {"role": "function", "name": "tide", "content": "low"},
                {"role": "function", "name": "wind", "content": "calm"},
                assistant(),
            ],
        }
    ),
    "llama-factory": lines(
        sharegpt(
            ("human", ASKED), ("function_call", json.dumps(CALLS)), ("observation", '["low", "calm"]'), ("gpt", ANSWER)
        )
        | {"tools": json.dumps([TIDE, WIND])}
    ),
    "ms-swift": lines(
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                user(),
                *({"role": "tool_call", "content": json.dumps(each)} for each in CALLS),
                *({"role": "tool_response", "content": each} for each in ("low", "calm")),
                assistant(),
            ],
        }
    ),
    "hermes": lines(
        sharegpt(
            ("system", HERMES),
            ("human", ASKED),
            ("gpt", tagged("tool_call", *CALLS)),
            ("tool", tagged("tool_response", {"name": "tide", "content": "low"}, "calm")),
            ("gpt", ANSWER),
        )
    ),
    "anthropic+": lines(
        {
            "tools": [
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in (TIDE, WIND)
            ],
            "messages": [user(), assistant([THINKING, *USES]), user(RESULTS), assistant()],
        }
    ),
    "responses+": lines(
        {
            "tools": [{"type": "function"} | each for each in (TIDE, WIND)],
            "messages": [
                user(),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
                *({"type": "function_call", "id": "fc", "call_id": each["name"]} | each for each in CALLS),
                {"type": "function_call_output", "call_id": "tide", "output": "low"},
                {"type": "function_call_output", "call_id": "wind", "output": "calm"},
                assistant(),
            ],
        }
    ),
}
EXPECTED = [
    (ASKED, [], None, True),
    ("", CALLS, None, True),
    ("low", [], "tide", False),
    ("calm", [], "wind", False),
    (ANSWER, [], None, True),
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_chat_and_converts_whole(read, name, capfd):
    messages = read(LAYOUTS[name])
    assert said(messages) == EXPECTED and "warning" not in capfd.readouterr().err
    _, call, *results, answer = messages
    assert call.speaker == answer.speaker in ("assistant", "gpt")
    assert [each.extras.result_of.id for each in results] == [each.id for each in call.extras.calls]
    assert call.extras.reasoning == (THOUGHT if name.endswith("+") else "")
    assert call.tools == answer.tools and list(map(json.loads, call.tools)) == TOOLS
    assert answer.knowledge == (("Be brief.",) if name == "hermes" else ())
    assert read("\n".join(message.to_json() for message in messages)) == messages


def test_a_completion_may_be_only_a_call(read):
    call = calling(CALLS[0])
    del call["content"]
    messages = read(lines({"prompt": [user()], "completion": [call], "tools": TOOLS}))
    assert said(messages) == [(ASKED, [], None, False), ("", CALLS[:1], None, True)] and len(messages[1].tools) == 2


def test_results_are_matched_by_id_and_merging_swallows_none(read):
    turns = [user(), assistant("Wait."), calling(*CALLS), result("", "w"), result("low", "t"), assistant(), assistant()]
    assert said(read(lines({"messages": turns}), merge_turns=True))[1:] == [
        ("Wait.", [], None, True),
        ("", CALLS, None, True),
        ("", [], "wind", False),
        ("low", [], "tide", False),
        (f"{ANSWER}\n{ANSWER}", [], None, True),
    ]


@pytest.mark.parametrize(
    ("turns", "kept", "note"),
    [
        ([calling(CALLS[0], spell=lambda _: '{"port": '), result("low")], 1, "arguments that are no JSON object"),
        ([calling(CALLS[0], spell=lambda _: '{"port": NaN}'), result("low")], 1, "arguments that are no JSON object"),
        ([calling(*CALLS), result("low", "t")], 3, "follow a call whose result is missing"),
        ([calling(CALLS[0]), result([{"type": "image", "source": {}}])], 2, "are not text"),
    ],
)
def test_nothing_is_learnt_after_a_call_or_a_result_that_is_lost(read, capfd, turns, kept, note):
    assert len(read(lines({"messages": [user(), *turns, assistant(), user(), assistant()]}))) == kept
    assert note in capfd.readouterr().err


def test_a_chat_about_tags_and_a_column_of_other_tools_stay_text(read):
    answer = f"<think>Easy.</think>Write this:\n{tagged('tool_call', CALLS[0])}"
    messages = read(lines({"messages": [user(), assistant(answer)], "tools": ["hammer"]}))
    assert (messages[1].text, messages[1].extras, messages[1].tools) == (answer, Extras(), ())


def test_claudes_export_has_a_round_of_calls_in_one_message(read):
    def message(id_, parent, sender, *blocks):
        times = {"created_at": f"2025-03-04T10:0{id_}:00Z", "parent_message_uuid": parent}
        return {"uuid": id_, "sender": sender, "text": "flat", "content": list(blocks)} | times

    asked, answer = ({"type": "text", "text": text} for text in (ASKED, ANSWER))
    lost = {"type": "tool_result", "content": [{"type": "knowledge", "title": "Tides"}]}
    chat = [
        message("1", "0", "human", asked),
        message("2", "1", "assistant", THINKING, *USES, *RESULTS, answer),
        message("3", "1", "assistant", USES[0], lost, answer),
    ]
    messages = read(lines({"chat_messages": chat}))
    assert said(messages) == [*EXPECTED[:-1], (ANSWER, [], None, False), ("", CALLS[:1], None, True)]
    assert messages[1].extras.reasoning == THOUGHT and messages[1].rejected  # and so is all of that retried answer
    assert [each.parent for each in messages] == [None, "1", "2", "3", "4", "1"]
    assert [json.loads(tool)["function"]["name"] for tool in messages[1].tools] == ["tide", "wind"]


def test_chatgpts_export_keeps_calls_and_thoughts_and_no_answer_whose_source_it_lacks(read):
    def node(parent, role, text, **more):
        content = {"content_type": "text", "parts": [text]}
        return {"parent": parent, "message": {"author": {"role": role}, "content": content} | more}

    mapping = {
        "1": node(None, "user", ASKED),
        "2": node("1", "assistant", "", content={"content_type": "thoughts", "thoughts": [{"content": THOUGHT}]}),
        "3": node("2", "assistant", "Wait."),
        "4": node("3", "assistant", "", content={"content_type": "code", "text": "tide()"}, recipient="python"),
        "5": node("4", "tool", "", content={"content_type": "execution_output", "text": "low"}),
        "6": node("5", "assistant", ANSWER),
        "7": node("4", "tool", ""),
        "8": node("7", "assistant", "Invented."),
        "9": node("1", "assistant", "Invented. \ue200cite\ue202turn0search1\ue201"),
    }
    messages = read(lines({"mapping": mapping, "current_node": "6"}))
    assert said(messages)[1:] == [
        ("Wait.", [{"name": "python", "arguments": {"input": "tide()"}}], None, True),
        ("low", [], "python", False),
        (ANSWER, [], None, True),
    ]
    assert [each.extras.reasoning for each in messages] == ["", THOUGHT, "", ""]


@pytest.fixture(scope="module")
def with_tools():
    """A tokenizer whose template holds tools and reasoning."""
    return load_tokenizer(ROOT / "tests/stored/3/tool-corpus")


@pytest.fixture
def prepare(tmp_path):
    def prepare(chats, tokenizer, **recipe):
        start_logging()
        (tmp_path / "chats.jsonl").write_text(lines(*chats))
        paths = {"train": [tmp_path / "chats.jsonl"]}
        prepare_files(paths, tmp_path / "corpus", None, CorpusRecipe(ReadOptions(tokenizer=tokenizer), **recipe))
        return Corpus(tmp_path / "corpus", bytes_to_check=0)

    return prepare


CODE, POLICY = "    return x\n\n    # done", "\nRules:\n\n  - be brief \n"
CODING = [
    {"messages": [{"role": "system", "content": POLICY}, user(" Go on. "), assistant(f"\n{CODE}\n")]},
    {"system": POLICY, "prompt": "Go on.", "response": CODE},
]


@pytest.mark.parametrize("chat", CODING)
def test_indentation_and_system_prompts_are_exact_under_a_template(prepare, with_tools, chat):
    corpus = prepare([chat], with_tools)
    assert [corpus.text_turn(node).text for node in (0, 1)] == ["Go on.", CODE]
    assert corpus.knowledge_texts(1) == (POLICY,) and not corpus.has_tool_calls


def test_a_corpus_keeps_the_chat_and_cleaning_leaves_calls_and_results_alone(prepare, with_tools):
    thinking = {"messages": [user("Is it far?"), assistant("<think>\nIt is near.\n</think>\nNot at all.")]}
    rude = {"messages": [user("And now?"), calling({"name": "tide", "arguments": {"port": "so\nbleak"}})]}
    rules = CleaningRules(words=("bleak",), min_letters=0.6)
    corpus = prepare([openai(), thinking, rude, openai()], with_tools, rules=rules, valid_share=1e-9)
    turns = [corpus.text_turn(node) for node in range(5)]
    assert [turn.text for turn in turns] == [text for text, *_ in EXPECTED]
    assert turns[1].extras == Extras(
        THOUGHT, (ToolCall("tide", '{"port": "Cádiz"}', "t"), ToolCall("wind", '{"day": 2}', "w"))
    )
    assert turns[3].extras == Extras(result_of=ToolCall("wind", id="w"))
    assert corpus.tools(1) == corpus.tools(4) == tuple(map(json.dumps, TOOLS)) and corpus.tools(0) == ()
    assert (corpus.folder / "records.bin").read_text().count("Tides.") == 1 and corpus.has_tool_calls
    report = read_report(corpus.folder)
    assert report["dropped_by_rule"] == {"words": 1} and report["threads_by_speakers"] == {"1": 1, "2": 3}
    assert not report["truncation"]


def test_the_report_counts_calls_and_reasoning_and_overlap_compares_calls_without_their_ids(tmp_path, with_tools):
    def chat(port, id_):
        call = assistant(None, tool_calls=[{"id": id_, "name": "tide", "arguments": {"port": port}}])
        return {"messages": [user(), call]}

    thoughts = [{"messages": [user(), assistant(f"<think>{text}</think>No.")]} for text in ("\n\n", "Hm.")]
    (tmp_path / "a").write_text(lines(openai(), chat("Hull", "1"), *thoughts))
    (tmp_path / "b").write_text(lines(chat("Hull", "2"), chat("Leith", "1")))
    paths = {"train": [tmp_path / "a"], "valid": [tmp_path / "b"]}
    prepare_files(paths, tmp_path / "corpus", None, CorpusRecipe(ReadOptions(tokenizer=with_tools)))
    report = read_report(tmp_path / "corpus")
    assert (report["tool_calls"], report["replies_with_reasoning"]) == (3, 2)
    assert report["overlap"] == {"valid": {"samples": 2, "also_in_training": 1}}


@pytest.mark.parametrize("has_template", [False, True])
def test_without_a_place_for_tools_nothing_that_depends_on_one_is_learnt(prepare, capfd, has_template):
    tokenizer = load_tokenizer(ROOT / "tests/stored/2/chat-model") if has_template else TOKENIZER
    chat = openai()
    chat["messages"][:0] = user("Hi"), assistant("soup", reasoning="A greeting.")
    corpus = prepare([chat], tokenizer)
    assert [corpus.text_turn(node).text for node in corpus.replies["train"]] == ["soup"]
    assert not corpus.has_tool_calls and not (corpus.folder / "records.bin").exists()
    errors = capfd.readouterr().err
    assert "2 reply(s) call a tool or follow a call" in errors and "--template chatml" in errors
    assert "1 reply(s) are trained on without their reasoning" in errors
    assert read_report(corpus.folder)["replies_lacking_tools"] == 2
    with pytest.raises(UserError, match="Every reply in the train files calls a tool"):
        prepare([openai()], tokenizer)


def test_calls_in_chats_that_define_no_tools_are_counted(prepare, with_tools, capfd):
    prepare([openai(), {"messages": [user("Now?"), calling(CALLS[0])]}], with_tools)
    assert "1 reply(s) call a tool, and their chats define none" in capfd.readouterr().err


def test_private_details_get_the_same_stand_ins_everywhere_and_json_stays_valid(prepare, with_tools):
    secrets = "ann.lee@example.org", "6125550134", "sunflower", "desk@example.org", "bo@example.org"
    email, phone, password, desk, other = secrets
    item = "8600330539"  # which is a valid phone number too
    arguments = {"note": f"Dear\n{email}", "phone_number": int(phone), "new_password": password, "to": desk}
    found = {"item_id": item, "owner": {other: 4155552671}, "raw": json.dumps({"mail": f"\t{email}"})}
    turns = [
        user(f"I am {email}, on 612-555-0134. Is ({item}) in?"),
        calling({"name": "tide", "arguments": arguments}, reasoning=f"So {email} it is."),
        result(json.dumps(found).replace("@", "\\u0040", 1)),
        assistant(),
    ]
    tool = TIDE | {"description": f"Writes to {desk}, not to eve@example.org, about an item such as 6086499569."}
    corpus = prepare([{"messages": turns, "tools": [tool]}], with_tools)
    asked, call, answer, _ = map(corpus.text_turn, range(4))
    stored = f"{asked}{call}{answer}{corpus.tools(1)}{corpus.tools(3)}"
    assert not any(secret in stored for secret in (*secrets, "4155552671", "eve@"))
    _, _, new_email, _, new_phone, *_ = asked.text.replace(",", "").split()
    sent = json.loads(call.extras.calls[0].arguments)
    new_desk = sent.pop("to")
    assert sent == {
        "note": f"Dear\n{new_email}",
        "phone_number": int(new_phone[:-1].replace("-", "")),
        "new_password": "[password]",
    }
    assert call.extras.reasoning == f"So {new_email} it is." and f"({item})" in asked.text
    raw = json.dumps({"mail": f"\t{new_email}"})
    assert json.loads(answer.text) == {"item_id": item, "owner": {"[email]": "[phone]"}, "raw": raw}
    description = json.loads(corpus.tools(1)[0])["function"]["description"]
    assert "@" in new_desk and description == f"Writes to {new_desk}, not to [email], about an item such as 6086499569."


def test_a_table_of_messages_keeps_its_calls(read):
    rows = [user(), calling(CALLS[0], tools=TOOLS), result("High", "t"), assistant(reasoning_content=THOUGHT)]
    _, call, answered, reply = read(lines(*({"conversation_id": 1} | row for row in rows)))
    assert [each.name for each in call.extras.calls] == ["tide"] and [*map(json.loads, call.tools)] == TOOLS
    assert (answered.parent, answered.extras.result_of.id, reply.extras.reasoning) == (call.id, "t", THOUGHT)


def test_a_question_that_awaits_its_reply_keeps_its_system_prompt_and_its_tools(read):
    chat = {"messages": [{"role": "system", "content": "Be brief."}, user()], "tools": TOOLS}
    (asked,) = read(lines(chat), needs_replies=False)
    assert asked.knowledge == ("Be brief.",) and len(asked.tools) == 2
