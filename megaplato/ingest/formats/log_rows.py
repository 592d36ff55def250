"""The chat logs that are plain text. Each is a row of patterns, which `logs.py` reads."""

from dataclasses import dataclass

from megaplato.ingest.formats.export_rows import KAKAOTALK_MEDIA, KAKAOTALK_NOTICES


@dataclass(frozen=True)
class Log:
    """How to recognise a log, and how its entries begin. In its patterns, ^ and $ are the ends of a line."""

    name: str  # for --format
    sign: str  # is found in its first lines, without the empty ones
    # The beginnings of its entries, of which the first that matches counts. With a `speaker`, the rest of the entry is
    # the text. `stamp` is a time, perhaps after a date; `date` is that of the entries that follow; and `chat` is the
    # title of another chat. An entry with neither a speaker, a date nor a title is a notice.
    openers: tuple[str, ...]
    not_typed: str = "(?!)"  # what is removed from a text, such as the placeholder of a picture
    has_long_entries: bool = True  # whether a line that opens no entry continues the one before
    quotes_long_texts: bool = False  # whether a text of several lines is in double quotes, as in CSV


_TIME = r"(?:[^\W\d]{2} ?)?\d\d?:\d\d(?::\d\d)?(?:\s?[AaPp]\.?[Mm]\.?)?"  # perhaps after a word such as 오전
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}"
_WORDED_DATE = r"[A-Z][a-z]{2,8} \d\d?, \d{4}"
_IRC_STAMP = rf"\[?(?P<stamp>(?:{_DATE}[ T]|[A-Z][a-z]{{2}} \d\d )?\d\d?:\d\d)(?::\d\d)?(?:Z|[+-]\d\d:?\d\d)?\]?\s+"
_IRC_NICK = r"<[ @+%~&]?(?P<speaker>[^\s<>]{1,40})>(?:\s|$)"
_LINE_DAY = rf"(?:\w{{1,4}}[.,]{{1,2}} {_DATE}(?: BE)?|{_DATE},? ?(?:[(（]\w{{1,4}}[)）]|\w{{2,5}}day|星期\w|\w요일))"
_KAKAO_DATE = rf"(?:\d{{4}}년 \d\d?월 \d\d?일|\d{{4}}\. \d\d?\. \d\d?\.|{_WORDED_DATE}(?: at|,)?)"
_KAKAO_DAY = rf"(?:\w+day, )?{_KAKAO_DATE}(?: \w요일)?"
_KAKAO_ON_PC = rf"\[(?P<speaker>.{{1,100}}?)\] \[(?P<stamp>{_TIME})\] ?"
_IMESSAGE_STAMP = rf"{_WORDED_DATE} +{_TIME}"

LOGS = (
    Log(
        "irc",
        sign=rf"^{_IRC_STAMP}{_IRC_NICK}",
        openers=(
            rf"(?:{_IRC_STAMP})?{_IRC_NICK}",
            r"--- Day changed(?P<date>.*)",
            rf"(?:{_IRC_STAMP})?(?:===|---|-!-|\*|-->|<--|-\S+-\s)",
        ),
        has_long_entries=False,
    ),
    Log(
        "line",
        sign=rf"^{_LINE_DAY}\n{_TIME}\t",
        openers=(rf"(?P<stamp>{_TIME})\t(?:(?P<speaker>[^\t\n]+)\t)?", rf"(?P<date>{_LINE_DAY})$"),
        not_typed=r"\A(?:\[[^\]\n]{1,20}\]|☎.*)\Z",  # [Photo] in any language, or a call
        quotes_long_texts=True,
    ),
    Log(
        "kakaotalk",
        sign=rf"^-{{9,}} {_KAKAO_DAY} -{{9,}}$|^{_KAKAO_DATE} {_TIME}, .+ : |\A.*카카오톡 대화$",
        openers=(
            _KAKAO_ON_PC,
            rf"(?P<stamp>{_KAKAO_DATE} {_TIME})(?:, (?P<speaker>.{{1,100}}?) : |[,:] |$)",
            rf"(?:-{{9,}} )?(?P<date>{_KAKAO_DAY})(?: -{{9,}}|(?<=요일))$|(?=\w+day, ){_KAKAO_DAY}$",
            rf"(?:{KAKAOTALK_NOTICES}|.{{1,300}} (?:joined|left) this chatroom\.)",
        ),
        not_typed=rf"\A(?:{KAKAOTALK_MEDIA})\Z",
    ),
    Log(
        "qq",
        sign=r"\A消息记录（|^={60,}\n消息对象[:：]",
        openers=(
            rf"{_DATE} {_TIME} .*\(10{{4,6}}\)$",  # QQ's own number
            rf"(?P<stamp>{_DATE} {_TIME}) (?:【.*?】)?(?P<speaker>.+?)(?:\(\d+\)|<\S+>)?$",
            r"消息对象[:：](?P<chat>.+)",
            r"(?P<chat>={60,}$|消息分组[:：].*)",
        ),
        not_typed=r"\[(?:图片|表情|动画表情|语音|视频|文件|闪照)\]|\A\[QQ红包\].*",
    ),
    Log(  # imessage-exporter's text. A reply is indented under its parent, and comes again in its own place
        "imessage",
        sign=rf"^{_IMESSAGE_STAMP}(?: \(.+\))?\n.+\n.",
        openers=(
            rf"(?P<stamp>{_IMESSAGE_STAMP})(?: \(.+\))?$(?:\n(?P<speaker>.+))?",
            rf"{_IMESSAGE_STAMP} .+ (?:the conversation|the group photo|unsent a message|kept an audio message)",
        ),
        not_typed=(
            rf"(?s:\A\s*{_IMESSAGE_STAMP}.*^Edited [^:\n]+: |^(?:Tapbacks:$|Reactions:$|    {_IMESSAGE_STAMP}).*)"
            r"|^(?:This message (?:responded to an earlier message\.|was deleted from the conversation!)"
            r"|Sent with \w+(?: \w+)?|(?:(?:[/~].*/)?Messages/A|a)ttachments/.+|Sticker from .+)$\n?"
        ),
    ),
)
