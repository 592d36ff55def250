"""Writes chat templates in Jinja, for an export and for a model that came without one."""

import json

from megaplato.text.tokenizers.chat import ChatTemplate

# What a template would otherwise decide anew at each use: Qwen3 whether to reason first, and Llama 3 today's date.
FIXED_VARIABLES = {"enable_thinking": False, "date_string": "26 Jul 2024"}


def literal(text: str) -> str:
    """A Jinja string that holds just this text."""
    return json.dumps(text, ensure_ascii=False)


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


def template_with_names(parts: ChatTemplate, usual: str) -> str:
    """It shows each message's `name`. The assistant is the variable `speaker`, or else `usual`."""
    label = "(message.name or (bot if message.role == 'assistant' else message.role))"
    return f"{{%- set bot = speaker | default({literal(usual)}, true) %}}\n" + jinja_of(parts, label, "bot")


def template_as_trained(jinja: str) -> str:
    """The model's own, with the variables that training fixed as its defaults."""
    fixed = {name: json.dumps(value) for name, value in FIXED_VARIABLES.items() if name in jinja}
    return "".join(f"{{%- set {name} = {name} | default({value}) -%}}" for name, value in fixed.items()) + jinja
