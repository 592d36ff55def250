"""Mail, as an mbox or as one mail in a file. A mail answers the one that its In-Reply-To names."""

import email.policy
import re
from collections.abc import Iterator
from email.utils import parseaddr
from typing import Any

from megaplato.ingest.containers.file import Line
from megaplato.ingest.containers.html_text import html_text
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import notice, placeholder
from megaplato.text.message import Message

_LONGEST_MAIL = 200_000_000  # characters, with its attachments
_SEPARATOR = re.compile(r"From \S.{0,200} \d\d?:\d\d.{0,40}\d{4}")  # a body's line may also begin with From
_HEADERS = re.compile(r"(?:From .*\n)?(?:[\w-]+:.*\n(?:[ \t].*\n)*+)++")
_ID = re.compile(r"<[^<>\s]+>")
_UNSENT = re.compile(r"(?i)(?:^|,)\s*(?:spam|drafts?|trash)\s*(?:,|$)")  # among Gmail's labels
# A signature, a list's footer, or the whole of an earlier mail, as Outlook appends it.
_APPENDED = re.compile(
    r"(?m)^(?:-- $|_{20,}$|-{2,} ?[^\W\d].{3,40} ?-{3,}$|\*?\w{2,5} ?[:：].*\n\*?(?:Sent|Date|发送时间)[:：])"
)
# Quoted lines, and the line or two that say who wrote them.
_ATTRIBUTION = r"(?:(?:On|Am|Le|El|在) .*\n)?(?=.*[\d@]|\w+ ?[:：]$|.* wrote:$).*[:：]\n++"
_QUOTED = re.compile(rf"(?m)^(?:{_ATTRIBUTION})?(?:>.*\n?)+")


def recognises(file: DialogueFile) -> bool:
    headers = _HEADERS.match(file.head.lstrip()[:100_000])
    return bool(headers and re.search(r"(?im)^From:", headers[0]) and re.search(r"(?im)^Message-ID:", headers[0]))


def read(file: DialogueFile) -> Iterator[Message]:
    seen: set[str] = set()  # a mail that was sent to a list comes back with a footer

    def parse(passage: Line) -> list[Message]:
        content = passage.text.lstrip().encode(errors="surrogateescape")
        mail = email.message_from_bytes(content, policy=email.policy.default)
        raw = {name.lower(): value for name, value in mail.raw_items()}
        (id_, *_) = _ID.findall(raw.get("message-id", "")) or [f"{file.number + 1}-{next(file.numbers)}"]
        is_automatic = raw.get("auto-submitted", "no").startswith("auto-replied")
        if id_ in seen or is_automatic or _UNSENT.search(raw.get("x-gmail-labels", "")):
            return notice(file, passage)
        seen.add(id_)
        if not (text := _typed(mail)):
            return placeholder(file, passage)
        ancestors = _ID.findall(raw.get("references", "")) + _ID.findall(raw.get("in-reply-to", ""))[:1]
        name, address = parseaddr(raw.get("from", "").replace(" at ", "@"))  # as a list's archive hides it
        speaker = str(email.policy.default.header_factory("name", name or address)) or None
        parent = ancestors[-1] if ancestors else None
        return [Message("", id_, parent, speaker, text, target=file.chooses(raw), source=passage.source)]

    return file.messages(file.passages(_SEPARATOR.match, _LONGEST_MAIL), parse)


def _typed(mail: Any) -> str:
    """Returns what the sender wrote, without what they quoted."""
    try:
        if (body := mail.get_body(("plain", "html"))) is None:
            return ""
        text = body.get_payload(decode=True).decode(body.get_content_charset("utf-8"), "surrogateescape")
    except (LookupError, AttributeError) as error:
        raise ValueError(f"this mail cannot be decoded ({error})") from None
    text = html_text(text) if body.get_content_subtype() == "html" else text.replace("\r\n", "\n")
    text = _APPENDED.split(text.replace("\n>From ", "\nFrom "), maxsplit=1)[0]
    return re.sub(r"\n{3,}", "\n\n", _QUOTED.sub("", text)).strip()
