"""megaplato's own format: JSON Lines, a message a line."""

import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from megaplato.data.message import MAX_ROLE, Message
from megaplato.data.readers.lines import Line

log = logging.getLogger(__name__)

_REQUIRED = ("thread", "id", "parent", "text")
_KNOWN = {*_REQUIRED, "speaker", "knowledge", "target", "role"}


def read_native(lines: Iterable[Line]) -> Iterator[Message]:
    known = set(_KNOWN)
    for line in lines:
        record = _record(line)
        if unknown := record.keys() - known:
            log.warning("%s: ignoring the key %s, here and below.", line.source, ", ".join(sorted(unknown)))
            known |= unknown
        try:
            yield _message(record, line.source)
        except ValueError as error:
            raise line.error(f"{error}.") from None


def _record(line: Line) -> dict[str, Any]:
    try:
        record = json.loads(line.text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise line.error(
            f"this is not JSON ({error.msg}, at column {error.colno}). Each line must be one whole JSON object."
        ) from None
    except (ValueError, RecursionError) as error:
        raise line.error(f"{error}.") from None
    if not isinstance(record, dict):
        raise line.error("each line must be one JSON object.")
    if missing := [key for key in _REQUIRED if key not in record]:
        raise line.error(
            f"the message has no {', '.join(missing)}. Its keys are: {', '.join(record) or 'none'}. "
            "A message needs thread, id, parent (null at a root) and text."
        )
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)} is given twice")
    return record


def _message(record: dict[str, Any], source: str) -> Message:
    thread, id_, parent, speaker = (_name(key, record.get(key)) for key in ("thread", "id", "parent", "speaker"))
    if thread is None or id_ is None:
        raise ValueError(f"{'thread' if thread is None else 'id'} is empty")
    knowledge, target, role = (record.get(key) for key in ("knowledge", "target", "role"))
    if not isinstance(knowledge, list | None):
        raise ValueError(f"knowledge must be a list of sentences, not {_shown(knowledge)}")
    if not isinstance(target, bool | None):
        raise ValueError(f"target must be true or false, not {_shown(target)}")
    if role is not None and (isinstance(role, bool) or role not in range(MAX_ROLE + 1)):
        raise ValueError(f"role must be a whole number from 0 to {MAX_ROLE}, not {_shown(role)}; names go in speaker")
    sentences = tuple(_text("knowledge", sentence) for sentence in knowledge or ())
    text = _text("text", record["text"])
    return Message(thread, id_, parent, speaker, text, sentences, target is not False, role and int(role), source)


def _name(key: str, value: Any) -> str | None:
    """12, 12.0 and "12" are one name: exporters turn a column of numbers with gaps into floats."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if value is None or value == "":
        return None
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string or a whole number, not {_shown(value)}")
    return _text(key, value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string, not {_shown(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{key} holds half of a character, {_shown(value[error.start])}") from None
    return value


def _shown(value: Any) -> str:
    return json.dumps(value)[:60]
