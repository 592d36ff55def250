"""Finds passwords and codes. They have no form, so they are known by a cue, such as "the wifi password is".

How sure the cue must be depends on the word. One that looks like a password, such as Tiger23, need only be near it. An
ordinary word must be stated outright, and must not be a remark, as in "the password is wrong".
"""

import re
from collections.abc import Iterator

from detect_secrets.plugins.basic_auth import BasicAuthDetector

from megaplato.ingest.privacy.span import PiiSpan
from megaplato.text.chinese import CHINESE, HAN

Offsets = tuple[int, int]

# DuckDB uses these patterns too, so they must be valid RE2.
_PASSWORD = (
    r"pass? ?(?:word|wrd|phrase|code)s?|passwd|\b(?:pwd?|p/w|mima)\b|(?:\b|_)pass ?[:=]|\bwi-?fi (?:code|key|pass)\b"
    r"|(?:seed|recovery) phrase|助记词|密码|密碼|口令|提取码"
)
_LOCK = r"(?:door|gate|alarm|garage|safe|lock|lockbox|padlock|keypad)"
_CODE = (  # whose value is digits
    rf"\b(?:pin|otp|cvv|cvc|key ?safe|lockbox|(?:{_LOCK}|entry|access|security|verification|2fa) code"
    rf"|(?:code|combination) (?:for|to) the (?:\w+ )?{_LOCK})\b|验证码|驗證碼|门禁|門禁|取件码|安全码|保险[柜箱]"
)
_HINT = r"\b(?:wi-?fi|log-?in|credentials)(?: is\b|[:：?？]|多少|$)|\bpass\b"  # what follows must look like a password
PASSWORD_CUE = f"{_PASSWORD}|{_CODE}|{_HINT}"

_FLAGS = re.IGNORECASE | re.ASCII
_CUE = re.compile(
    rf"(?<!/)(?<!\bno)(?:(?P<password>{_PASSWORD})|(?P<code>{_CODE})|{_HINT})(?:(?<=[^a-z])|(?![a-z]))"
    r"(?! (?:manager|policy|field|prompt))(?!(?<=\bpin) (?:the|this|that|a)\b)",
    _FLAGS,
)
_REACH = 50  # characters after a cue
_NEXT_WORD = len(" is ") + 1
_IN_URL = BasicAuthDetector.denylist[0]

# What stands between a cue and the password that it states outright.
_STATING = re.compile(
    rf"""["'*]*(?:(?:\ (?:for|to|of|on|at)(?:\ [\w'.@-]+){{1,3}}?)?
        (?:\ ?[:=]>?|\ -(?=\ )|(?=\n)
            |[,.]\ it(?:'s|\ is)\ now(?=\ )
            |(?:\ (?:is|was|will\ be|(?:changed|set|reset)\ to)|'s)(?:\ (?:now|still|just))?(?:\ ?:|(?=\ )))
        |[{CHINESE}]{{0,4}}?(?:[是为為成]了?，?|:)\ ?:?|(?<=[:=])|(?<=[{HAN}]))[ *]*\n?""",
    _FLAGS | re.VERBOSE,
)
_WORD = re.compile(rf"[^\s{CHINESE}]+")
_QUOTED = re.compile(r"""["'`“‘「]([^\n"'`”’」]{3,100})["'`”’」](?!\w)""")
_PHRASE = re.compile(r"[A-Za-z\d]++(?: [A-Za-z\d]++){1,23}(?=[.!,;]?(?:\n|$)|[.!,;] |[，。！])")
_IN_CHINESE = re.compile(
    rf"(?:(?<=[是:])|(?<=[是:] ))"
    rf"(?:(?![多什啥不没我你他她的吗对错几哪这那要有很太个忘])[{HAN}]|(?<=\w)个){{3,12}}(?![{HAN}\w])"
)
_DIGITS = re.compile(
    r"(?<![\w$€£¥])(?<!\d[.:])(?:\d{3,10}|\d(?:[ -]\d){3,7}|\d\d(?:[ -]\d\d){1,3})(?!\w|[.:]\d)", re.ASCII
)
_END_OF_CLAUSE = re.compile(r"\s*(?:$|[^\w\s])|\n| (?:and|but|btw|lol|if|now|with|all|for|i)\b", _FLAGS)
_LEAD = r"(?:\b(?:it'?s|it is|try|should be|i think)\s+|是\s*)"  # of an answer
_OPENING_LEADS = re.compile(f"{_LEAD}*", _FLAGS)
_NAMED_AFTER = re.compile(r"(?: (?:is|was|as|for) (?:\w+ ){0,3}| ?[就才]?是\w{0,6})$", re.IGNORECASE)
_BEFORE_A_THING = re.compile(r"(?:\b(?:on|in|near|for|from|at|of|via|using|my|your|the|an?|go to) |[用在从])$", _FLAGS)

# What people say about a password, or answer when they do not give it: adjectives, adverbs and small words.
_REMARK = re.compile(
    r"""(?-i:[a-z-]{3,}(?:ed|ing|[ai]ble|less|ive|ful|ous|ical|[abdeglnrst]ly))
    |(?:in)?(?:correct|valid|secure)|(?:un)?(?:known|safe|set|used|clear)|wrong|right|fine|good|okay|weak|strong|long
    |short|blank|empty|same|none|null|true|false|here|there|that|this|what|which|where|when|your|yours|mine|also|still
    |just|only|easy|hard|simple|gone|lost|forgotten|broken|hidden|written|sent|stolen|optional|enough|below|above|again
    |private|public|secret|stupid|silly|dumb|crap|rubbish|weird|awful|great|cool|funny|lame|stuck|complex|random|unique
    |longer|shorter|better|worse|either|neither|inside|behind|under|always|never|maybe|already|almost|pretty|rather
    |quite|very|about|like|case|part|their|shown|given|kept|being|saved|used|\w*(?:thing|body)|anyone
    |different|important|(?:un)?necessary|temporary|mandatory|permanent|(?:ir)?relevant|(?:in)?sufficient|brilliant
    |please|thanks|thankyou|sorry|sure|yeah|nope|dunno|whatever|hello|haha\w*|hmm+|wait|guess|forgot|passwords?""",
    _FLAGS | re.VERBOSE,
)
# Words that make a sentence of what could be a passphrase.
_SMALL_WORD = re.compile(
    r"""an?|the|and|or|but|so|if|as|at|by|for|from|in|of|off|on|out|to|too|up|with|without|than|then|now|not|no|yes|all
    |any|some|more|most|one|i|me|my|you|u|ur|he|his|she|her|it|its|we|our|they|them|is|are|was|were|be|been|do|does|did
    |has|have|had|can|will|would|should|how|why|who|because|ok|lol|btw|pls""",
    _FLAGS | re.VERBOSE,
)
# Placeholders for a password in a manual or a script, and paths to where one is kept.
_PLACEHOLDER = re.compile(
    r"""\W?passwords?|string|none|null|true|false|required|x+|\W+
    |[<{\\].*|[$%][{(].*|(?-i:\$[A-Z_]+)|\$pass|--.*|~?/.*""",
    _FLAGS | re.VERBOSE,
)
# Words with digits or signs that name things: versions, sizes, ciphers, products, paths, files, addresses and options.
_TECHNICAL = re.compile(
    r"""[a-z]*-?\d+(?:[.:/-]\d+)+\w*|\d+-?(?:[kmg]b|bits?|char\w*|digits?|st|nd|rd|th|[ap]m|min\w*|days?|hours?)
    |\d-[a-z]+|\d+/[a-z]+|[!\#][\da-z]+-[a-z-]+|![a-z]+|(?:[a-z]+[-+])+f\d\d?
    |(?:sha|md|aes|wpa|wep|rsa|base|utf|win(?:dows)?|ipv|x|iphone|ipad|android|office|xbox)-?\d+(?:[-/]\w+)?
    |[-~/%<{\\].*|@[a-z]+\d+|\w+=.*|\$\D*|.*(?:://|/.*/|\(\)|\.\.|:~).*|.*\.[a-z]{2,4}""",
    _FLAGS | re.VERBOSE,
)


def find_passwords(text: str, question: str) -> Iterator[PiiSpan]:
    """Returns the passwords in the text. The cue may also be in `question`, the message that the text answers."""
    places = [found.span(1) for found in _IN_URL.finditer(text)] if "://" in text else []
    for cue in _CUE.finditer(text):
        places += _at_cue(text, cue)
    if asked := _CUE.search(question):
        places += _in_answer(text, question, asked.lastgroup)
    return (PiiSpan("password", *place, is_cued=True) for place in places)


def is_password_like(word: str) -> bool:
    """Returns whether it is a long number, or mixes letters, digits, symbols or case as no ordinary word does."""
    if len(word) < 6 or _TECHNICAL.fullmatch(word):
        return False
    has_letter = any(map(str.isalpha, word))
    is_mixed = bool(re.search(r"\d|[!@#$%^&*+]\w|[a-z]_[A-Z]|[a-z][A-Z].*[a-z][A-Z]", word))
    return word.isdecimal() or (has_letter and is_mixed)


def _at_cue(text: str, cue: re.Match[str]) -> list[Offsets]:
    if cue["code"]:
        return _first_digits(text, cue.end(), cue.end() + _REACH // 2) or _likely_words(text, cue.end(), _NEXT_WORD)
    if cue["password"]:
        return _stated(text, cue) + _likely_words(text, cue.end(), _REACH) or _named_after(text, cue.start())
    # After the bare word "pass", which has other meanings, only the next word counts.
    return _likely_words(text, cue.end(), _NEXT_WORD if cue[0].lower() == "pass" else _REACH)


def _words(text: str, start: int, reach: int) -> Iterator[Offsets]:
    """Yields the offsets of the words that begin within `reach` characters, without the punctuation around them."""
    for found in _WORD.finditer(text, start, start + reach + 200):
        if found.start() >= start + reach:
            return
        word = found[0].lstrip("\"'`([:=,")
        first = found.end() - len(word)
        if word := re.split(r"&(?=\w+=)|[\"`]", word)[0].rstrip("')],.;:?!"):
            yield first, first + len(word)


def _likely_words(text: str, start: int, reach: int) -> list[Offsets]:
    """Finds password-like words, as in "I set the password to hunter22", but not "the password on Router66"."""
    return [
        (first, last)
        for first, last in _words(text, start, reach)
        if is_password_like(text[first:last]) and not _BEFORE_A_THING.search(text, max(0, first - 10), first)
    ]


def _first_digits(text: str, start: int, end: int) -> list[Offsets]:
    found = _DIGITS.search(text, start, end + 20)
    return [found.span()] if found and found.start() < end else []


def _stated(text: str, cue: re.Match[str]) -> list[Offsets]:
    """Finds the password in "password: x" or "the password is x"."""
    stating = _STATING.match(text, cue.end())
    if not stating:
        return _first_digits(text, cue.end(), cue.end() + 2)
    start = stating.end()
    if quoted := _QUOTED.match(text, start):
        return [quoted.span(1)]
    if in_chinese := _IN_CHINESE.match(text, start):
        return [in_chinese.span()]
    phrase = _PHRASE.match(text, start)
    if phrase and _is_passphrase(phrase[0].split(), is_announced="phrase" in cue[0].lower()):
        return [phrase.span()]
    for first, last in _words(text, start, 1):
        word = text[first:last]
        ends_clause = _END_OF_CLAUSE.match(text, last) or not text[last].isascii()
        if is_password_like(word):
            return [(first, last)]
        if not _may_be_password(word) or text.startswith(("的", "吗", "]"), last):
            return []
        # After a colon, and with nothing to follow, even "secret" or "amazing" is the password.
        is_labelled = ends_clause and re.search("[:=]", cue[0] + stating[0])
        if is_labelled or ((ends_clause or len(word) >= 6) and not _REMARK.fullmatch(word)):
            return [(first, last)]
    return []


def _may_be_password(word: str) -> bool:
    return len(word) >= 4 and "'" not in word and not _PLACEHOLDER.fullmatch(word)


def _is_passphrase(words: list[str], *, is_announced: bool = False) -> bool:
    """Returns whether the words that end a clause are one password: "Lake View 2291" is, "working fine" is not."""
    small = sum(bool(_SMALL_WORD.fullmatch(word)) for word in words)
    remarks = sum(bool(_REMARK.fullmatch(word)) for word in words)
    if is_announced and len(words) >= 4:  # It may be a short sentence, or a wallet's long list of words.
        return len(words) <= 8 or small <= len(words) / 4
    return not is_password_like(words[0]) and not small and remarks <= len(words) / 4


def _named_after(text: str, end: int) -> list[Offsets]:
    """Finds a password that comes before its cue, as in "hunter22 is the wifi password"."""
    start = max(0, end - 2 * _REACH)
    before = text[start:end]
    naming = _NAMED_AFTER.search(before)
    words = list(_words(before[: naming.start()], 0, naming.start())) if naming else []
    return [(start + first, start + last) for first, last in words[-1:] if is_password_like(before[first:last])]


def _in_answer(text: str, question: str, asked_for: str | None) -> list[Offsets]:
    """Finds the password in an answer to a request for one: near the start, or just after words such as "it's"."""
    after_leads = [lead.end() for lead in re.finditer(_LEAD, text, _FLAGS)]
    if asked_for == "code":
        later = [place for start in after_leads for place in _first_digits(text, start, start + 1)]
        return _first_digits(text, 0, _REACH) + later
    # In "ann42: try again", the first word is a name.
    likely = [
        (first, last)
        for first, last in _likely_words(text, 0, _REACH)
        if first or not text.startswith((":", ","), last)
    ]
    likely += [place for start in after_leads for place in _likely_words(text, start, 1)]
    return likely or (_whole_answer(text, question) if asked_for == "password" else [])


def _whole_answer(text: str, question: str) -> list[Offsets]:
    """Finds a password of ordinary words. They must be the whole answer and, if several, include a number."""
    leads = _OPENING_LEADS.match(text)
    start = leads.end() if leads else 0
    phrase = _PHRASE.fullmatch(text, start, len(text.rstrip(".! ")))
    if phrase and re.search(r"\b\d\d+\b", phrase[0]) and _is_passphrase(phrase[0].split()):
        return [phrase.span()]
    words = list(_words(text, start, 2 * _REACH))
    if len(words) != 1:
        return []
    word = text[slice(*words[0])]
    is_asked_outright = re.search(r"\bwh?at|\bknow|多少|什么|啥|(?:is|是|:)\s*$", question, _FLAGS)
    is_likely = word.isdecimal() or (is_asked_outright and len(word) >= 6 and not _REMARK.fullmatch(word))
    return words if is_likely and _may_be_password(word) else []
