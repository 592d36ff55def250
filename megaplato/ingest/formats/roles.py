"""The roles of a chat's turns, and the keys of their texts, as `plain` spells them."""

from typing import Any

from megaplato.ingest.values import first_of, plain

TEXT = ("content", "value", "text", "message", "utterance", "body")  # the likeliest first

INSTRUCTS = ("system", "developer")
ASKS = ("user", "human")
ANSWERS = ("assistant", "gpt", "model", "bot")
CALLS = ("functioncall", "toolcall")
RESULTS = ("tool", "function", "observation", "functionresponse", "toolresponse", "ipython", "environment")
MACHINES = CALLS + RESULTS


def role_of(turn: Any) -> str:
    return plain(str(first_of(turn, ("role", "from")))) if isinstance(turn, dict) else ""
