"""From a Hugging Face model's tokenizer files to a ChatTokenizer.

Training lays a thread out turn by turn, which a Jinja template cannot do. So the template is run here, once and in
Jinja's sandbox, on a few marks in place of texts. What it writes round them is a `ChatTemplate`. That is then checked:
a dialogue that is put together from its parts must have the ids of the same dialogue rendered and encoded whole.
"""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megaplato.config import SampleLayout
from megaplato.data.layouts import lay_out
from megaplato.data.sample import Turn
from megaplato.errors import UserError
from megaplato.interop.hub import Source
from megaplato.interop.jinja_writing import FIXED_VARIABLES, jinja_of, literal
from megaplato.interop.json_config import JsonConfig
from megaplato.text.tokenizers.chat import (
    ASSISTANT,
    CONFIG_FILE,
    SPECIALS_FILE,
    TEMPLATE_FILE,
    USER,
    ChatTemplate,
    ChatTokenizer,
)
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

log = logging.getLogger(__name__)

_MARK = "\ue000"  # for private use, so no template has it
_TRIAL = "Is the 7:40 ferry late?", "Yes, by 10 minutes.", "好的！", "(Bye.)", "ok"
_TRIAL_SYSTEM = "You sell tickets."

# Writes a system prompt and alternating turns as text. After a user's turn it asks for a reply.
Render = Callable[[str | None, Sequence[str]], str]


def chat_tokenizer(source: Source, config: JsonConfig, description: bytes) -> ChatTokenizer:
    """`description` is that of a `tokenizers.Tokenizer`. A model that has no chat template is given one."""
    settings = {name: JsonConfig(path) for name in (CONFIG_FILE, SPECIALS_FILE) if (path := source.find(name))}
    whole = tokenizers.Tokenizer.from_buffer(description)
    whole.no_padding()
    whole.no_truncation()
    special = [token.content for _, token in sorted(whole.get_added_tokens_decoder().items()) if token.special]
    named = _named_tokens(settings.values())
    jinja = _own_template(source, settings.get(CONFIG_FILE))
    if not jinja:
        jinja = _given_template(source, special, named.get("eos_token") or _eos(config, whole))
    files = {name: each.path.read_bytes() for name, each in settings.items()}
    files |= {DESCRIPTION_FILE: description, TEMPLATE_FILE: jinja.encode()}
    try:
        render = _renderer(jinja, named)
        template = _taken_apart(render, special)
        tokenizer = ChatTokenizer.of(files, template, _spare_token(whole, special, [*template, *named.values()]))
        _check(tokenizer, render, whole)
    except (TemplateError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise UserError(
            f"{source.name} cannot be trained in its chat template: {error}. megaplato takes a template that heads "
            "each turn with its role and ends it with a special token, as Llama 3's and ChatML do, and a byte-level "
            f"tokenizer. To use another template, put it in the model's folder as {TEMPLATE_FILE}."
        ) from None
    return tokenizer


def _named_tokens(files: Iterable[JsonConfig]) -> dict[str, str]:
    """The variables bos_token and eos_token, as far as the tokenizer has them."""
    named: dict[str, str] = {}
    for settings in files:
        for key in "bos_token", "eos_token":
            if token := settings.get(key):
                named.setdefault(key, text_of(token))
    return named


def text_of(token: Any) -> str:
    """Of a token as tokenizer_config.json gives it: as a text, as an object, or as null."""
    return str((token.get("content") if isinstance(token, dict) else token) or "")


def _eos(config: JsonConfig, whole: tokenizers.Tokenizer) -> str:
    ids = config.get("eos_token_id")
    id_ = ids[0] if ids and isinstance(ids, list) else ids
    return (isinstance(id_, int) and id_ >= 0 and whole.id_to_token(id_)) or ""


def _own_template(source: Source, settings: JsonConfig | None) -> str | None:
    if path := source.find(TEMPLATE_FILE):
        return path.read_text("utf-8-sig", errors="replace")
    found = settings.get("chat_template") if settings else None
    if isinstance(found, list):  # of several, each with a name
        found = next((each.get("template") for each in found if each.get("name") == "default"), None)
    return found if isinstance(found, str) else None


def _given_template(source: Source, special: list[str], eos: str) -> str:
    """ChatML if the vocabulary has its tokens. Otherwise a label and a colon, and the end-of-text token."""
    if {"<|im_start|>", "<|im_end|>"} <= {*special}:
        log.info("%s has no chat template, so it gets ChatML.", source.name)
        parts = ChatTemplate("", "<|im_start|>system\n", "<|im_end|>\n", "<|im_start|>", "\n", "", "<|im_end|>", "\n")
    else:
        log.info("%s has no chat template, so it gets a plain one, whose turns end in %s.", source.name, eos)
        parts = ChatTemplate("", "system:\n", eos, "", ":\n", "", eos, "")
    return jinja_of(parts, "message.role", literal(ASSISTANT))


def _renderer(jinja: str, named: dict[str, str]) -> Render:
    """With the settings of transformers' own."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # transformers' tags for the text to learn change nothing that is written.
    template = environment.from_string(re.sub(r"(\{%[-+]?\s*(end)?)generation\b", r"\1with", jinja))

    def render(system: str | None, turns: Sequence[str]) -> str:
        messages = [{"role": (USER, ASSISTANT)[number % 2], "content": text} for number, text in enumerate(turns)]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        variables: dict[str, Any] = {"tools": None, "raise_exception": raise_exception, **FIXED_VARIABLES, **named}
        return template.render(messages=messages, add_generation_prompt=len(turns) % 2 == 1, **variables)

    return render


def _taken_apart(render: Render, special: list[str]) -> ChatTemplate:
    """Between two texts stand the end token, a separator, and a header with the next role."""
    parts = render(None, [_MARK] * 3).split(_MARK) + render(_MARK, [_MARK]).split(_MARK)
    if len(parts) != 7:
        raise ValueError("it does not write each message once")
    first, _, between, last, before_system, after_system, _ = parts
    end = max((token for token in special if between.startswith(token)), key=len, default="")
    found = re.fullmatch(rf"{re.escape(end)}(\s*)(.*){USER}(.*)", between, re.DOTALL)
    if not (end and found):
        raise ValueError(f"it writes {between!r} before a user's turn")
    separator, before_label, after_label = found.groups()
    header = before_label + USER + after_label
    before_reply = last.removeprefix(end + separator + before_label + ASSISTANT + after_label)
    start, after_system = first.removesuffix(header), after_system.removesuffix(header)
    return ChatTemplate(start, before_system, after_system, before_label, after_label, before_reply, end, separator)


def _spare_token(whole: tokenizers.Tokenizer, special: list[str], used: list[str]) -> str:
    """The last special token that is not `used`, or else the byte 0xFF, which no UTF-8 text contains."""
    unused = [token for token in special if not any(token in text for text in used)]
    if not unused and whole.token_to_id("ÿ") is None:
        raise ValueError("its vocabulary has no spare token")
    return unused[-1] if unused else "ÿ"


def _check(tokenizer: ChatTokenizer, render: Render, whole: tokenizers.Tokenizer) -> None:
    layout = SampleLayout(max_context=2**20, max_knowledge=2**20, style="thread", labels="roles")
    history = [Turn(pieces) for pieces in reversed(tokenizer.encode(_TRIAL))]
    for system in None, _TRIAL_SYSTEM:
        sample = lay_out(history, Turn([]), tokenizer.encode([system] if system else []), layout, tokenizer)
        if not sample or sample.tokens[:-1] != whole.encode(render(system, _TRIAL), add_special_tokens=False).ids:
            raise ValueError("a dialogue has other tokens when it is encoded whole than turn by turn")
    if not render(None, _TRIAL[:2]).startswith(render(None, _TRIAL[:1]) + _TRIAL[1] + tokenizer.template.end):
        raise ValueError("a reply does not follow its prompt at once, as in a model that always reasons first")
