"""Adapts a chat template to llama.cpp, which differs from transformers in its variables and its added spaces."""

import json
import re

from megaplato.interop.exporting.chat import ChatSettings
from megaplato.interop.exporting.gguf_vocabulary import space_prefix
from megaplato.text.templates.constraints import ASSISTANT, USER
from megaplato.text.templates.template import ChatTemplate
from megaplato.text.templates.writing import literal
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE, HuggingFaceTokenizer

_PROBE = [{"role": role, "content": "Hi"} for role in (USER, ASSISTANT, USER)]
_GAP, _END = "⟦gap⟧", "⟦end⟧"


def llama_cpp_template(chat: ChatSettings, tokenizer: HuggingFaceTokenizer) -> ChatTemplate:
    """Returns a template whose text llama.cpp turns into the token ids of training.

    Raises ValueError if there is none.
    """

    def template_of(jinja: str) -> ChatTemplate:
        return ChatTemplate(jinja, tokenizer.files[DESCRIPTION_FILE], chat.named, [*map(tokenizer.token, chat.ends)])

    template = template_of(_fixed_variables(chat) + chat.jinja)
    description, probe = json.loads(tokenizer.files[DESCRIPTION_FILE]), template.text_of(_PROBE)
    for token in description["added_tokens"]:
        text = re.escape(token["content"])
        if (token["lstrip"] and re.search(rf"\s{text}", probe)) or (token["rstrip"] and re.search(rf"{text}\s", probe)):
            raise ValueError(f"its token {token['content']} swallows the white space beside it, which GGUF cannot say")

    # llama.cpp adds SentencePiece's space everywhere or nowhere, so the template adds it in the other cases.
    prefix = space_prefix(description)
    added = [
        token["content"]
        for token in description["added_tokens"]
        if not token["special"] or token["content"] in template.jinja
    ]
    if prefix == "where missing":
        return template_of(_with_spaces(template.jinja, added))
    if prefix == "first" and not probe.startswith((" ", *added)):
        return template_of("{{ ' ' }}" + template.jinja)
    return template


def _with_spaces(jinja: str, tokens: list[str]) -> str:
    """Returns a template that puts a space before each run of text between these tokens, unless the run has one."""
    replacements = [
        *((token, token + _GAP) for token in tokens),
        *((_GAP + following, following) for following in (" ", *tokens)),
        (_GAP + _END, ""),
        (_END, ""),
        (_GAP, " "),
    ]
    filters = "".join(f" | replace({literal(old)}, {literal(new)})" for old, new in replacements)
    whole = f"{{{{ {literal(_GAP)} }}}}" + jinja.removesuffix("\n") + f"{{{{ {literal(_END)} }}}}"
    return f"{{% set whole_prompt %}}{whole}{{% endset %}}{{{{ whole_prompt{filters} }}}}"


def _fixed_variables(chat: ChatSettings) -> str:
    """Returns Jinja that overrides the variables which llama.cpp sets differently from training.

    llama.cpp passes today's date, sets eos_token to the end-of-turn token, and enables thinking wherever it can.
    """
    values = {name: literal(token) for name, token in chat.named.items()} | {"date_string": "left_undefined"}
    if not chat.reasoning:
        values["enable_thinking"] = "thinking | default(false)"
    return "".join(f"{{%- set {name} = {value} -%}}" for name, value in values.items() if name in chat.jinja)
