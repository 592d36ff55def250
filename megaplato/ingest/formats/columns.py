"""Finds which column of a table holds what.

A field is something that the table reader needs, such as the speaker, and a column is what a file calls it, such as
author_id. --column FIELD=NAME says which is which, and patterns of common names find the rest.
"""

import logging
import re
from collections.abc import Collection
from functools import lru_cache

from megaplato.errors import UserError
from megaplato.ingest.formats.marks import LOSS_FLAGS
from megaplato.ingest.options import OF_MESSAGES, OF_PAIRS
from megaplato.ingest.values import plain

log = logging.getLogger(__name__)

_TALK = "(message)?(thread|conversation|conv|convo|dialogue|dialog|chat|session|ticket|case|tree|room)"
# The two sides of a preference record, as `plain` spells them.
CHOSEN = ("chosen", "chosenresponse", "chosenmessages", "responsechosen", "preferredoutput")
REJECTED = ("rejected", "rejectedresponse", "rejectedmessages", "responserejected", "nonpreferredoutput")

_MESSAGE = "(message|msg|utterance|utt|tweet|comment|post|status)"
_PERSON = "(speaker|author|sender|from|user|participant|character)"
# For each field, patterns for the plain name of its column, the likeliest first.
_PATTERNS = {
    "text": [
        f"text|utterance|message|content|body|msg|{_MESSAGE}(text|body|content)|fulltext|内容|消息|文本|消息内容",
        "comment|tweet|sentence|line",
    ],
    "speaker": [
        "speaker",
        f"{_PERSON}(id|name)?|fromuser|screenname|说话人|发言人|发送者|发送人|用户",
        "role|角色",
        f"{_PERSON}(type|role)|name|nick(name)?|who|昵称",
    ],
    "thread": [
        f"{_TALK}(id|no|number|idx|index|key)|thread|linkid|rootid|会话id|对话id|会话|对话编号",
        _TALK,
        "channel(id|name)?",
        f"{_TALK}(session(id)?|uuid|guid|sid|num|nr|ref|reference|identifier)|工单号|工单id|会话编号",
    ],
    "id": [f"{_MESSAGE}id|消息id", "id|uuid"],
    "parent": [f"parent{_MESSAGE}?(id|uuid)?|(in)?(reply|response|replies)to{_MESSAGE}?(id)?"],
    "time": [
        "timestamp(ms)?|datetime|created(at|utc|on)?|sent(at|on)?|(create|send|sent)time|ts|时间|发送时间",
        "time",
        "date|日期",
        "dateunixtime",
    ],
    "turn": ["turn(id|no|number|idx|index)?|utteranceidx|seq(uence)?"],
    "split": ["split"],
    "context": [
        "context|src|prompt|question|query|instruction|问题|问|上下文",
        "input",
        "history",
        "source|post|user|human|q",
        "(user|customer)(input|message|query)",
    ],
    "history": ["history"],
    "input": ["input"],
    "response": [
        "response|tgt|reply|answer|output|completion|回答|答|答案|回复",
        "target|assistant|bot|utterance|a",
        "chosen|(assistant|bot|agent)(response|reply|message)",
        "|".join(CHOSEN),
    ],
    "rejected": ["|".join(REJECTED)],
    "rating": [
        "(user|human)?(thumbs?|rating)|评分|评价",
        "(user|human)?(feedback|vote)|stars|反馈",
        "(is|user|human)?thumbs?(up|down)",
    ],
    "knowledge": ["knowledge|persona|personas|system|systemprompt", "system(message|instruction)"],
    "target": ["target", "ktotag", "|".join(LOSS_FLAGS)],
    "role": ["role"],
    "forum": ["forum|subreddit"],
    "date": ["date|日期"],
    "label": ["ktotag", "label", "|".join(LOSS_FLAGS)],
    "private": ["private"],
    "quote": [],
}
# Taking the wrong one of two such columns would silently spoil the corpus.
_NEVER_GUESSED = ("text", "context", "response", "thread", "parent")

Columns = dict[str, str]  # each field's column


def candidates(field: str, names: Collection[str]) -> list[str]:
    """Returns the names that may stand for the field. Only the likeliest pattern that matches any name counts."""
    for pattern in _PATTERNS[field]:
        if matches := [name for name in names if re.fullmatch(pattern, plain(name))]:
            return matches
    return []


def recognised(names: Collection[str]) -> frozenset[str]:
    """Returns the fields that these names may stand for."""
    return frozenset().union(*map(_fields_for, names))


@lru_cache(4096)
def _fields_for(name: str) -> frozenset[str]:
    return frozenset(field for field in _PATTERNS if candidates(field, [name]))


def fields_of(names: Collection[str], given: Columns, needs_replies: bool) -> tuple[str, ...]:
    """Returns the fields of a table of messages or of pairs, whichever these columns fit, or none."""
    plain_names = {plain(name) for name in names} - {""}

    def has(field: str) -> bool:
        return plain(given[field]) in plain_names if field in given else bool(candidates(field, names))

    # A table that has a column of texts too gets a closer look in `table_kinds.py`.
    is_plainly_pairs = not has("text") or "context" in plain_names or "context" in given
    if "text" not in given and has("context") and has("response") and is_plainly_pairs:
        return OF_PAIRS
    if has("text") and not given.keys() & {"context", "response"}:
        return OF_MESSAGES
    return OF_PAIRS if has("context") and not needs_replies else ()


def find_columns(names: Collection[str], fields: tuple[str, ...], given: Columns, source: str) -> Columns:
    """Returns each field's column. What the user has `given` comes first, and an empty name there means none."""
    columns: Columns = {}
    for field, wanted in given.items():
        if not wanted:
            continue
        is_exact = wanted in names or wanted.startswith("..")  # ../id is not id
        matches = [name for name in names if name == wanted or (not is_exact and plain(name) == plain(wanted))]
        if not matches or field not in fields:
            problem = f"has no use for the field {field}" if matches else f"has no column {wanted}"
            raise UserError(f"{source}: this table {problem}. Its columns are: {', '.join(names)}.")
        columns[field] = matches[0]
    for field in fields:
        if field in given:
            continue
        matches = candidates(field, [name for name in names if name not in columns.values()])
        if len(matches) > 1 and field in _NEVER_GUESSED:
            raise UserError(
                f"{source}: the {field} could be in {' or '.join(matches)}. Choose with --column {field}=NAME."
            )
        if matches:
            columns[field] = min(matches)
    return columns


def describe(columns: Columns, names: Collection[str], source: str) -> None:
    """Logs which columns are used, unless all are, and each is named after its field."""
    unused = [name for name in names if name not in columns.values()]
    if unused or any(plain(name) not in (field, "src", "tgt") for field, name in columns.items()):
        mapping = ", ".join(f"{field}={name}" for field, name in columns.items())
        log.info("%s: reading %s%s.", source, mapping, f"; not using {', '.join(unused)}" if unused else "")
