"""Finds API keys and tokens: by detect-secrets' pattern for their issuer, by a cue word, or by looking random."""

import re
from collections.abc import Iterator
from itertools import pairwise

from detect_secrets.plugins import (
    aws,
    discord,
    github_token,
    gitlab_token,
    jwt,
    mailchimp,
    openai,
    pypi_token,
    sendgrid,
    slack,
    square_oauth,
    stripe,
    telegram_token,
    twilio,
)

from megaplato.ingest.privacy.span import PiiSpan
from megaplato.text.chinese import CHINESE

# The words that announce a key. DuckDB uses this pattern too, so it must be valid RE2.
KEY_CUE = (
    r"(?:api|access|secret|private|licen[cs]e|product|account)[ _-]?key|token|secret|bearer|[密秘][钥鑰]|令牌|激活码"
)

_ISSUERS = (
    aws.AWSKeyDetector,
    discord.DiscordBotTokenDetector,
    github_token.GitHubTokenDetector,
    gitlab_token.GitLabTokenDetector,
    jwt.JwtTokenDetector,
    mailchimp.MailchimpDetector,
    openai.OpenAIDetector,
    pypi_token.PypiTokenDetector,
    sendgrid.SendGridDetector,
    slack.SlackDetector,
    square_oauth.SquareOAuthDetector,
    stripe.StripeDetector,
    telegram_token.TelegramBotTokenDetector,
    twilio.TwilioKeyDetector,
)
_ISSUED = [
    *(form for issuer in _ISSUERS for form in issuer().denylist),
    # Issuers that detect-secrets lacks: OpenAI's imitators, Hugging Face, Groq, xAI, Google and Alibaba.
    re.compile(r"(?<![A-Za-z\d-])(?:[sr]k[-_]|hf_|gsk_|xai-|gh[pousr]_|github_pat_|AIza|LTAI)(?=\S*[A-Z\d])[\w-]{16}"),
]
_LONG_WORD = re.compile(r"[\w.+/=:-]{20,4096}", re.ASCII)
_REST_OF_KEY = re.compile(r"(?:[\w+/=-]|\.(?=\w))*", re.ASCII)
_RANDOM_WORD = re.compile(r"(?<![\w./=?&#%:+-])[\w+/-]{24,}+=*(?!\.\w)", re.ASCII)
_AWS_SECRET = re.compile(r"(?<![\w/+])[A-Za-z\d/+]{40}(?![\w/+])", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"BEGIN [A-Z\d ]{0,20}PRIVATE KEY[A-Z ]{0,7}-++\s*+(.*?\S)\s{0,9}(?:-{1,9} ?END |\Z)", re.DOTALL
)

_FLAGS = re.IGNORECASE | re.ASCII
# A key has twelve characters or more, with letters and two digits, and is not a path, a file name or a version.
_KEY = r"""(?<![a-z\d])(?=[a-z_+/.-]{0,99}\d[a-z_+/.-]{0,99}\d)(?=[\d_+/.-]{0,99}[a-z])
    (?P<key>\w(?:[\w+/=-]|\.(?=\w)){11,}+)(?<!\.\w\w\w)"""
_CUED_KEY = re.compile(
    rf"""(?:(?:{KEY_CUE}|\bkey)s?\w{{0,8}}["']?(?:\ [a-z]+){{0,3}}?[{CHINESE}]{{0,3}}[ :=>"'`]*
    |/(?:reset|verify|confirm|invite)/){_KEY}""",
    _FLAGS | re.VERBOSE,
)
_ANSWERED_KEY = re.compile(rf"(?<![\w/.:-]){_KEY}", _FLAGS | re.VERBOSE)


def find_keys(text: str, question: str) -> Iterator[PiiSpan]:
    """Yields the keys in the text. The cue word may also be in `question`, the message that the text answers."""
    if "PRIVATE KEY" in text:
        yield from (PiiSpan("key", *found.span(1)) for found in _PRIVATE_KEY.finditer(text))
    for word in _LONG_WORD.finditer(text):
        for form in _ISSUED:
            if (found := form.search(text, *word.span())) and (rest := _REST_OF_KEY.match(text, found.end())):
                yield PiiSpan("key", found.start(), rest.end())
    if "AKIA" in text:  # the prefix of an AWS key id, whose secret may be nearby
        yield from (PiiSpan("key", *found.span(), is_cued=True) for found in _AWS_SECRET.finditer(text))
    if not re.search(r"\d", text):  # All that follows needs a digit, and is slow.
        return
    yield from (PiiSpan("key", *found.span()) for found in _RANDOM_WORD.finditer(text) if _looks_random(found[0]))
    yield from (PiiSpan("key", *found.span("key"), is_cued=True) for found in _CUED_KEY.finditer(text))
    if re.search(KEY_CUE, question, _FLAGS):
        yield from (PiiSpan("key", *found.span("key"), is_cued=True) for found in _ANSWERED_KEY.finditer(text))


def _looks_random(word: str) -> bool:
    """Returns whether it switches among upper case, lower case and digits more often than names and hashes do."""
    classes = ["A" if each.isupper() else "a" if each.islower() else "0" for each in word if each.isalnum()]
    changes = sum(before != after for before, after in pairwise(classes))
    return len(set(classes)) == 3 and changes >= 0.45 * len(word)
