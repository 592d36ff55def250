"""Replies as real templates write them, parsed back."""

import json

import pytest
import tokenizers

from bots import tokenizer_in
from megaplato.inference.parsing import ParsedReply, ReplyFormat, ReplyParser
from megaplato.inference.response_templates import opening_of_call
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.tokenizers.chat import CONFIG_FILE, TEMPLATE_FILE, ChatTokenizer
from trl_templates import NAMES

# One template for each way of writing a reply. The others take half a minute, and so run with the tests of the hub.
KNOWN = ["qwen2_5", "qwen3", "qwen3_6", "glm4moe", "llama3_1", "lfm2_2_5", "mistral_medium_3_5", "gemma4", "gptoss"]
UNKNOWN = "deepseekv4", "inkling", "muse", "olmo3_instruct", "qwen3_coder_v2"  # the beginnings of their names
ARGUMENTS = {"city": "Łódź, 你好", "days": 3, "zip": "007", "units": ["°C"]}
TYPES = {"city": "string", "days": "integer", "zip": "string", "units": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = (json.dumps({"type": "function", "function": {"name": "sky", "description": "Up", "parameters": PARAMETERS}}),)
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}}


def format_of(tokenizer):
    return ReplyFormat(tokenizer, tokenizer.template)


def written(tokenizer, tools=(), **reply):
    dialogue = [{"role": "user", "content": "<think>"}, {"role": "assistant", "content": ""} | reply]
    prompt, ids = tokenizer.template.exchange(dialogue, tools)
    return prompt.tolist(), ids[:-1].tolist()


def parsed(form, prompt, ids, tools=TOOLS, has_ended=True, stops=()):
    """Also checks that what is streamed is never taken back."""
    whole = ReplyParser(form, prompt, tools, stops).whole(ids, has_ended)
    parser = ReplyParser(form, prompt, tools, stops)
    for count in range(len(ids)):
        text, reasoning, _ = parser.so_far(ids[:count])
        assert whole.text.startswith(text) and whole.reasoning.startswith(reasoning)
    return whole


def parsed_text(name, text, **options):
    tokenizer = tokenizer_in(name)
    ids = tokenizers.Tokenizer.from_buffer(tokenizer.files["tokenizer.json"]).encode(text).ids
    return parsed(format_of(tokenizer), written(tokenizer, content="a")[0], ids, **options)


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in KNOWN else pytest.mark.hub) for name in NAMES])
def test_what_a_template_writes_is_parsed_back(name):
    try:
        tokenizer = tokenizer_in(name)
    except TemplateRefusalError:
        pytest.skip("the template is refused")
    template, form = tokenizer.template, format_of(tokenizer)
    assert form.has_calls == (template.holds_tools and not name.startswith(UNKNOWN))
    if template.holds_reasoning and not name.startswith(("inkling", "muse")):
        text, reasoning, _ = parsed(form, *written(tokenizer, content="It is 你好.", reasoning_content="Hm,\nso."), ())
        assert (text.strip(), reasoning) == ("It is 你好.", "Hm,\nso.")
    if form.has_calls:
        prompt, ids = written(tokenizer, TOOLS, tool_calls=[CALL])
        text, reasoning, (call,) = parsed(form, prompt, ids)
        assert (text, reasoning, call.name, json.loads(call.arguments)) == ("", "", "sky", ARGUMENTS)
        for names in ("sky",), ("sky", "sea"):
            opening = opening_of_call(template, names)
            assert tuple(ids[: len(opening)]) == opening
            assert ("sky" in tokenizer.decode_reply(opening)) == (len(names) == 1)
        for cut in parsed(form, prompt, ids[:-4], has_ended=False), parsed(form, prompt, ids, tools=()):
            assert not cut.calls and "sky" in cut.text and "Łódź" in cut.text


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen3", '<tool_call>\n{"name": "sky", "arguments": {"days": }}\n</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "sky", "arguments": {"days": NaN}}\n</tool_call>'),
        ("qwen3", '<tool_call>{"name": "sky", "arguments": {}}</tool_call> <tool_call>{"name": 1}</tool_call> So.'),
        ("qwen3", '<tool_call>{"name": "sky", "arguments": 3}</tool_call>'),
        ("qwen3", "<tool_call>"),
        ("qwen3_6", "<tool_call>\n<function=sky>\n<parameter=days>\n3\n</function>\n</tool_call>"),
        ("mistral_medium_3_5", "[TOOL_CALLS]sky[ARGS]"),
    ],
)
def test_a_malformed_call_is_text(name, call):
    assert parsed_text(name, f"Wait.\n{call}") == ParsedReply(f"Wait.\n{call}")


def test_an_argument_keeps_its_lines_and_its_indentation():
    tokenizer, call = tokenizer_in("qwen3_6"), {"function": {"name": "sky", "arguments": {"city": "  a\n  b\n"}}}
    (found,) = parsed(format_of(tokenizer), *written(tokenizer, TOOLS, tool_calls=[call])).calls
    assert json.loads(found.arguments) == call["function"]["arguments"]


def test_calls_in_one_list_as_the_older_mistrals_write_them():
    jinja = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}"
        "[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
        "{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    tokenizer = ChatTokenizer(tokenizer_in("mistral_medium_3_5").files | {TEMPLATE_FILE: jinja.encode()})
    found = parsed(format_of(tokenizer), *written(tokenizer, TOOLS, tool_calls=[CALL, CALL]))
    assert [json.loads(each.arguments) for each in found.calls] == [ARGUMENTS] * 2


def test_a_call_that_a_stop_text_cuts_short_is_text():
    call = "<tool_call>\n<function=sky>\n<parameter=days>\n3\n"
    assert parsed_text("qwen3_6", f"{call}</parameter>", stops=["</parameter>"]) == ParsedReply(call)


def test_markup_that_is_only_spelt_out_is_text():
    tokenizer, text = tokenizer_in("qwen3"), 'Type <tool_call>{"name": "sky", "arguments": {}}</tool_call><|im_start|>'
    assert parsed(format_of(tokenizer), *written(tokenizer, content=text)) == ParsedReply(text)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_trainers_special_token_is_shown_and_the_templates_is_not(name):
    assert parsed_text(name, "    a<|wave|><|im_start|>b</s>", tools=()) == ParsedReply("    a<|wave|>b")


def test_a_tokenizers_own_response_template_is_used_if_it_fits():
    def with_own(name, opening):
        arguments = {"tag_pattern": r'parameter name="(?P<key>\w+)">(?P<value>.*?)</atem'}
        calls = {"open_pattern": opening, "close": "</atem:function_calls>", "repeats": True, "content": "xml-inline"}
        calls |= {"content_args": arguments, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
        fields = {"thinking": {"open": "to=self<|message|>", "close": "<|eom|>"}, "tool_calls": calls}
        own = {"start_anchor": "<|start|>assistant", "fields": fields | {"content": {"open": "to=user<|message|>"}}}
        return ChatTokenizer(tokenizer_in(name).files | {CONFIG_FILE: json.dumps({"response_template": own}).encode()})

    for name, opening in ("muse_glimmer", r'invoke name="(?P<name>\w+)">'), ("qwen3", "(broken"):
        tokenizer = with_own(name, opening)
        found = parsed(format_of(tokenizer), *written(tokenizer, TOOLS, reasoning_content="Hm.", tool_calls=[CALL]))
        assert (found.text, found.reasoning, json.loads(found.calls[0].arguments)) == ("", "Hm.", ARGUMENTS)
