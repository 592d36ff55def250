"""Splits a message with reasoning, tool calls or a tool result into passages, each searched for PII on its own.

JSON is not searched as it is written, since an escape can hide PII and a replacement can break the syntax. Each
string and number is a passage of its own, with its key as a cue:

    {"user": {"phone_number": 6125550134}}   ->   phone number: "6125550134"
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from megaplato.ingest.privacy.pii import find_pii
from megaplato.ingest.privacy.span import PiiSpan
from megaplato.text.message import Extras

_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?", re.ASCII)
_JSON_TOKEN = re.compile(rf'(?P<string>"(?:[^"\\]|\\.)*+")(?P<colon>\s*:)?|{_NUMBER.pattern}', re.ASCII)
_BETWEEN_WORDS = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_LONGEST_LABEL = 40  # characters
_SURROGATE = re.compile("[\ud800-\udfff]")
_BETWEEN_PASSAGES = "\n\0\n"
# The keys of numbers that identify objects, such as orders. A person's id may well be their phone number.
_ITEM_KEY = re.compile(
    r"(?i)\b(?:(?:item|product|variant|order|invoice|tracking|shipment|parcel|transaction|booking|reservation|ticket"
    r"|serial|reference)s?(?: (?:id|number|no|code)s?)?|sku|isbn|amount|total|price|balance|timestamp)$"
)


class Passage(NamedTuple):
    text: str
    label: str = ""  # the words of the JSON key whose value it is

    def pii_spans(self, question: str, with_public: bool) -> list[PiiSpan]:
        """Returns the PII spans in its text. `question` is the message that the text answers."""
        if not self.label:
            return find_pii(self.text, question, with_public=with_public)
        opening = f'{self.label}: "'
        spans = find_pii(f'{opening}{self.text}"', with_public=with_public)
        clamped = (
            span._replace(start=max(span.start - len(opening), 0), end=min(span.end - len(opening), len(self.text)))
            for span in spans
        )
        return [span for span in clamped if span.start < span.end]

    @property
    def is_item_number(self) -> bool:
        return self.text.isdecimal() and bool(_ITEM_KEY.search(self.label))


Change = Callable[[Passage], str]  # gives the text to put in a passage's place
Replacement = tuple[int, int, str]  # a start offset, a stop offset, and the new text


def changed_json(text: str, change: Change, label: str = "") -> str:
    """Returns the JSON with `change` applied to each passage. Text that is not JSON is a single passage."""
    if not _is_json(text):
        return change(Passage(text, label))

    def changed_token(token: re.Match[str]) -> str:
        nonlocal label
        if not token["string"]:
            new = change(Passage(token[0], label))
            return new if _NUMBER.fullmatch(new) else json.dumps(new)  # a mask, or a surrogate that begins with 0
        old = _SURROGATE.sub("\ufffd", json.loads(token["string"], strict=False))
        if token["colon"]:
            new = change(Passage(old))
            label = _label_of(old)
        else:
            new = changed_json(old, change, label) if old.startswith(("{", "[")) else change(Passage(old, label))
        return token[0] if new == old else json.dumps(new, ensure_ascii=token[0].isascii()) + (token["colon"] or "")

    return _JSON_TOKEN.sub(changed_token, text)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


@lru_cache(1024)
def _label_of(key: str) -> str:
    return _BETWEEN_WORDS.sub(" ", key[-_LONGEST_LABEL:])


def _changed(text: str, extras: Extras, change: Change) -> tuple[str, Extras]:
    text = changed_json(text, change) if extras.result_of else change(Passage(text))
    reasoning = change(Passage(extras.reasoning))
    calls = tuple(call._replace(arguments=changed_json(call.arguments, change)) for call in extras.calls)
    return text, extras._replace(reasoning=reasoning, calls=calls)


def passages_of(text: str, extras: Extras) -> list[Passage]:
    """Returns a message's passages. Unless it is a tool's result, the first is its text."""
    found: list[Passage] = []

    def note(passage: Passage) -> str:
        found.append(passage)
        return passage.text

    _changed(text, extras, note)
    return found


def joined(passages: Iterable[Passage]) -> str:
    """Returns a message's passages as one text. The offsets of its PII spans refer to this text."""
    return _BETWEEN_PASSAGES.join(passage.text for passage in passages)


def with_offsets(passages: Iterable[Passage]) -> Iterator[tuple[int, Passage]]:
    """Yields each passage with its offset in `joined`."""
    offset = 0
    for passage in passages:
        yield offset, passage
        offset += len(passage.text) + len(_BETWEEN_PASSAGES)


def replaced(text: str, replacements: Iterable[Replacement]) -> str:
    """Returns the text with these replacements, which are in order and do not overlap."""
    parts: list[str] = []
    done = 0
    for start, stop, new in replacements:
        parts += text[done:start], new
        done = stop
    return "".join((*parts, text[done:]))


def with_replacements(text: str, extras: Extras, replacements: Sequence[Replacement]) -> tuple[str, Extras]:
    """Returns a message's text and extras after replacements whose offsets refer to `joined`."""
    left = list(reversed(replacements))
    offset = 0

    def change(passage: Passage) -> str:
        nonlocal offset
        own = []
        while left and left[-1][0] < offset + len(passage.text):
            start, stop, new = left.pop()
            own.append((start - offset, stop - offset, new))
        offset += len(passage.text) + len(_BETWEEN_PASSAGES)
        return replaced(passage.text, own)

    return _changed(text, extras, change)
