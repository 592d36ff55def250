"""Finds phone numbers, cards, IBANs and national IDs.

A number counts if it has the form of one, which phonenumbers and python-stdnum mostly judge, or if a cue such as "my
card" comes just before it.
"""

import re
from collections.abc import Callable, Iterator

from phonenumbers import UNKNOWN_REGION, is_possible_number_string, is_valid_number, parse
from stdnum import iban, luhn
from stdnum.br import cpf
from stdnum.es import dni
from stdnum.in_ import aadhaar
from stdnum.kr import rrn

from megaplato.ingest.privacy.span import PiiSpan

# The words that announce a number of each kind. DuckDB uses these patterns too, so they must be valid RE2.
CUES = {
    "id": r"\b(?:ssn|social security|passport|national (?:id|insurance)|(?:id|ni) (?:card|number)|identity card"
    r"|aadhaar|(?:my|your) (?:id|ni|social)|social (?:is|number))\b"
    r"|身份证|身份證|证件号|护照|護照|社保号",
    "card": r"\b(?:card|visa|mastercard|amex|bank account)\b|卡号|卡號|银行卡|信用卡|银行账[号户]",
    "phone": r"\b(?:(?:tele)?phone|tel|mobile|cell|fax|hotline|call(?:ing)?|dial|ring|area code"
    r"|whatsapp|wa\.me|wechat|vx|wx|(?:text|reach) (?:me|us|him|her|them)"
    r"|(?:my|your|ur|his|her|our|their|new|contact|local|office|home) (?:number|num))\b"
    r"|电话|電話|手机|手機|号码|號碼|座机|热线|拨打|致电|联系方式|微信",
}
_ANY_CUE = re.compile("|".join(f"(?P<{kind}>{cue})" for kind, cue in CUES.items()), re.IGNORECASE | re.ASCII)
# The words that mark the very next number as harmless, such as an order number.
_OTHER_CUE = re.compile(
    r"(?:\b(?:order|invoice|tracking|parcel|ticket|bug|ref(?:erence)?|serial|isbn|imei)"
    r"(?: (?:number|no\.?|id))?(?: is)?|单号是?|订单|编号是?)[ :#]*$",
    re.IGNORECASE | re.ASCII,
)
_CUE_WINDOW = 40  # characters
_LINK_WINDOW = 200

# Harmless numbers. Each is skipped whole, so that a number which follows it is judged on its own.
_HARMLESS = r"""
    (?:19|20)\d\d[./-]\d\d?[./-]\d\d?(?![./-]?\d) | \d\d?[./-]\d\d?[./-](?:19|20)?\d\d(?![./-]?\d)  # dates
    | \d\d?:\d\d(?::\d\d)?(?!\d)  # times
    | (?:\d{1,3}\.){3}\d{1,3}(?!\.?\d)  # IP addresses
    | [$€£¥]\ ?\d[\d,.]*(?:\ \d{3}(?!\d))*  # prices
    | \d{1,3}(?:[ .]\d{3})+\ ?(?:[$€£¥元]|euros?|dollars?|pounds?)
"""
# Up to 41 digits, with the spaces, dots, dashes and brackets of a phone number.
_DIGITS = r"(?:\+\ ?|\((?=\+?\d{1,5}\))\+?|0\d{2,4}/)?\d(?:(?:\)[ -]?|\ ?\(|\ ?-\ |\ \ |[ .-])?\d){5,40}+"
_RUN = re.compile(rf"(?<!\d)(?:{_HARMLESS}|(?P<run>{_DIGITS}))", re.VERBOSE | re.ASCII)
_FOUR_DIGITS = re.compile(r"\d(?:\D{0,4}\d){3}")
_GROUP = re.compile(r"(?:\+ |\((?=[+\d]+\)))?\+?\d\S*")
# A run with such a neighbour is part of a code, a link, a decimal or an amount.
_JOINED_BEFORE = re.compile(r"(?:[A-Za-z]|[A-Za-z\d][-./_]|://[!-~]*(?<!=))$")
_JOINED_AFTER = re.compile(r"(?!x ?\d|ext)_?[A-Za-z]| ?(?:[%$€£¥元块万]|bytes\b)")

_NORTH_AMERICAN = re.compile(
    r"(?:1[ .-]?)?(?:\(\d{3}\)[ -]?|\d{3}(?:[ .-]| - ))\d{3}(?:[ .-]| - )\d{4}|\([2-9]\d\d\) ?\d{7}"
    r"|(?!\d\d0-\d{3}0)[2-9]\d\d-(?!\d\d00)\d{4}"
)
# China's and Britain's mobile numbers, which are recognised whatever they are joined to, except inside a hash.
_MOBILE = re.compile(r"(?<!\d)(?<!\d[a-f])(?:1[3-9]|07)\d{9}(?!\d|[a-f]\d|元)", re.IGNORECASE | re.ASCII)
_AMOUNT = re.compile(  # or a range, a date or a version
    r"\d+\.\d+|\d*0000|\d{2,4}0-\d{2,4}0|(?:19|20)\d\d-(?:19|20)\d\d|20\d\d[01]\d[0-3]\d|\d+(?:\.\d+)+-.*"
)
_WITH_TRUNK_PREFIX = re.compile(r"(?!\d\d(?: \d\d){5})\(?0[1-9]\d*\)?(?:[ /-]?\d{2,})+|0\d(?:\.\d\d){4}")
_TRUNK_REGIONS = ("GB", "CN", "DE", "FR", "AU")
_NO_REGION = UNKNOWN_REGION  # for a number that has its country code
_IN_LONG_GROUPS = re.compile(r"(?!\d{4}[ -]\d{4}[ -]\d{4})\(?\d+\)?(?:[ -]\d{3,})*")
_PLAIN_REGIONS = ("US", "CN", "IN")  # where numbers are written with no prefix
_CARD = re.compile(r"[2-6]\d{14,18}|[34]\d{12,13}|[2-6]\d{3}(?:[ .-]\d{4}){3}(?:[ -]\d{3})?|3\d{3}[ -]\d{6}[ -]\d{4,5}")
# These count even if they are mistyped: four groups of four that are no years, and UnionPay's.
_LIKELY_CARD = re.compile(r"(?!20\d\d.20)[2-9]\d{3}(?:[ -]{1,2}\d{4}){3}|62\d\d(?:[ -]?\d{4}){3}(?:[ -]?\d{3})?")

_IBAN = re.compile(r"(?:(?<![A-Z\d])|(?<=IBAN))[A-Z]{2}\d\d(?:[ -]?[A-Z\d]){11,30}", re.IGNORECASE | re.ASCII)
_IBAN_FORM = re.compile(r"[A-Z]{2}\d\d(?: ?[A-Z]{4})?(?: ?\d){10,26}")
# Each ID's pattern, with its checksum test. A distinctive pattern needs no test, so a mistyped ID is found too.
_IDS: dict[str, Callable[[str], bool] | None] = {
    r"[1-9](?: ?\d){5} ?(?:19|20) ?\d\d ?(?:0[1-9]|1[0-2]) ?[0-3]\d(?: ?\d){3} ?[\dXx]": None,  # China
    r"\d{3}-\d\d-\d{4}": None,  # United States
    r"[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]": None,  # United Kingdom
    r"[A-Z]{1,2}\d{6}\([\dA]\)": None,  # Hong Kong
    r"[A-Z][12]\d{8}": None,  # Taiwan
    r"[STFGM]\d{7}[A-Z]": None,  # Singapore
    r"\d{4} \d{4} \d{4}": aadhaar.is_valid,
    r"\d{3}\.\d{3}\.\d{3}-\d\d": cpf.is_valid,
    r"\d{8}-?[A-Z]": dni.is_valid,
    r"\d{6}-\d{7}": rrn.is_valid,
}
_LIKE_AN_ID = re.compile(rf"(?<![a-z\d_])(?<!\d[ .-](?=\d{{4}} ))(?:{'|'.join(_IDS)})(?![a-z\d_])", re.IGNORECASE)
_WITH_LETTERS = re.compile(r"(?<![A-Za-z\d])(?=\d*[A-Za-z])(?=(?:[A-Za-z]{0,4}\d){4})[A-Za-z\d]{7,12}(?![A-Za-z\d])")


def find_numbers(text: str, question: str) -> Iterator[PiiSpan]:
    """Yields the PII numbers in the text. The cue may also be in `question`, the message that the text answers."""
    if not _FOUR_DIGITS.search(text):  # a fast check, since all that follows is slow
        return
    yield from _ibans(text)
    yield from _ids(text, question)
    for found in _MOBILE.finditer(text):
        if (cue := _cue_before(text, found.start(), question)) not in ("other", "id"):
            yield PiiSpan("phone", *found.span(), is_cued=cue == "phone")
    for found in _RUN.finditer(text):
        if found["run"]:
            yield from _in_run(text, *found.span(), _cue_before(text, found.start(), question))


def long_numbers(text: str) -> Iterator[tuple[int, int]]:
    """Yields the offsets of digit runs, their groups, and lower-case IDs, which may repeat PII found elsewhere."""
    if not _FOUR_DIGITS.search(text):
        return
    yield from (found.span() for found in _LIKE_AN_ID.finditer(text) if re.search("[a-z]", found[0]))
    for found in _RUN.finditer(text):
        if found["run"]:
            places = {found.span(), *(group.span() for group in _GROUP.finditer(text, *found.span()))}
            yield from ((start, end) for start, end in sorted(places) if end - start >= 7)


def _ids(text: str, question: str) -> Iterator[PiiSpan]:
    """Yields the national IDs. A lower-case one needs a cue, since "on 12 03 24 a" has the form of an ID."""
    candidates = list(_LIKE_AN_ID.finditer(text))
    for found in candidates:
        if _has_form_of_id(found[0], text[found.end() : found.end() + 6]):
            yield PiiSpan("id", *found.span())
    for found in *candidates, *_WITH_LETTERS.finditer(text):
        if re.search("[A-Za-z]", found[0]) and _cue_before(text, found.start(), question) == "id":
            yield PiiSpan("id", *found.span(), is_cued=True)


def _has_form_of_id(written: str, after: str) -> bool:
    """Returns whether it is an ID. A checksum does not count if four more digits follow, as they do in a card."""
    checks = (check for form, check in _IDS.items() if re.fullmatch(form, written))
    return any(check is None or (check(written) and not re.match(r" \d{4}\b", after)) for check in checks)


def _ibans(text: str) -> Iterator[PiiSpan]:
    for found in _IBAN.finditer(text):
        # The words after an IBAN look like more of it, so each place where a word ends is tried.
        ends = [word.end() for word in re.finditer(r"\w+", found[0])]
        end = next((end for end in reversed(ends) if iban.is_valid(found[0][:end], check_country=False)), None)
        if end:
            yield PiiSpan("iban", found.start(), found.start() + end)
        elif (mistyped := _IBAN_FORM.match(found[0])) and "iban" in text.lower():
            yield PiiSpan("iban", found.start(), found.start() + mistyped.end(), is_cued=True)


def _cue_before(text: str, start: int, question: str) -> str | None:
    """Returns the kind of number that the nearest cue announces, or "other" for an order number or the like."""
    before = text[max(0, start - _CUE_WINDOW) : start]
    if _OTHER_CUE.search(before):
        return "other"
    if before.endswith("@"):  # as WhatsApp mentions someone
        return "phone"
    if not before.endswith("/"):  # A number in a link's path is not an answer to the question.
        before = f"{question} {before}"
    return next((cue.lastgroup for cue in reversed(list(_ANY_CUE.finditer(before)))), None)


def _in_run(text: str, start: int, end: int, cue: str | None) -> Iterator[PiiSpan]:
    """Yields the PII in a run of digits, which may be several numbers. The longest match at each position wins."""
    groups = [group.span() for group in _GROUP.finditer(text, start, end)]
    if _JOINED_AFTER.match(text, end):
        groups.pop()
    if cue not in CUES and text[start] != "+" and _JOINED_BEFORE.search(text, max(0, start - _LINK_WINDOW), start):
        groups = groups[1:]
    while groups:
        first = groups[0][0]
        ends = [last for _, last in reversed(groups)]
        by_form = (
            PiiSpan(kind, first, last, kind == cue) for last in ends if (kind := _kind_by_form(text[first:last], cue))
        )
        by_cue = (PiiSpan(kind, first, last, True) for last in ends if (kind := _kind_by_cue(text[first:last], cue)))
        span = next(by_form, None) or (next(by_cue, None) if first == start else None)
        if span:
            yield span
        groups = [group for group in groups[1:] if not span or group[0] >= span.end]


def _kind_by_form(number: str, cue: str | None) -> str | None:
    digits = re.sub(r"\D", "", number)
    if _CARD.fullmatch(number) and luhn.is_valid(digits):
        return "card"
    if cue == "other":
        return "phone" if "+" in number and _is_phone(number, digits) else None
    if _LIKELY_CARD.fullmatch(number):
        return "card"
    if cue == "id" and number == digits:
        return None  # the cue decides
    return "phone" if 7 <= len(digits) <= 17 and _is_phone(number, digits) else None


def _kind_by_cue(number: str, cue: str | None) -> str | None:
    count = sum(map(str.isdigit, number))
    if cue == "phone":
        return cue if 7 <= count <= 15 and not _AMOUNT.fullmatch(number) else None
    return cue if (cue == "card" and 12 <= count <= 19) or (cue == "id" and 7 <= count <= 18) else None


def _is_phone(number: str, digits: str) -> bool:
    if "+" in number:
        return not re.fullmatch(r"\+\d+\.\d{1,6}", number) and is_possible_number_string(number, _NO_REGION)
    if _NORTH_AMERICAN.fullmatch(number):
        return True
    if _WITH_TRUNK_PREFIX.fullmatch(number):
        return 9 <= len(digits) <= 12 and any(is_possible_number_string(number, region) for region in _TRUNK_REGIONS)
    if digits.startswith("00"):
        return "." not in number and _is_valid(f"+{digits[2:]}", _NO_REGION)
    if len(digits) < 10 or not _IN_LONG_GROUPS.fullmatch(number):
        return False
    if len(digits) > 10 and _is_valid(f"+{digits}", _NO_REGION):
        return True
    # Ten digits that begin with 1 are nearly always a time in seconds.
    is_time = len(digits) == 10 and digits.startswith("1")
    return not is_time and any(_is_valid(number, region) for region in _PLAIN_REGIONS)


def _is_valid(number: str, region: str) -> bool:
    """Returns whether the number has a length and a prefix that its country uses."""
    return is_possible_number_string(number, region) and is_valid_number(parse(number, region))
