"""The Jinja that megaplato adds to a model's own template. Training, `serve` and the exports all render it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime

_DATE = datetime(2024, 7, 26)  # which Llama 3.1's template has by default
_RESERVED_ROLES = ["system", "developer", "tool", "ipython", "function", "observation"]
_BEFORE_SYSTEM = """\
{%- if not messages or messages[0].role != 'system' %}
    {%- set messages = [{'role': 'system', 'content': """
_AFTER_SYSTEM = "}] + messages %}\n{%- endif -%}\n"
STRANGER = "someone"  # heads a turn of a group that has no name. After `user`, an instructed model expects `assistant`


def literal(text: str) -> str:
    """Returns a Jinja string that holds just this text. llama.cpp's Jinja refuses an escape by number."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'


def with_fixed_date(jinja: str) -> str:
    """Fixes the date in a template that prints today's, so that a prompt is the same on any day."""
    if "strftime_now" not in jinja or "macro strftime_now" in jinja:
        return jinja
    filters = "".join(f" | replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in "YymdbBaAHMS")
    return "{%- macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro -%}" + jinja


def with_defaults(jinja: str, variables: Mapping[str, str | bool]) -> str:
    """Gives a default to each of the variables that the template reads. It replaces any that an earlier call gave."""
    lines = []
    for name, value in variables.items():
        opening = f"{{%- set {name} = {name} | default("
        jinja = re.sub(re.escape(opening) + r'(true|false|"(\\.|[^"\\])*")\) -%}', "", jinja)
        if re.search(rf"(?<![\w.'\"]){name}\b", jinja):
            lines.append(f"{opening}{literal(value) if isinstance(value, str) else str(value).lower()}) -%}}")
    return "".join(lines) + jinja


def with_system(jinja: str, system: str | None) -> str:
    """Gives each dialogue that has no system prompt this one."""
    return f"{_BEFORE_SYSTEM}{literal(system)}{_AFTER_SYSTEM}{jinja}" if system else jinja


def without_system(jinja: str) -> tuple[str, str | None]:
    """Undoes `with_system`, and returns the prompt too."""
    found = re.search(re.escape(_BEFORE_SYSTEM) + r'("(?:\\.|[^"\\])*")' + re.escape(_AFTER_SYSTEM), jinja)
    return (jinja.replace(found[0], "", 1), json.loads(found[1], strict=False)) if found else (jinja, None)


def _naming(turn: str, system_turn: str) -> str:
    """Returns Jinja that finds `group.bot`, whom the model speaks as, and builds `group.turns` from the messages.

    That is the variable `speaker`, or else the last name among the assistant's messages, or else `default_speaker`.
    `turn` is an expression in `name` and `message`.
    """
    return f"""\
{{%- set group = namespace(bot=default_speaker | default('assistant'), turns=[]) %}}
{{%- for message in messages %}}
    {{%- if message.role == 'assistant' and message.name %}}{{% set group.bot = message.name %}}{{% endif %}}
{{%- endfor %}}
{{%- set group.bot = speaker | default(group.bot, true) %}}
{{%- for message in messages %}}
    {{%- set name = message.name or (group.bot if message.role == 'assistant' else '{STRANGER}') %}}
    {{%- set group.turns = group.turns + ({system_turn} if message.role == 'system' else {turn}) %}}
{{%- endfor %}}
{{%- set tools = none %}}
"""


def with_names_as_roles(jinja: str, before_name: str, after_name: str) -> str:
    """Returns a template in which each turn is headed by its speaker's name, given one that writes any role as it is.

    `before_name` and `after_name` are the text around `assistant` in the template's generation prompt.
    """

    def label(name: str) -> str:
        return f"('@' + {name} if {name} in {_RESERVED_ROLES} else {name})"

    return (
        _naming(f"[{{'role': {label('name')}, 'content': message.content}}]", "[message]")
        + "{%- set messages = group.turns %}\n"
        + "{%- set asks_for_reply = add_generation_prompt %}\n"
        + "{%- set add_generation_prompt = false -%}\n"
        + jinja.removesuffix("\n")
        + f"{{% if asks_for_reply %}}{{{{ {literal(before_name)} + {label('group.bot')} + {literal(after_name)} }}}}"
        + "{% endif %}"
    )


def with_names_as_turns(jinja: str, holds_system: bool) -> str:
    """Returns a template in which the user's turn names a speaker, and the assistant's is what they say.

    It is for a template that `with_names_as_roles` cannot take.
    """
    exchange = "[{{'role': 'user', 'content': {}}}, {{'role': 'assistant', 'content': message.content}}]"
    return (
        _naming(exchange.format("name"), "[message]" if holds_system else exchange.format("'system'"))
        + "{%- set messages = group.turns + ([{'role': 'user', 'content': group.bot}] if add_generation_prompt else [])"
        + " -%}\n"
        + jinja
    )


def from_parts(parts: Mapping[str, str]) -> str:
    """Returns the template that format 2 of a model stores as eight strings, and in which its groups were trained."""
    text = {name: literal(value) for name, value in parts.items()}
    return """\
{{%- if messages[0].role != 'system' %}}{{{{ {start} }}}}{{% endif %}}
{{%- for message in messages %}}
    {{%- if message.role == 'system' %}}
        {{{{- {before_system} + message.content | trim + {after_system} }}}}
    {{%- else %}}
        {{{{- {before_label} + message.role + {after_label} + message.content | trim + {end} + {separator} }}}}
    {{%- endif %}}
{{%- endfor %}}
{{%- if add_generation_prompt %}}
    {{{{- {before_label} + 'assistant' + {after_label} + {before_reply} }}}}
{{%- endif %}}""".format(**text)
