"""Collects the chat template and sampling settings that a model was trained for, which every export must carry."""

import json
from typing import NamedTuple

from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import shown_name, template_of
from megaplato.errors import UserError
from megaplato.inference.options import DecodingOptions
from megaplato.inference.responder import default_decoding
from megaplato.model.weights import StoredModel
from megaplato.terminal import snippet
from megaplato.text.templates.constraints import ASSISTANT
from megaplato.text.templates.writing import literal, with_defaults, with_system
from megaplato.text.tokenizers.chat import ChatTokenizer
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

# Puts the system prompt in the first user message, as ChatTemplate does for a template that has no system role.
_SYSTEM_AS_USER = """\
{%- if messages[0].role == 'system' %}
    {%- set joins = messages | length > 1 and messages[1].role == 'user' %}
    {%- set first = messages[0].content + ('\\n\\n' + messages[1].content if joins else '') %}
    {%- set messages = [{'role': 'user', 'content': first}] + (messages[2:] if joins else messages[1:]) %}
{%- endif -%}
"""


class ChatSettings(NamedTuple):
    jinja: str
    named: dict[str, str]  # bos_token and the like, which the template may read
    ends: list[int]  # the tokens that end a reply
    reasoning: bool  # whether the model is asked to reason by default
    temperature: float
    top_k: int
    min_tokens: int
    max_tokens: int | None  # the limit on a reply, if training truncated longer ones
    context_tokens: int  # the limit on a prompt and its reply together


def chat_settings(model: StoredModel, tokenizer: HuggingFaceTokenizer) -> ChatSettings:
    layout = model.spec.reading_layout
    decoding = DecodingOptions.of(default_decoding(model.spec))
    if style_of(layout).is_templated and isinstance(tokenizer, ChatTokenizer):
        jinja, named, ends, max_tokens = _as_trained(model, tokenizer), tokenizer.named, tokenizer.ends, None
    else:
        jinja, named, ends = _between_delimiters(tokenizer), {}, [tokenizer.closing]
        max_tokens = min(decoding.max_tokens, layout.max_response - 1)
    return ChatSettings(
        jinja=jinja,
        named=named,
        ends=ends,
        reasoning=layout.reasoning,
        temperature=decoding.temperature,
        top_k=decoding.top_k,
        min_tokens=decoding.min_tokens,
        max_tokens=max_tokens,
        context_tokens=layout.longest,
    )


def _as_trained(model: StoredModel, tokenizer: ChatTokenizer) -> str:
    """Returns the Jinja that training renders, with the model's own settings as its defaults."""
    layout = model.spec.sample_layout
    template = template_of(layout, tokenizer)
    defaults: dict[str, str | bool] = {"enable_thinking": layout.reasoning, "thinking": layout.reasoning}
    if style_of(layout).shows_names:
        defaults["default_speaker"] = _speaker(model, tokenizer)
    jinja = with_defaults(("" if template.holds_system else _SYSTEM_AS_USER) + template.jinja, defaults)
    return with_system(jinja, layout.system)


def _speaker(model: StoredModel, tokenizer: ChatTokenizer) -> str:
    name = shown_name(model.spec.sample_layout.speaker, tokenizer) or ASSISTANT
    added = json.loads(tokenizer.files[DESCRIPTION_FILE])["added_tokens"]
    if any(token["special"] and token["content"] in name for token in added):
        raise UserError(
            f"{model.name} speaks as {snippet(name)}, which other programs would read as a special token. "
            "Choose another of its speakers with --speaker NAME."
        )
    return name


def _between_delimiters(tokenizer: HuggingFaceTokenizer) -> str:
    """Returns a template for a model that has none. It puts each turn between two delimiters, with no role label."""
    opening, closing = (literal(tokenizer.token(id_)) for id_ in (tokenizer.opening, tokenizer.closing))
    return (
        f"{{% for message in messages %}}{{{{ {opening} + message.content | trim + {closing} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    )
