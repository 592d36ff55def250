"""From a Hugging Face model's tokenizer files to a ChatTokenizer."""

import logging
from typing import Any

import tokenizers

from megaplato.errors import UserError
from megaplato.interop.hub import Source
from megaplato.interop.json_config import JsonConfig
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.templates.writing import from_parts
from megaplato.text.tokenizers.chat import CONFIG_FILE, SPECIALS_FILE, TEMPLATE_FILE, ChatTokenizer
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

log = logging.getLogger(__name__)
_PARTS = "start", "before_system", "after_system", "before_label", "after_label", "before_reply", "end", "separator"


def chat_tokenizer(source: Source, config: JsonConfig, description: bytes) -> ChatTokenizer:
    """`description` is that of a `tokenizers.Tokenizer`. A model that has no chat template is given one."""
    settings = {name: JsonConfig(path) for name in (SPECIALS_FILE, CONFIG_FILE) if (path := source.find(name))}
    whole = tokenizers.Tokenizer.from_buffer(description)
    special = [token.content for token in whole.get_added_tokens_decoder().values() if token.special]
    keys = "bos_token", "eos_token", "pad_token", "unk_token"
    named = {key: text_of(each.get(key)) for each in settings.values() for key in keys if each.get(key)}
    eos = named.get("eos_token") or _eos(config, whole)
    jinja = _own_template(source, settings.get(CONFIG_FILE)) or _given_template(source, special, eos)
    files = {name: each.path.read_bytes() for name, each in settings.items()}
    files |= {DESCRIPTION_FILE: description, TEMPLATE_FILE: jinja.encode()}
    try:
        return ChatTokenizer.of(files, named, [eos])
    except TemplateRefusalError as error:
        raise UserError(f"{source.name} cannot be trained in its chat template: {error}.") from None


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
        parts = "", "<|im_start|>system\n", "<|im_end|>\n", "<|im_start|>", "\n", "", "<|im_end|>", "\n"
    else:
        log.info("%s has no chat template, so it gets a plain one, whose turns end in %s.", source.name, eos)
        parts = "", "system:\n", eos, "", ":\n", "", eos, ""
    return from_parts(dict(zip(_PARTS, parts, strict=True)))
