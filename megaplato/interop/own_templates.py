"""Defines megaplato's own chat templates, for a model that has none or whose own does not support tools.

Both write tools as Hermes and Qwen do, which llama.cpp and Ollama recognise.
"""

from megaplato.text.templates.writing import literal

CHATML_TOKENS = "<|im_start|>", "<|im_end|>"
_BEFORE_TOOLS = "You can call these tools:\n<tools>\n"
_AFTER_TOOLS = (
    "</tools>\n\nTo call one, write:\n<tool_call>\n"
    '{"name": <the tool\'s name>, "arguments": <a JSON object>}\n</tool_call>'
)
_TURNS = r"""{%- if tools %}
    {{- BEFORE_ROLE + 'system' + AFTER_ROLE }}
    {%- if messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- BEFORE_TOOLS }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- AFTER_TOOLS + END_OF_TURN }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}
            {{- BEFORE_ROLE + 'user' + AFTER_ROLE }}
        {%- endif %}
        {{- '<tool_response>\n' + message.content + '\n</tool_response>' }}
        {{- END_OF_TURN if loop.last or messages[loop.index0 + 1].role != 'tool' else '\n' }}
    {%- elif not (tools and loop.first and message.role == 'system') %}
        {{- BEFORE_ROLE + message.role + AFTER_ROLE + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {%- set arguments = call.function.arguments %}
            {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
            {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- arguments if arguments is string else arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- END_OF_TURN }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ BEFORE_ROLE + 'assistant' + AFTER_ROLE }}{% endif %}"""


def chatml() -> str:
    start, end = CHATML_TOKENS
    return _template(BEFORE_ROLE=start, AFTER_ROLE="\n", END_OF_TURN=end + "\n")


def plain(eos: str) -> str:
    """Returns a template that needs no token but `eos`, which ends each turn."""
    return _template(BEFORE_ROLE="", AFTER_ROLE=":\n", END_OF_TURN=eos)


def _template(**texts: str) -> str:
    jinja = _TURNS
    for name, text in {"BEFORE_TOOLS": _BEFORE_TOOLS, "AFTER_TOOLS": _AFTER_TOOLS, **texts}.items():
        jinja = jinja.replace(name, literal(text))
    return jinja
