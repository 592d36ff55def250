"""Decides what becomes of tool calls and reasoning, which a model's chat template may not support.

Training on a reply that follows a tool's result, without that result, would teach the model to invent it.
"""

import logging
from typing import NamedTuple

from megaplato.errors import UserError
from megaplato.ingest.database import Database
from megaplato.ingest.linking import find_roots
from megaplato.ingest.preparing.splits import IS_SAMPLE
from megaplato.text.tokenizers import Tokenizer
from megaplato.text.tokenizers.chat import ChatTokenizer

log = logging.getLogger(__name__)

_USES_TOOL = "called NOTNULL OR is_result"  # SQL, of a row of `spooled`
_REMEDY = (
    "To train on them, start from a chat model whose template has tools, or give --template chatml to `finetune` or "
    "`import hf`."
)
_OPENS_WITH_THOUGHT = r"regexp_matches(text, '^\s*<think>') AND NOT regexp_matches(text, '^\s*<think>\s*(</think>|$)')"


class KeptExtras(NamedTuple):
    """Which optional parts of the messages go into the corpus."""

    tools: bool  # their definitions, calls and results
    reasoning: bool


def kept_extras(db: Database, tokenizer: Tokenizer | None) -> KeptExtras:
    """Returns what the data has and the template supports. Asking the template loads transformers, so it is lazy."""
    ((has_tools, has_reasoning),) = db.run(
        f"SELECT bool_or(tools NOTNULL OR {_USES_TOOL}), bool_or(has_reasoning) FROM spooled"
    )
    if not isinstance(tokenizer, ChatTokenizer):
        return KeptExtras(False, False)
    template = tokenizer.template
    return KeptExtras(bool(has_tools and template.holds_tools), bool(has_reasoning and template.holds_reasoning))


def mark_tool_use(db: Database) -> None:
    """Makes `tool_use`: the `row` of each call and result, and of every message beneath one."""
    db.create("tool_use", f"SELECT row FROM spooled WHERE {_USES_TOOL}")
    if db.value("SELECT count(*) FROM tool_use"):
        # With each call cut from its parent, it is the root of all that lies beneath it.
        find_roots(db, "SELECT row, if(row IN (FROM tool_use), NULL, parent) AS parent FROM messages")
        db.create("tool_use", "SELECT row FROM tops WHERE top IN (FROM tool_use)")


def exclude_unsupported(db: Database, kept: KeptExtras, tokenizer: Tokenizer | None) -> None:
    """Takes replies that depend on a tool out of the loss, unless tools are kept, and warns of what is lost."""
    has_template = isinstance(tokenizer, ChatTokenizer)
    lacks = "this model's chat template does not support" if has_template else "only a chat template supports"
    db.create("excluded", f"SELECT row FROM messages WHERE {not kept.tools} AND {IS_SAMPLE} AND row IN (FROM tool_use)")
    if count := db.value("SELECT count(*) FROM excluded"):
        splits = db.run(f"SELECT DISTINCT split FROM messages WHERE {IS_SAMPLE} ORDER BY split")
        db.run("UPDATE messages SET target = false WHERE row IN (FROM excluded)")
        for (split,) in splits:
            if not db.value(f"SELECT count(*) FROM messages WHERE {IS_SAMPLE} AND split = ?", split):
                raise UserError(
                    f"Every reply in the {split} files calls a tool or follows a call, and {lacks} tools. {_REMEDY}"
                )
        log.warning(
            "%s reply(s) call a tool or follow a call, and are not trained on, since %s tools. %s",
            f"{count:,}",
            lacks,
            _REMEDY,
        )
    if kept.tools and (count := _count_replies(db, "true", "called NOTNULL AND tools ISNULL")):
        log.warning(
            "%s reply(s) call a tool, and their chats define none. A request offers its tools in the prompt, so the "
            'model should be trained with them too: give each chat its "tools".',
            f"{count:,}",
        )
    if not kept.reasoning and (count := _count_replies(db, "true", "has_reasoning")):
        log.warning(
            "%s reply(s) are trained on without their reasoning, since %s it. Qwen3's template does.",
            f"{count:,}",
            lacks,
        )


def count_tool_use(db: Database, kept: KeptExtras) -> dict[str, int]:
    """Returns, for the report, how many training replies have reasoning, and how many calls they all make.

    It also has how many replies of any split are left out, since they depend on a tool.
    """
    calls = f"""SELECT coalesce(sum(len(string_split(called, chr(10))) - 1), 0) FROM spooled
        WHERE called NOTNULL AND row IN (SELECT row FROM messages WHERE {IS_SAMPLE} AND split = 'train')"""
    reasons = f"has_reasoning OR ({_OPENS_WITH_THOUGHT})" if kept.reasoning else _OPENS_WITH_THOUGHT
    return {
        "replies_with_reasoning": _count_replies(db, "split = 'train'", reasons),
        "tool_calls": db.value(calls) if kept.tools else 0,
        "replies_lacking_tools": db.value("SELECT count(*) FROM excluded"),
    }


def _count_replies(db: Database, of_messages: str, of_spooled: str) -> int:
    return db.value(
        f"""SELECT count(*) FROM messages
        WHERE {IS_SAMPLE} AND {of_messages} AND row IN (SELECT row FROM spooled WHERE {of_spooled})"""
    )
