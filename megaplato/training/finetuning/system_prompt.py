"""Chooses a fine-tune's system prompt, data.system, for the conversations that have none.

It is the first of: the run's own, if it has begun; --system or data.system; the starting model's; and "You are NAME."
if all replies are one person's. A starting model's prompt that only names a person is replaced by that last one.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megaplato.config import DataConfig
from megaplato.data.corpus import read_report
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import template_of
from megaplato.data.mixture import has_knowledge
from megaplato.errors import UserError
from megaplato.ingest.preparing.assistants import is_role
from megaplato.ingest.privacy.pii import is_pii_name
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.terminal import printable
from megaplato.text.chinese import han_count
from megaplato.text.templates.template import ChatTemplate
from megaplato.training.defaults import normalise_system_prompt

log = logging.getLogger(__name__)

# What readers call speakers who have no names, and what tables call the two sides of a help desk.
_NOT_A_PERSON = re.compile(r"(?i)[a-z]|\d{1,3}|(role|speaker)[ _]?\w|sys(tem)?|usr|agent|customer|support|客服")
# What stands for the name of a person: the owner of an export, or someone who has been renamed.
_NO_NAME = re.compile(r"(?i)me|you|我|person \d+|\d+")
_LONGEST_NAME = 60  # characters
_NAMELESS = "You are a person in a chat."
# A prompt that says no more than a name, as those that are chosen here do.
_OF_ONE_PERSON = re.compile(rf"You are (?!(a|an|the) )\S+( [^\sa-z]\S*)*\.|你是[^，。]{{1,4}}。|{re.escape(_NAMELESS)}")


def choose_system(
    data: DataConfig, option: str | None, is_key_given: bool, saved: dict[str, Any], masks: Sequence[str] = ()
) -> None:
    """Sets data.system, and says what it is. `option` is --system, and `saved` has the keys of a run that has begun."""
    if option is not None:
        if is_key_given:
            raise UserError("--system sets data.system, so give only one of them.")
        data.system = option
        normalise_system_prompt(data, is_given=True)
    is_given = is_key_given or option is not None
    if saved:
        if is_given and data.system != saved.get("data.system"):
            raise UserError(
                "The run began with another system prompt, and stays as it is. Leave out --system and data.system to "
                "go on with it. For a new run, choose another --out."
            )
        data.system = saved.get("data.system")
    if not style_of(data).is_templated:
        return
    corpus = Path(data.path)
    template = template_of(data, open_tokenizer(corpus))
    source = "" if is_given or saved else ", as in the starting model"
    is_open = not data.system or _OF_ONE_PERSON.fullmatch(data.system)  # which may name someone else
    may_choose = is_open and template.holds_system and not (is_given or saved or has_knowledge(data.path))
    if may_choose and (own := _for_one_person(read_report(corpus), template, masks)):
        data.system, source = own, ", since all replies are one person's"
    if data.system:
        advice = " --system TEXT sets another, and --system '' none." if source else ""
        log.info('Conversations with no system prompt get "%s"%s.%s', printable(data.system), source, advice)
        if not template.holds_system:
            log.info("This chat template has no system role, so a system prompt opens the user's first turn.")


def _for_one_person(report: dict[str, Any], template: ChatTemplate, masks: Sequence[str]) -> str | None:
    """Returns a prompt if the corpus's replies are all by one person. The template's own would name an assistant."""
    speaker, replies = next(iter(report["replies_by_speaker"].items()), ("", None))
    name = " ".join(speaker.split())
    if replies != report["splits"]["train"]["samples"] or is_role(name) or _NOT_A_PERSON.fullmatch(name):
        return None
    is_usable = len(name) <= _LONGEST_NAME and template.is_plain_text(name)
    is_masked = any(text.casefold() in name.casefold() for text in masks)
    if _NO_NAME.fullmatch(name) or is_pii_name(name) or is_masked or not is_usable:
        return _NAMELESS
    return f"你是{name}。" if han_count(name) else f"You are {name.removesuffix('.')}."
