"""From a dialogue as people pass it, in Python or over HTTP, to the reply that is to be written."""

from collections.abc import Sequence
from typing import Any

from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.text.templates.template import ASSISTANT, USER

Turns = Sequence[str | tuple[str, str] | dict[str, Any]]

_PERSONA = "your persona: "  # as PLATO-2 was taught to read it
_SYSTEM_ROLES = ("system", "developer")


def request_for(
    turns: Turns, speaker: str | None, persona: Sequence[str], knowledge: Sequence[str], usual: str | None = None
) -> Utterance:
    """The arguments are those of `Chatbot.reply`.

    `usual` is whom a model that shows names speaks as, unless `speaker` or the assistant's last turn names another.
    """
    turns = list(_listed(turns))
    messages = [turn for turn in turns if isinstance(turn, dict)]
    if messages and not speaker:
        names = (each.get("name") for each in reversed(messages) if usual and each.get("role") == ASSISTANT)
        speaker = next(filter(None, names), ASSISTANT)
    facts = [_encodable(fact) for fact in _listed(knowledge)]
    facts += [_text_of(each.get("content")) for each in messages if each.get("role") in _SYSTEM_ROLES]
    last = None
    for turn in turns:
        if isinstance(turn, tuple) and len(turn) == 2:
            name, text = turn
            last = Utterance(_encodable(text), last, name)
        elif not isinstance(turn, dict):
            last = Utterance(_encodable(turn), last)
        elif _is_spoken(turn):
            text = _text_of(turn.get("refusal") or turn.get("content"))
            last = Utterance(text, last, _speaker_of(turn, speaker, bool(usual)))
    if last is None and not any(each.get("role") in _SYSTEM_ROLES for each in messages):
        raise UserError("A dialogue needs at least one turn to reply to, or a system message.")
    traits = [_encodable(trait).removeprefix(_PERSONA) for trait in _listed(persona)]
    preamble = (*(_PERSONA + trait for trait in traits), *facts)
    request = Utterance("", last, speaker, knowledge=(*traits, *facts), preamble=preamble)
    if usual:
        _name_the_assistant(request, usual)
    return request


def _is_spoken(message: dict[str, Any]) -> bool:
    """Whether a message is a turn. One that has a null content or only calls a tool is not, unless it is a user's."""
    role = message.get("role")
    if role in _SYSTEM_ROLES:
        return False
    if role == USER or message.get("content") or message.get("refusal"):
        return True
    is_null = "content" in message and message["content"] is None
    return not (is_null or message.get("tool_calls") or message.get("function_call"))


def _speaker_of(message: dict[str, Any], responder: str | None, shows_names: bool) -> str | None:
    """To a model that shows no names, the role says whether a turn is its own, and names only tell the others apart."""
    role, name = message.get("role"), message.get("name")
    if shows_names:
        return name or role
    return f"{role} {name}" if name and role not in (ASSISTANT, responder) else role


def _text_of(content: object) -> str:
    """Of a message, whose content is a text or a list of parts."""
    if not isinstance(content, list):
        return _encodable(content)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "refusal"):
            raise UserError(
                f'The model reads only parts like {{"type": "text", "text": "Hi"}}, and one is {kind!r:.40}.'
            )
    return "\n".join(_encodable(part.get(part["type"])) for part in content)


def _name_the_assistant(request: Utterance, usual: str) -> None:
    """Gives the responder's name to the assistant's turns, and to every other one of those that have no speaker."""
    request.speaker = usual if request.speaker in (None, ASSISTANT) else _encodable(request.speaker)
    for distance, turn in enumerate(request.history(), 1):
        if turn.speaker is None:
            turn.speaker = USER if distance % 2 else request.speaker
        else:
            turn.speaker = request.speaker if turn.speaker == ASSISTANT else _encodable(str(turn.speaker))


def _listed(items: Sequence[Any]) -> Sequence[Any]:
    """One item may be given in place of a list, and None in place of an empty one."""
    return [items] if isinstance(items, str | dict) else items or ()


def _encodable(text: object) -> str:
    """Bytes that are not text arrive from a terminal as lone surrogates, which no tokenizer takes."""
    if not isinstance(text, str):
        raise TypeError(f"A turn is a string or a (speaker, text) tuple, and a sentence is a string; not {text!r:.60}.")
    return text.encode(errors="replace").decode()
