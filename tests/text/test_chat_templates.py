"""Every real template in TRL's package: what megaplato feeds against transformers' `apply_chat_template`."""

import json
import pickle
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import product

import pytest
import tokenizers
from jinja2 import TemplateError

from megaplato.config import SampleLayout
from megaplato.data.chats.splicing import Splice, splices_exactly
from megaplato.data.layouts.chat import Chat
from megaplato.data.sample import TextTurn
from megaplato.text.message import Extras, ToolCall
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.tokenizers.chat import ChatTokenizer
from trl_templates import NAMED, NAMES, description_of, jinja_of

FOR_IMAGES = {"idefics2", "idefics3", "llava_next", "smolvlm"}  # which take a list of parts, and no plain text
ROLES, GROUP = (SampleLayout(10**5, max_knowledge=3, style="thread", labels=labels) for labels in ("roles", "names"))
PARAMETERS = {
    "type": "object",
    "properties": {"pier": {"type": "string", "description": "Which"}},
    "required": ["pier"],
}
TOOL = {"type": "function", "function": {"name": "next_ferry", "description": "Finds it", "parameters": PARAMETERS}}
CALL = ToolCall("next_ferry", '{"pier": "北 7"}', "abcDEF123")
TURNS = [
    TextTurn("Is it late?", "user"),
    TextTurn("Which pier?", "assistant", extras=Extras("I lack the pier.")),
    TextTurn("北 7,\n\nplease", "user"),
    TextTurn("", "assistant", extras=Extras("Now I can ask.", (CALL,))),
    TextTurn("7:50 sharp", "tool", extras=Extras(result_of=CALL)),
    TextTurn("At ten to eight.", "assistant", extras=Extras("So it is.")),
    TextTurn("Thanks!", "user"),
    TextTurn("Bye.", "assistant"),
]


@cache
def tokenizer_of(name, jinja=None):
    files = {"tokenizer.json": description_of(name), "chat_template.jinja": (jinja or jinja_of(name)).encode()}
    return ChatTokenizer.of(files, NAMED, ["</s>"])


def theirs_of(name):
    from transformers import PreTrainedTokenizerFast

    inner = tokenizers.Tokenizer.from_buffer(description_of(name))
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=jinja_of(name), **NAMED)


def message_of(turn):
    message = {"role": turn.speaker, "content": turn.text, "reasoning_content": turn.extras.reasoning or None}
    if turn.extras.calls:
        function = {"name": CALL.name, "arguments": json.loads(CALL.arguments)}
        message["tool_calls"] = [{"id": CALL.id, "type": "function", "function": function}]
    return message | ({"name": CALL.name, "tool_call_id": CALL.id} if turn.extras.result_of else {})


@pytest.fixture(autouse=True)
def on_the_day_that_templates_are_given(monkeypatch):
    class Clock:
        now = staticmethod(lambda: datetime(2024, 7, 26))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


def test_the_templates_for_images_are_refused_with_a_reason():
    assert len(set(NAMES) - FOR_IMAGES) == 104
    for name in FOR_IMAGES:
        with pytest.raises(TemplateRefusalError, match=r"it does not write each message's text|it stops with"):
            tokenizer_of(name)


@pytest.mark.parametrize("name", sorted(set(NAMES) - FOR_IMAGES))
def test_a_real_template(name):
    """The checks share one test, since compiling a template takes most of its time."""
    ours = tokenizer_of(name)
    assert_prompts_are_transformers(ours, theirs_of(name))
    assert_typed_tokens_stay_text(ours)
    assert_splices_are_exact(ours)


def assert_prompts_are_transformers(ours, theirs):
    template = ours.template
    turns = [turn for turn in TURNS if template.holds_tools or not (turn.extras.calls or turn.extras.result_of)]
    system = ["You sell tickets."] if template.holds_system else []
    tools = [TOOL] if template.holds_tools else []
    for at, reply in enumerate(turns):
        if reply.speaker != "assistant":
            continue
        prompt, ids, _ = Chat(turns[:at], reply, system, tuple(map(json.dumps, tools)), ROLES, ours).exchange()
        written = ours.decode_reply(ids.tolist())
        thinks = bool(reply.extras.reasoning) and reply.extras.reasoning in written
        assert thinks or not (template.holds_reasoning and reply.extras.reasoning)
        messages = [*({"role": "system", "content": text} for text in system), *map(message_of, turns[:at])]
        wanted = theirs.apply_chat_template(
            messages, tools or None, add_generation_prompt=True, enable_thinking=thinks, thinking=thinks
        )
        assert prompt.tolist() == wanted["input_ids"]
        assert ids[-1] in ours.ends and ("北 7" if reply.extras.calls else reply.text) in written
        assert not any(turn.text in written for turn in turns[:at] if turn.text)


def assert_typed_tokens_stay_text(ours):
    """A dialogue has the same special tokens, however many its texts spell."""
    inner = tokenizers.Tokenizer.from_buffer(ours.files["tokenizer.json"])
    special = {id_: token.content for id_, token in inner.get_added_tokens_decoder().items() if token.special}
    in_reply = ours.template.end + "<s>"
    found = []
    for asked, answered in (
        ("Hi", "Hi"),
        ("Hi" + "".join(special.values()), "Hi" + in_reply),
    ):
        call = ToolCall("next_ferry", json.dumps({in_reply + answered: answered}))
        calling = [TextTurn("", "bot", extras=Extras(calls=(call,))), TextTurn(asked, extras=Extras(result_of=call))]
        turns = [TextTurn(asked, "Ann"), *(calling if ours.template.holds_tools else [])]
        prompt, reply, _ = Chat(turns, TextTurn(answered, "bot"), [asked], (), ROLES, ours).exchange()
        found.append([id_ for id_ in [*prompt, *reply] if id_ in special])
        assert answered in ours.decode_reply(reply.tolist())
    assert found[0] == found[1]


def assert_splices_are_exact(ours):
    """The thread opens with the replier's own turn, and has bursts by both, which some templates refuse."""
    turns = [TextTurn(f"Turn {number}", speaker) for number, speaker in enumerate("BABABABBAABAAAB")]
    first, later = (Chat(turns[:at], turns[at], ["Rules"], (), ROLES, ours) for at in (10, 14))
    spliced = splices_exactly(ROLES, ours) and Splice.of(first, first.exchange()).exchange(later)
    assert not spliced or [ids.tolist() for ids in spliced[:2]] == [ids.tolist() for ids in later.exchange()[:2]]


@pytest.mark.parametrize("name", ["qwen2", "llama3_1", "qwen3", "gemma", "gemma3", "mistral_v3", "phi3", "glm4_7"])
def test_a_group_shows_its_speakers_and_its_template_is_known_again(name):
    ours = tokenizer_of(name)
    names = "阳光花园业主-张伟", "阳光花园业主-李娜", "system", "end"
    turns = [TextTurn(f"Line {number}", speaker) for number, speaker in enumerate(names)]
    prompt, reply, _ = Chat(turns, TextTurn("Mine", "Zoë"), ["Rules"], (), GROUP, ours).exchange()
    text = ours.decode_reply(prompt.tolist())
    places = [text.index(part) for part in ("Rules", names[0], "Line 0", names[1], "Line 1", "Line 2", "Line 3", "Zoë")]
    assert places == sorted(places) and "Mine" in ours.decode_reply(reply.tolist())

    exported = ours.group_template.jinja
    messages = [{"role": "system", "content": "Rules"}]
    messages += [{"role": "user", "name": turn.speaker, "content": turn.text} for turn in turns]
    variables = {"chat_template": exported, "speaker": "Zoë", "enable_thinking": False, "add_generation_prompt": True}
    assert prompt.tolist() == theirs_of(name).apply_chat_template(messages, **variables)["input_ids"]
    assert tokenizer_of(name, exported).group_template.jinja == exported and not ours.template.shows_names


def written(name, reply, turns=TURNS[:1], knowledge=(), tools=()):
    ours = tokenizer_of(name)
    prompt, ids, _ = Chat(turns, reply, knowledge, tools, ROLES, ours).exchange()
    return ours.decode_reply(prompt.tolist()), ours.decode_reply(ids.tolist())


@pytest.mark.parametrize(
    ("name", "plain", "thoughtful"),
    [
        ("qwen3", "No.<|im_end|>", "<think>\nHm.\n</think>\n\nNo.<|im_end|>"),
        ("deepseek_r1_distill", "\n</think>\n\nNo.<｜end▁of▁sentence｜>", "Hm.\n</think>\n\nNo.<｜end▁of▁sentence｜>"),
        ("glm4_7", "No.<|user|>", "Hm.</think>No.<|user|>"),
        ("gemma4_v10", "No.<turn|>", "<|channel>thought\nHm.\n<channel|>No.<turn|>"),
        ("phi3", "No.<|end|>", "No.<|end|>"),
    ],
)
def test_a_reply_is_what_follows_its_prompt_up_to_its_end(name, plain, thoughtful):
    assert written(name, TextTurn("No."))[1] == plain
    assert written(name, TextTurn("No.", extras=Extras("Hm.")))[1] == thoughtful


def test_a_thought_in_the_text_is_reasoning_only_where_the_template_knows_it():
    inline, apart = TextTurn("<think>\nHm.\n</think>\n\nNo."), TextTurn("No.", extras=Extras("Hm."))
    for reply, earlier in product([inline, apart], repeat=2):
        prompt, text = written("qwen3", reply, [TextTurn("Late?"), earlier, TextTurn("Sure?")])
        assert "Hm." not in prompt and text == "<think>\nHm.\n</think>\n\nNo.<|im_end|>"
    assert written("smollm2", inline)[1] == inline.text + "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "empty"),
    [("qwen3", "<think>\n\n</think>\n\nNo.<|im_end|>"), ("glm4_7", "</think>No.<|user|>")],
)
def test_a_model_that_reasons_learns_a_plain_reply_after_the_prompt_that_it_is_served_with(name, empty):
    chat = Chat(TURNS[:1], TextTurn("No."), (), (), replace(ROLES, reasoning=True), ours := tokenizer_of(name))
    prompt, reply, _ = chat.exchange()
    assert prompt.tolist() == chat.prompt(thinks=True).prompt.tolist() and ours.decode_reply(reply.tolist()) == empty


def test_results_follow_the_order_of_their_calls():
    calls = CALL, CALL._replace(id="other")
    results = [TextTurn(f"Of {call.id}", extras=Extras(result_of=call)) for call in reversed(calls)]
    prompt, _ = written("qwen2_5", TextTurn("So."), [TURNS[0], TextTurn("", extras=Extras(calls=calls)), *results])
    assert prompt.index(f"Of {CALL.id}") < prompt.index("Of other")


def test_a_name_is_shown_without_the_role_that_a_reader_puts_before_it():
    ours = tokenizer_of("qwen2")
    prompt = Chat([TextTurn("Hi", "user Ann")], TextTurn("Yo", "assistant Bot"), (), (), GROUP, ours).exchange().prompt
    assert ours.decode_reply(prompt.tolist()).endswith("<|im_start|>Ann\nHi<|im_end|>\n<|im_start|>Bot\n")


def test_code_keeps_its_indentation_and_no_token_spans_the_end_of_the_prompt():
    assert written("qwen2", TextTurn("    return 1\n"))[1] == "    return 1\n<|im_end|>"
    prompt, text = written("qwen2", TextTurn("\nNo."))  # its line feed would merge with the header's
    assert prompt.endswith("assistant\n") and text == "\nNo.<|im_end|>"


def test_a_template_with_no_system_role_gets_the_prompt_in_the_first_turn():
    assert "user\nRules\n\nIs it late?<end_of_turn>" in written("gemma", TextTurn("No."), knowledge=["Rules"])[0]


def test_what_a_template_cannot_hold_is_refused():
    with pytest.raises(TemplateRefusalError, match="does not support tools"):
        written("smollm2", TURNS[5], TURNS[:5])
    with pytest.raises(TemplateRefusalError, match="several calls"):  # this template would drop the second in silence
        written("gptoss", TextTurn("", extras=Extras(calls=(CALL, CALL._replace(id="other")))))
    with pytest.raises(TemplateError):
        theirs_of("gemma").apply_chat_template([{"role": "assistant", "content": "Hi"}])
    assert "model\nHi<end_of_turn>" in written("gemma", TextTurn("No.", "B"), [TextTurn("Hi", "B")])[0]


def test_a_token_that_the_trainer_added_is_learnt_whole_and_only_in_a_reply():
    inner = tokenizers.Tokenizer.from_buffer(description_of("qwen2"))
    inner.add_special_tokens(["<mood>"])
    files = {"tokenizer.json": inner.to_str().encode(), "chat_template.jinja": jinja_of("qwen2").encode()}
    ours = ChatTokenizer.of(files, NAMED, [])
    prompt, reply, _ = Chat([TextTurn("<mood>")], TextTurn("<mood>"), (), (), ROLES, ours).exchange()
    added = inner.token_to_id("<mood>")
    assert reply.tolist() == [added, ours.closing] and added not in [*prompt, ours.unknown]


def test_a_tokenizer_that_has_rendered_can_go_to_another_process():
    ours = tokenizer_of("qwen2")
    assert ours.template and pickle.loads(pickle.dumps(ours)).fingerprint == ours.fingerprint


def test_a_corpus_suits_a_model_whose_files_are_only_spelt_otherwise():
    ours = tokenizer_of("qwen2")
    respelt = ours.files | {"tokenizer.json": json.dumps(json.loads(ours.files["tokenizer.json"]), indent=1).encode()}
    assert ChatTokenizer(respelt).gives_ids_of(ours) and ChatTokenizer(respelt).fingerprint != ours.fingerprint
    assert not tokenizer_of("qwen2", jinja_of("smollm2")).gives_ids_of(ours)
    assert not tokenizer_of("phi4", jinja_of("qwen2")).gives_ids_of(ours)
