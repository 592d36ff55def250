"""Chooses an imported model's chat template, and makes its ChatTokenizer and its sample layout."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from megaplato.config import SampleLayout
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.interop import own_templates
from megaplato.interop.tokenizer_files import LoadedTokenizer
from megaplato.storage.hub import ModelFiles
from megaplato.storage.json_config import JsonConfig
from megaplato.text.templates.constraints import ASSISTANT
from megaplato.text.templates.template import TemplateRefusalError
from megaplato.text.templates.writing import literal, with_defaults, without_system
from megaplato.text.tokenizers.chat import CONFIG_FILE, TEMPLATE_FILE, ChatTokenizer
from megaplato.text.tokenizers.hugging_face import DESCRIPTION_FILE

log = logging.getLogger(__name__)

_REMEDY = "Choose another with --template, which takes a .jinja file, chatml or plain."
TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"
_RESERVED = 128  # tokens for each of data.max_response and data.max_knowledge. Only the limits' sum matters
# How an exported template names the speaker that a group chat's model plays: now, and in release 232cdf5.
_SPEAKER = re.compile(r'\{%- set default_speaker = default_speaker \| default\(("(?:\\.|[^"\\])*")\) -%\}')
_OLD_SPEAKER = re.compile(r'^\{%- set bot = speaker \| default\(("(?:\\.|[^"\\])*"), true\) %\}')
_REASONS = re.compile(r"\{%- set (enable_thinking|thinking) = \1 \| default\(true\) -%\}")


def open_chat(
    source: ModelFiles, config: JsonConfig, loaded: LoadedTokenizer, positions: int
) -> tuple[ChatTokenizer, SampleLayout]:
    """Returns a chat model's tokenizer, with its template, and a sample layout that uses all of its positions.

    A model that megaplato exported gets back its speaker, system prompt and reasoning setting.
    """
    inner = tokenizers.Tokenizer.from_buffer(loaded.description)
    stops = _stop_tokens(source, config, loaded, inner)
    named = ({"eos_token": stops[0]} if stops else {}) | loaded.named
    settings = dict(loaded.settings)
    listed = settings.pop("chat_template", None)
    jinja = None if source.template else _own_template(source, listed)
    if not jinja:
        jinja = given_template(source.template or _fallback_template_name(source, inner), named)
        settings.pop("response_template", None)  # it describes the replies of the model's own template
    jinja, system = without_system(jinja)
    jinja, speaker = _without_speaker(jinja)

    files = {DESCRIPTION_FILE: loaded.description, TEMPLATE_FILE: jinja.encode()}
    files[CONFIG_FILE] = json.dumps(settings, indent=2).encode()
    try:
        tokenizer = ChatTokenizer.of(files, named, stops)
    except TemplateRefusalError as error:
        which = f"the template {source.template}" if source.template else "its chat template"
        lacks = source.template == "chatml" and not _has_chatml(inner)
        reason = f"its vocabulary lacks {' and '.join(own_templates.CHATML_TOKENS)}" if lacks else error
        raise UserError(f"{source.name} cannot be trained in {which}: {reason}. {_REMEDY}") from None

    reserved = min(_RESERVED, positions // 4)
    return tokenizer, SampleLayout(
        max_context=positions - 2 * reserved,
        max_response=reserved,
        max_knowledge=reserved,
        style="thread",
        labels="names" if tokenizer.template.shows_names else "roles",
        speaker=None if speaker == ASSISTANT else speaker,
        system=system,
        reasoning=bool(_REASONS.search(jinja)),
    )


def given_template(option: str, named: Mapping[str, str]) -> str:
    """Returns the Jinja that --template means, for a tokenizer with these named tokens."""
    if option == "chatml":
        return own_templates.chatml()
    if option == "plain":
        return own_templates.plain(named.get("eos_token", ""))
    try:
        return _without_speaker(Path(expand_home(option)).read_text("utf-8-sig"))[0]
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "It is not UTF-8"
        raise UserError(f"The template {option} cannot be read: {reason}. {_REMEDY}") from None


def _stop_tokens(
    source: ModelFiles, config: JsonConfig, loaded: LoadedTokenizer, inner: tokenizers.Tokenizer
) -> list[str]:
    """Returns the stop tokens that the model's generation config, config and tokenizer name."""
    path = source.find_if_known("generation_config.json")
    given = [each.get("eos_token_id") for each in ([JsonConfig(path), config] if path else [config])]
    ids = [id_ for each in given for id_ in (each if isinstance(each, list) else [each])]
    tokens = [inner.id_to_token(id_) for id_ in ids if isinstance(id_, int) and 0 <= id_ < inner.get_vocab_size()]
    return [*dict.fromkeys(filter(None, [*tokens, loaded.named.get("eos_token")]))]


def _own_template(source: ModelFiles, listed: Any) -> str | None:
    """Returns the model's own chat template, if it has one.

    Several named templates are combined as transformers chooses among them: `tool_use` if there are tools, and
    otherwise `default`.
    """
    paths = {"default": source.find(TEMPLATE_FILE), "tool_use": source.find_if_known(TOOL_USE_FILE)}
    by_name = {name: path.read_text("utf-8-sig", errors="replace") for name, path in paths.items() if path}
    if not by_name:  # template files override all that tokenizer_config.json lists
        if not listed:
            return None
        if isinstance(listed, list):
            listed = {each.get("name"): each.get("template") for each in listed}
        by_name = listed if isinstance(listed, dict) else {"default": listed}
    if not isinstance(by_name.get("default"), str):
        raise UserError(f"None of the chat templates of {source.name} is named default. {_REMEDY}")
    if "tool_use" not in by_name:
        return by_name["default"]
    # An empty string at either end keeps Jinja from trimming the white space there.
    tool_use, default = ("{{ '' }}" + by_name[name].removesuffix("\n") + "{{ '' }}" for name in ("tool_use", "default"))
    return f"{{% if tools %}}{tool_use}{{% else %}}{default}{{% endif %}}"


def _has_chatml(inner: tokenizers.Tokenizer) -> bool:
    special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
    return special.issuperset(own_templates.CHATML_TOKENS)


def _fallback_template_name(source: ModelFiles, inner: tokenizers.Tokenizer) -> str:
    name = "chatml" if _has_chatml(inner) else "plain"
    log.info("%s has no chat template, so it gets megaplato's %s template.", source.name, name)
    return name


def _without_speaker(jinja: str) -> tuple[str, str | None]:
    """Returns an exported group chat template without its speaker's name, which may be PII, and that name."""
    if found := _OLD_SPEAKER.search(jinja):
        variable = f"default_speaker | default({literal(ASSISTANT)})"
        return jinja[: found.start(1)] + variable + jinja[found.end(1) :], json.loads(found[1])
    if found := _SPEAKER.search(jinja):
        return with_defaults(jinja, {"default_speaker": ASSISTANT}), json.loads(found[1], strict=False)
    return jinja, None
