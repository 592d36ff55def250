"""Finds the personal data (PII) in one text. Names and street addresses have no fixed form, and are not found."""

import re
from collections.abc import Iterable, Iterator

from megaplato.ingest.privacy.keys import KEY_CUE, find_keys
from megaplato.ingest.privacy.numbers import CUES, find_numbers
from megaplato.ingest.privacy.passwords import PASSWORD_CUE, find_passwords
from megaplato.ingest.privacy.span import PiiSpan
from megaplato.text.chinese import CHINESE

KINDS = {
    "email": "e-mail address(es)",
    "phone": "phone number(s)",
    "card": "card number(s)",
    "iban": "IBAN(s)",
    "id": "national ID(s)",
    "password": "password(s)",
    "key": "key(s)",
    "link": "link(s)",
    "handle": "handle(s)",
}
NUMBER_KINDS = ("phone", "card", "iban", "id")
PUBLIC_KINDS = ("link", "handle")  # masked only when --redact is given

# Maps full-width forms, dashes and spaces to their ASCII equivalents, one for one, so offsets do not change.
_TO_ASCII = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in "，！？；"}
    | dict.fromkeys(map(ord, "‐‑‒–−"), ord("-"))
    | dict.fromkeys(map(ord, "\u00a0\u2007\u2009\u202f\u3000"), ord(" "))
)

# Prefilters, which ignore case. DuckDB skips the texts that match none, far faster than Python would.
_SIX_DIGITS = r"(?:[0-9０-９][ ()./（）．－‐‑‒–−\x{a0}\x{2007}\x{2009}\x{202f}\x{3000}-]{0,3}){6}"
_LONG_WORD = r"[a-z0-9_+/=-]{20}"
_CUED_KEY = rf"(?:{KEY_CUE}|key).*[0-9]"  # A limit on the gap would make the whole search twice as slow.
PRIVATE_PREFILTER = rf"[@＠]|%40|{_SIX_DIGITS}|{_LONG_WORD}|{PASSWORD_CUE}|{_CUED_KEY}|{CUES['id']}|private key"
PUBLIC_PREFILTER = r"://|www\.|\.[a-z]{2,4}/"
ANY_CUE = "|".join((PASSWORD_CUE, KEY_CUE, *CUES.values()))
# These match a message that asks for PII, or breaks off just before it. Two patterns run faster than their union.
QUESTIONS = (
    rf"(?:{ANY_CUE})(?:[^.!?。]{{0,20}}(?:[?？吗呢啥发]|多少|什么|\b(?:please|pls|below))| ?(?:is|是)?[ :：]*$)",
    rf"\b(?:wh?at|send|give|need|want).{{0,25}}(?:{ANY_CUE})",
)

_LETTER = rf"[^\W{CHINESE}]"  # or digit. Chinese text may touch an address or handle with no space
_DOMAIN = rf"(?:(?:{_LETTER}|-){{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}(?<!\.png)(?<!\.jpg)(?![A-Za-z])"
# At a well-known provider, an address counts even if it is mistyped or cut short.
_PROVIDER = r"(?i:gmail|yahoo|hotmail|outlook|icloud|foxmail|qq|163|126)"
_EMAIL = re.compile(
    rf"(?<!{_LETTER})(?!git@){_LETTER}(?:{_LETTER}|[.+%'-]){{0,63}}"
    rf"(?:(?:@|%40){_DOMAIN}| ?@ ?{_PROVIDER}[.,。] ?com|@{_PROVIDER}(?![A-Za-z\d]))"
)
# A host with no scheme must end in lower case, so that ASP.NET/C# is no link.
_BARE_HOST = r"(?<![A-Za-z0-9@.-])[A-Za-z0-9.-]{1,60}(?<!asp)\.(?:com|org|net|edu|gov|io|cn|co|ly|me|gg|be)(?=/)"
_LINK = re.compile(
    rf"""(?:(?i:(?:https?|ftp)://|(?<![a-z0-9])www\.)|{_BARE_HOST})[^\s<>"{CHINESE}]+(?<![.,;:!?')\]])"""
)
# A Chinese handle is known only by the space or colon that WeChat and Weibo put after it.
_HANDLE = re.compile(
    rf"(?<![a-z0-9_@])@(?!\d\d?[ap]m\b)(?:[\w-]{{1,20}}(?=[\s:])|{_LETTER}+(?:[.-]{_LETTER}+)*)", re.IGNORECASE
)
_UUID = re.compile(r"[\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12}", re.IGNORECASE)
_PHONE_DIGITS = 9  # the last ones, which stay the same with or without a country code


def to_ascii(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_ASCII)


def find_pii(text: str, question: str = "", *, with_public: bool = False) -> list[PiiSpan]:
    """Returns the text's PII spans, sorted and disjoint. `question` is the message that the text answers, if any."""
    text, question = to_ascii(text), to_ascii(question)
    spans = [*_emails(text), *find_numbers(text, question), *find_keys(text, question), *find_passwords(text, question)]
    if with_public:
        spans += [PiiSpan("link", *found.span()) for found in _LINK.finditer(text)]
        spans += [PiiSpan("handle", *found.span()) for found in _HANDLE.finditer(text)]
    return without_overlaps(spans)


def _emails(text: str) -> Iterator[PiiSpan]:
    if "@" in text or "%40" in text:
        yield from (PiiSpan("email", *found.span()) for found in _EMAIL.finditer(text))


def without_overlaps(spans: Iterable[PiiSpan]) -> list[PiiSpan]:
    """Returns the spans sorted, with overlapping ones merged. The first and longest of them gives the kind."""
    apart: list[PiiSpan] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not apart or span.start >= apart[-1].end:
            apart.append(span)
        elif span.end > apart[-1].end:
            apart[-1] = apart[-1]._replace(end=span.end)
    return apart


def value_of(kind: str, written: str) -> str:
    """Returns the secret part of a piece of PII, in a form that does not depend on spacing or case.

    It leaves out a prefix that identifies nobody: a country code, or a card's first digit.
    """
    written = to_ascii(written)
    if kind not in NUMBER_KINDS:
        return written.lower()
    compact = "".join(filter(str.isalnum, written)).upper()
    return {"phone": compact[-_PHONE_DIGITS:], "card": compact[1:], "iban": compact[2:]}.get(kind, compact)


def masked(text: str) -> str:
    """Returns the text with its PII replaced by masks such as [email] and [phone]."""
    for span in reversed(find_pii(text)):
        text = f"{text[: span.start]}[{span.kind}]{text[span.end :]}"
    return text


def pii_in_name(name: str, *, with_public: bool = False) -> list[PiiSpan]:
    """Returns the PII in a speaker's name. Any long number counts as a phone number, unless the name is a UUID."""
    return [] if _UUID.fullmatch(name) else find_pii(name, question="Your phone?", with_public=with_public)


def is_pii_name(name: str) -> bool:
    """Returns whether a speaker's name holds PII, as when WhatsApp names a stranger by their phone number."""
    return bool(pii_in_name(name))
