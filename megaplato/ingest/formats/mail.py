"""Mail, as an mbox or as one mail in a file. A mail answers the one that its In-Reply-To names."""

import email.policy
import re
from collections.abc import Iterator
from email.utils import parseaddr
from typing import Any

from megaplato.ingest.containers.encodings import decoded
from megaplato.ingest.containers.file import Line
from megaplato.ingest.containers.html_text import html_mail_text
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import notice, placeholder
from megaplato.text.message import Message

_LONGEST_MAIL = 200_000_000  # characters, with its attachments
# A body's line may also begin with From, but hardly with a time and a year. Thunderbird may write the word alone.
_SEPARATOR = re.compile(r"From (?:$|(?=.{0,200}\d:\d\d)(?=.{0,200}\d{4})\S+ )")
_ENVELOPE = re.compile(r"\s*(?:>?From .*\n)*")
_HEADERS = re.compile(r"(?:[\w-]+:.*\n(?:[ \t].*\n)*+)++")
_ID = re.compile(r"<[^<>\s]+>")
# By header, the values that mark an automatic reply, or a mail that is deleted, unsent or spam.
_LEFT_OUT = {
    "auto-submitted": r"^auto-replied",
    "x-gmail-labels": r"(?i)(?:^|,)\s*(?:spam|drafts?|trash)\s*(?:,|$)",
    "x-mozilla-status": r"[89a-f]$",
}
# The line that introduces a quotation, such as "On Monday, 3 March, Ana wrote:". It may be wrapped onto a second line.
_ATTRIBUTION = r"""(?: (?:On|Am|Le|El|Il|Em|Op|Den)\ (?=.*\d) (?:.*\n)??.*
        (?:wrote|écrit|escribió|scritto|escreveu|(?:schrieb|schreef|skrev).*(?:<\n.*)?)
    | (?:.*@.*\n)?.*写道 | Begin\ forwarded\ message
    | (?: .{1,80}\ (?:wrote|writes) | (?=.*<[^<>\s@]+@).* ) (?=:\n++>)  # these count only just above a marked quotation
    ) \ ?[:：]$"""
# The heading of Outlook's quotation. People type From and To too, so it must also have an address, Sent or a subject.
_OUTLOOK_HEADING = r"""\*?(?:From|Von|De|Da|Van|Fra|Från|Od|От|发件人|寄件者|差出人|보낸\ 사람)\ ?[:：]
    (?: (?=.*@).*\n [^:：\n]{1,20}[:：]
    | .*\n (?:[^:：\n]{1,20}[:：].*\n){0,3} \*?(?:Sent|Gesendet|Envoyé|Enviado|发送时间
        |Subject|Betreff|Objet|Asunto|Assunto|Oggetto|Onderwerp|Emne|Ämne|Temat|Тема|主题|主旨|件名|제목)\ ?[:：] )"""
_APPENDED = re.compile(
    rf"""^(?: --\ ?$ | _{{20,}}$  # a signature, or a list's footer
    | -{{2,}}\ ?(?i:original|forwarded|next\ part|ursprüngliche|message\ d|mensaje|原始邮件).*-$
    | {_OUTLOOK_HEADING}
    | {_ATTRIBUTION} (?!\n++>) )  # a quotation that has no marks""",
    re.MULTILINE | re.VERBOSE,
)
# Lines that begin with >, unless all are Python's prompts.
_QUOTED = re.compile(rf"^(?:{_ATTRIBUTION}\n++)? (?!(?:>>>\ .*\n)++(?!>)) (?:>.*\n?)+", re.MULTILINE | re.VERBOSE)


def recognises(file: DialogueFile) -> bool:
    headers = _HEADERS.match(_ENVELOPE.sub("", file.head[:100_000], count=1))
    names = {name.lower() for name in re.findall(r"(?m)^[\w-]+", headers[0] if headers else "")}
    return "from" in names and ("message-id" in names or bool(_SEPARATOR.match(file.opening[0].text)))


def read(file: DialogueFile) -> Iterator[Message]:
    seen: set[str] = set()  # a mail that was sent to a list comes back with a footer

    def parse(passage: Line) -> list[Message]:
        content = _ENVELOPE.sub("", passage.text, count=1).encode(errors="surrogateescape")
        mail = email.message_from_bytes(content, policy=email.policy.default)
        raw = {name.lower(): value for name, value in mail.raw_items()}
        (id_, *_) = _ID.findall(raw.get("message-id", "")) or [f"{file.number + 1}-{next(file.numbers)}"]
        if id_ in seen or any(re.search(pattern, raw.get(name, "")) for name, pattern in _LEFT_OUT.items()):
            return notice(file, passage)
        seen.add(id_)
        if not (text := _typed(mail, passage.source)):
            return placeholder(file, passage)
        ancestors = _ID.findall(raw.get("references", "")) + _ID.findall(raw.get("in-reply-to", ""))[:1]
        name, address = parseaddr(raw.get("from", "").replace(" at ", "@"))  # as a list's archive hides it
        speaker = str(email.policy.default.header_factory("name", name or address)) or None
        parent = ancestors[-1] if ancestors else None
        return [Message("", id_, parent, speaker, text, target=file.chooses(raw), source=passage.source)]

    return file.messages(file.passages(_SEPARATOR.match, _LONGEST_MAIL), parse)


def _typed(mail: Any, source: str) -> str:
    """Returns what the sender wrote, without what they quoted."""
    if (body := mail.get_body(("plain", "html"))) is None:
        return ""
    content = body.get_payload(decode=True) or b""
    try:
        text = content.decode(body.get_content_charset("utf-8")).replace("\r\n", "\n")
    except (LookupError, ValueError):  # mail programs often name a wrong or an unknown charset
        text = "".join(decoded(iter([content]), None, source))
    if body.get_content_subtype() == "html":
        text = html_mail_text(text)
    elif body.get_param("format") == "flowed":  # a space ends each line that was only wrapped
        text = re.sub(r"(?m)(?<!^--) \n(?!>)", " ", text)
    text = _APPENDED.split(text.replace("\n>From ", "\nFrom "), maxsplit=1)[0]
    return re.sub(r"\n{3,}", "\n\n", _QUOTED.sub("", text)).strip()
