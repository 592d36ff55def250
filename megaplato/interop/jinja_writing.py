"""Writes chat templates in Jinja, for an export and for a model that came without one."""

import json

from megaplato.terminal import printable
from megaplato.text.tokenizers.chat import ChatTemplate

# What a template would otherwise decide anew at each use: Qwen3 whether to reason first, and Llama 3 today's date.
FIXED_VARIABLES = {"enable_thinking": False, "date_string": "26 Jul 2024"}
# Joins all system messages into one, at the top. A second one would repeat the template's start, with its BOS token.
_ONE_SYSTEM_PROMPT = """\
{%- set found = namespace(prompts=[], turns=[]) %}
{%- for message in messages %}
    {%- if message.role in ['system', 'developer'] %}
        {%- set found.prompts = found.prompts + [message.content | trim] %}
    {%- else %}
        {%- set found.turns = found.turns + [message] %}
    {%- endif %}
{%- endfor %}
{%- if found.prompts %}
    {%- set messages = [{'role': 'system', 'content': found.prompts | join('\\n')}] + found.turns %}
{%- endif %}
"""


def literal(text: str) -> str:
    """Returns a Jinja string that holds just this text. Control characters are spelt out."""
    return printable(json.dumps(text, ensure_ascii=False))


def literal_for_llama_cpp(text: str) -> str:
    """Returns the same for llama.cpp, whose Jinja refuses an escape by number. Control characters stay as they are."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def jinja_of(parts: ChatTemplate, label: str, reply_label: str) -> str:
    """A template that writes these parts. `label` and `reply_label` are Jinja expressions."""
    start, before_system, after_system, before_label, after_label, before_reply, end, separator = map(literal, parts)
    return f"""\
{{%- if messages[0].role != 'system' %}}{{{{ {start} }}}}{{% endif %}}
{{%- for message in messages %}}
    {{%- if message.role == 'system' %}}
        {{{{- {before_system} + message.content | trim + {after_system} }}}}
    {{%- else %}}
        {{{{- {before_label} + {label} + {after_label} + message.content | trim + {end} + {separator} }}}}
    {{%- endif %}}
{{%- endfor %}}
{{%- if add_generation_prompt %}}
    {{{{- {before_label} + {reply_label} + {after_label} + {before_reply} }}}}
{{%- endif %}}"""


def jinja_with_labels(parts: ChatTemplate, user: str, assistant: str, shows_names: bool) -> str:
    """Returns a template that lays messages out as `serve` does. `user` and `assistant` are Jinja strings.

    With `shows_names`, a message's `name` heads it. The model then speaks as the variable `speaker`, or else as the
    last name among the assistant's messages, or else as `assistant`.
    """
    if not shows_names:
        label = f"({assistant} if message.role == 'assistant' else {user})"
        return _ONE_SYSTEM_PROMPT + jinja_of(parts, label, assistant)
    bot = f"""\
{{%- set last = namespace(name={assistant}) %}}
{{%- for message in messages %}}
    {{%- if message.role == 'assistant' and message.name %}}{{% set last.name = message.name %}}{{% endif %}}
{{%- endfor %}}
{{%- set bot = speaker | default(last.name, true) %}}
"""
    label = f"(message.name or (bot if message.role == 'assistant' else {user}))"
    return _ONE_SYSTEM_PROMPT + bot + jinja_of(parts, label, "bot")


def template_as_trained(jinja: str) -> str:
    """The model's own, with the variables that training fixed as its defaults."""
    fixed = {name: json.dumps(value) for name, value in FIXED_VARIABLES.items() if name in jinja}
    return "".join(f"{{%- set {name} = {name} | default({value}) -%}}" for name, value in fixed.items()) + jinja
