"""Turns a dialogue, as callers pass it in Python or over HTTP, into a request for the next reply."""

from collections.abc import Sequence
from typing import Any

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.inference.tools import as_dict, calls_of, encodable, result_of
from megaplato.text.message import Extras
from megaplato.text.templates.constraints import ASSISTANT, USER
from megaplato.text.templates.writing import STRANGER

Turns = Sequence[Any]  # each a text, a (speaker, text) tuple, or OpenAI's message as a dict or as its SDK's object

_PERSONA = "your persona: "  # the prefix that PLATO-2 was trained with
_SYSTEM_ROLES = ("system", "developer")
_RESULT_ROLES = ("tool", "function")


def request_for(
    turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str], usual: str | None = None
) -> Utterance:
    """Returns the reply to generate, as an empty utterance that is linked to its context.

    The arguments are those of `Chatbot.reply`. `usual` is the default speaker of a model whose samples show speakers'
    names, and None for other models. `speaker`, or a name on the assistant's latest turn, overrides it.
    """
    turns = [as_dict(turn) for turn in _listed(as_dict(turns))]
    messages = [turn for turn in turns if isinstance(turn, dict)]
    if usual:
        names = (each.get("name") for each in reversed(messages) if each.get("role") == ASSISTANT)
        speaker = encodable(speaker or next(filter(None, names), usual))
    elif messages:
        speaker = speaker or ASSISTANT
    facts = [encodable(fact) for fact in _listed(knowledge)]
    facts += [_text_of(each.get("content")) for each in messages if each.get("role") in _SYSTEM_ROLES]
    last = None
    for turn in turns:
        if isinstance(turn, tuple) and len(turn) == 2:
            name, text = turn
            shown = {ASSISTANT: speaker, USER: STRANGER}.get(name, name) if usual else name
            last = Utterance(encodable(text), last, shown)
        elif not isinstance(turn, dict):
            last = Utterance(encodable(turn), last)
        elif _is_turn(turn):
            last = _utterance_of(turn, last, _speaker_of(turn, speaker, bool(usual)))
    if last is None and not any(each.get("role") in _SYSTEM_ROLES for each in messages):
        raise UserError("A dialogue needs at least one turn to reply to, or a system message.")
    traits = [encodable(trait).removeprefix(_PERSONA) for trait in _listed(persona)]
    preamble = (*(_PERSONA + trait for trait in traits), *facts)
    request = Utterance("", last, speaker, knowledge=(*traits, *facts), preamble=preamble)
    if usual:
        _name_every_turn(request)
    return request


def _is_turn(message: dict[str, Any]) -> bool:
    """Returns whether a message is a turn. A system message is not, nor is an assistant's with only null content."""
    role = message.get("role")
    if role in _SYSTEM_ROLES:
        return False
    is_null = "content" in message and message["content"] is None
    return (
        role != ASSISTANT or not is_null or any(message.get(key) for key in ("refusal", "tool_calls", "function_call"))
    )


def _utterance_of(message: dict[str, Any], before: Utterance | None, speaker: str | None) -> Utterance:
    content = message.get("refusal") or message.get("content")
    if message.get("role") in _RESULT_ROLES:
        if before is None or not (before.extras.calls or before.extras.result_of):
            raise UserError("A tool's message must follow the assistant's message that has its call in tool_calls.")
        text = "" if content is None else _text_of(content)
        return Utterance(text, before, before.speaker, extras=Extras(result_of=result_of(message)))
    if message.get("role") != ASSISTANT:
        return Utterance(_text_of(content), before, speaker)
    extras = Extras(encodable(message.get("reasoning_content") or message.get("reasoning") or ""), calls_of(message))
    return Utterance("" if extras.calls and content is None else _text_of(content), before, speaker, extras=extras)


def _speaker_of(message: dict[str, Any], responder: str | None, shows_names: bool) -> str | None:
    """Returns a message's speaker.

    For a model that shows no names, the role decides whether a turn is the model's own, and names only tell the other
    speakers apart.
    """
    role, name = message.get("role"), message.get("name")
    if shows_names:
        return name or (responder if role == ASSISTANT else STRANGER)
    return f"{role} {name}" if name and role not in (ASSISTANT, responder) else role


def _text_of(content: object) -> str:
    """Returns the text of a message's content, which is a string or a list of parts."""
    if not isinstance(content, list):
        return encodable(content)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "refusal"):
            raise UserError(
                f'The model reads only parts like {{"type": "text", "text": "Hi"}}, and one is {kind!r:.40}.'
            )
    return "\n".join(encodable(part.get(part["type"])) for part in content)


def _name_every_turn(request: Utterance) -> None:
    """Names the turns that have no speaker. Counting back, they alternate between a stranger and the responder."""
    for distance, turn in enumerate(request.history(), 1):
        unnamed = STRANGER if distance % 2 else request.speaker
        turn.speaker = unnamed if turn.speaker is None else encodable(str(turn.speaker))


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    """Returns `items` as a sequence. Callers may pass a single item instead of a list, or None for an empty one."""
    return [items] if isinstance(items, str | dict) else items or ()
