"""The roles of a chat's turns, and the keys of their texts, as `plain` spells them."""

import re
from typing import Any

from megaplato.ingest.values import first_of, plain

TEXT = ("content", "value", "text", "message", "utterance", "body", "parts")  # the likeliest first

INSTRUCTS = ("system", "developer")
ASKS = ("user", "human")
ANSWERS = ("assistant", "gpt", "model", "bot")
CALLS = ("functioncall", "toolcall")
RESULTS = ("tool", "function", "observation", "functionresponse", "toolresponse", "ipython", "environment")
MACHINES = CALLS + RESULTS
# What many people are called in turn. A, B and 1 are such labels too.
ANY_ROLE = re.compile(
    r"user|human|assistant|gpt|bot|chatbot|ai|model|system|customer|client|visitor|agent|support|operator|staff|admin"
    r"|doctor|patient|teacher|student|question|answer|me|you|self|them|other|(?:speaker|person|user)?[abq0-9]"
    r"|用户|助手|客户|顾客|客服|买家|卖家|医生|患者|我|对方"
)
ACTION = "action"  # in ABCD, the speaker of what the agent's software did


def are_labelled(turns: Any, *, by_names: bool = True) -> bool:
    """Returns whether these are turns as [speaker, text], and not exchanges as [question, answer].

    Speakers are known by being roles or, with `by_names`, by speaking again and again.
    """
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        return False
    speakers = {str(speaker) for speaker, _ in turns}
    are_roles = all(len(name) > 1 and (ANY_ROLE.fullmatch(plain(name)) or name == ACTION) for name in speakers)
    return len(speakers) > 1 and (are_roles or (by_names and 2 * len(speakers) <= len(turns) + 1))


def role_of(turn: Any) -> str:
    return plain(str(first_of(turn, ("role", "from")))) if isinstance(turn, dict) else ""
