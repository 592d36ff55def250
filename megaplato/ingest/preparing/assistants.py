"""In chats with an assistant, puts only the assistant's replies in the loss. The users' turns are context."""

import logging
import re

from megaplato.ingest.database import Database
from megaplato.ingest.preparing.splits import IS_REPLY

log = logging.getLogger(__name__)

# Where a chat has several speakers in one role, its format's reader puts a name after the role.
_ASSISTANT = r"(assistant|gpt)( .*)?|(?i:assistant)"
# These may be people, or one member of a group, so they count only opposite a user.
_LIKELY_ASSISTANT = r"(?i)model|bot|chatbot|ai|gpt|chatgpt|claude|gemini|助手|机器人"
_USER = r"(user|human|prompter)( .*)?|(?i:user|human)|用户"

_ROLES = """
SELECT row, thread, role FROM (SELECT row, thread FROM messages) JOIN (
    SELECT row, CASE
        WHEN regexp_full_match(speaker, ?) THEN 'assistant'
        WHEN regexp_full_match(speaker, ?) THEN 'likely'
        WHEN regexp_full_match(speaker, ?) THEN 'user'
    END AS role FROM spooled
) USING (row) WHERE role NOTNULL
"""
_ASSISTED = """
SELECT thread FROM roles GROUP BY thread
HAVING bool_or(role = 'assistant') OR (bool_or(role = 'likely') AND bool_or(role = 'user'))
"""
# A user whom nobody answered is still a user.
_CONTEXT = f"""
SELECT row FROM messages LEFT JOIN (SELECT row, role AS part FROM roles) USING (row) WHERE {IS_REPLY} AND (
    part = 'user' OR (part IS NULL AND thread IN (FROM assisted))
)
"""


def is_role(speaker: str) -> bool:
    """Returns whether a speaker's name is a chat role, such as "user" or "assistant"."""
    return any(re.fullmatch(role, speaker) for role in (_ASSISTANT, _LIKELY_ASSISTANT, _USER))


def keep_assistant_loss_only(db: Database, has_chosen: bool) -> bool:
    """Takes the turns that are not an assistant's out of the loss, and returns whether there were any.

    If the user `has_chosen` the replies, and none of those is an assistant's, they stay in the loss.
    """
    db.create("roles", _ROLES, _ASSISTANT, _LIKELY_ASSISTANT, _USER)
    db.create("assisted", _ASSISTED)
    if not db.value("SELECT count(*) FROM assisted"):
        return False
    db.create("context", _CONTEXT)
    count = db.value("SELECT count(*) FROM context")
    if not count or (has_chosen and count == db.value(f"SELECT count(*) FROM messages WHERE {IS_REPLY}")):
        return False
    db.run("UPDATE messages SET target = false WHERE row IN (FROM context)")
    log.info("%s turn(s) of an assistant's users are only context. --target-speaker . trains on all.", f"{count:,}")
    return True
