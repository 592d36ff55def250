"""Finds and masks personal details, by their form alone. Names and street addresses have none, and stay."""

import hashlib
import re
from collections import Counter
from functools import lru_cache

from megaplato.ingest.notes import Notes
from megaplato.text.chinese import CHINESE
from megaplato.text.message import Message

# Every detail has one of these. It is also valid in DuckDB, which can thus pass over most texts.
CLUE = r"(?i)@|://|www\.|\.[a-z]{2,4}/|\d\d[\d ().-]{3}|[０-９]{3}"
KINDS = {
    "email": "e-mail address(es)",
    "link": "link(s)",
    "handle": "handle(s)",
    "card": "card number(s)",
    "phone": "phone number(s)",
}

_CLUE = re.compile(CLUE)
_LETTER = rf"[^\W{CHINESE}]"  # or digit. Chinese text runs up to a detail with no space
_IN_LINK = rf"""[^\s<>"{CHINESE}]"""
_BARE_HOST = r"(?<![a-z0-9@.-])[a-z0-9.-]{1,60}\.(?:com|org|net|edu|gov|io|cn|co|ly|me|gg|be)(?=/)"
_PATTERNS = {
    "link": rf"(?:(?:https?|ftp)://|(?<![a-z0-9])www\.|{_BARE_HOST}){_IN_LINK}+(?<![.,;:!?')\]])",
    "email": rf"(?<!{_LETTER}){_LETTER}(?:{_LETTER}|[.+%'-]){{0,63}}@(?:[a-z0-9-]{{1,63}}\.){{1,8}}[a-z]{{2,24}}",
    # A Chinese handle is known only by the space or colon that WeChat and Weibo put after it.
    "handle": rf"(?<![a-z0-9_@])@(?!\d\d?[ap]m\b)(?:[\w-]{{1,20}}(?=[\s:：])|{_LETTER}+(?:[.-]{_LETTER}+)*)",
    # Up to 41 digits, with the spaces, dots, dashes and brackets of a phone number. Not a price, or part of a code.
    "number": r"(?<![a-z\d_$€£¥#])(?<!\d[.:])"
    r"(?:\+|\((?=\+?\d{1,5}\))\+?|0\d{2,4}/)?\d(?:(?:\) ?| ?\(|[ .\u00a0\u2011-])?\d){5,40}+(?![a-z_])",
}
_DETAIL = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _PATTERNS.items()), re.IGNORECASE)
# Dates, spans of years, amounts, decimals and single digits in a row.
_OTHER_NUMBER = re.compile(
    r"(?:(?:19|20)\d\d[.-]\d\d?[.-]\d\d?|\d\d?[.-]\d\d?[.-](?:19|20)?\d\d)(?: \d\d?(?:\.\d\d)?)?"
    r"|(?:1[5-9]|20)\d\d[ -](?:1[5-9]|20)\d\d|\d*00-\d*00|[1-9]\d{0,2}(?:[ .\u00a0]\d{3})*[ .\u00a0]\d00|\d+\.\d+"
    r"|\d(?:[ .-]\d)+"
)
_IN_FOURS = re.compile(r"\d{4}[ -]\d{4}[ -]\d{4}")  # a card or a parcel, but no phone
_DOTTED_PHONE = re.compile(
    r"\+.*|(?:1\.)?\(?\d{3}(?:\) ?|\.)\d{3}\.\d{4}|0\d(?:\.\d\d){4}"
)  # and no IP address or version


def redact(message: Message, notes: Notes) -> None:
    """Masks the details in its text and knowledge. A speaker who is named by one gets a name that stays the same."""
    message.text, found = masked(message.text)
    if message.knowledge:
        sentences = [_masked_often(sentence) for sentence in message.knowledge]
        message.knowledge = tuple(text for text, _ in sentences)
        found = sum((counts for _, counts in sentences), found)
    for kind, count in found.items():
        notes.add_routine(f"{KINDS[kind]} are masked", message.source, count)
    if message.speaker and _masked_often(message.speaker)[1]:
        message.speaker = f"person {hashlib.blake2b(message.speaker.encode(), digest_size=3).hexdigest()}"
        notes.add_routine(
            "message(s) have a number, address or handle as their speaker, who is renamed", message.source
        )


def masked(text: str) -> tuple[str, Counter[str]]:
    """The text with [email], [link] and so on for its details, and how many there were of each kind."""
    found: Counter[str] = Counter()

    def mask(detail: re.Match[str]) -> str:
        if detail.lastgroup == "number":
            return _masked_number(detail[0], found)
        found[str(detail.lastgroup)] += 1
        return f"[{detail.lastgroup}]"

    return _DETAIL.sub(mask, text) if _CLUE.search(text) else text, found


_masked_often = lru_cache(256)(masked)  # for speakers and system prompts, which recur


def _masked_number(run: str, found: Counter[str]) -> str:
    """A run of digits may be several numbers with spaces between them. The longest detail at its start is masked."""
    if _OTHER_NUMBER.fullmatch(run):
        return run
    ends = [len(run), *(space.start() for space in reversed(list(re.finditer(" ", run))))]
    details = [("card", end) for end in ends if _is_card(run[:end])]
    if not _IN_FOURS.match(run):
        details += [("phone", end) for end in ends if _is_phone(run[:end])]
    if not details:
        return run
    kind, end = details[0]
    found[kind] += 1
    rest = run[end + 1 :]
    return f"[{kind}] {_masked_number(rest, found)}" if rest else f"[{kind}]"


def _digits(number: str) -> list[int]:
    return [int(character) for character in number if character.isdecimal()]


def _is_card(number: str) -> bool:
    """It has 13 to 19 digits, whole or in groups, and passes Luhn's check."""
    digits = _digits(number)[::-1]
    checksum = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    is_grouped = bool(re.fullmatch(r"[2-6]\d{3,}(?:[ -]\d{3,})*", number))
    return 13 <= len(digits) <= 19 and is_grouped and checksum % 10 == 0


def _is_phone(number: str) -> bool:
    """It has 7 to 15 digits. With nothing between them, it has 10 or 11, as most national numbers do."""
    count = len(_digits(number))
    if number.isdecimal():
        return count in (10, 11) or (number.startswith("0") and 9 <= count <= 14)
    if "." in number:
        return count <= 15 and bool(_DOTTED_PHONE.fullmatch(number))
    return 7 <= count <= 15 and not _OTHER_NUMBER.fullmatch(number)
