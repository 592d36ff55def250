"""The words that WhatsApp itself writes into an export, in the commonest languages."""

import re

MARKS = "\u200e\u200f\u202a-\u202e\u2066-\u2069"  # of the direction of writing, for a regular expression
_LEFT_TO_RIGHT = "\u200e"

_ENCRYPTION = re.compile(r"Messages (and calls|to this \w+|you send to this \w+).{0,40} end-to-end encrypt")
_QUOTATION_MARK = re.compile('["“”„«»「」]')
_DELETED = (
    "This message was deleted by admin .{1,60}|"
    "This message was deleted|You deleted this message|Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|"
    "Se eliminó este mensaje|Eliminaste este mensaje|Este mensaje fue eliminado|Mensagem apagada|"
    "Essa mensagem foi apagada|Esta mensagem foi apagada|Você apagou (?:essa|esta) mensagem|Ce message a été supprimé|"
    "Vous avez supprimé ce message|Questo messaggio è stato eliminato|Hai eliminato questo messaggio|"
    "Dit bericht is verwijderd|Je hebt dit bericht verwijderd|Данное сообщение удалено|Вы удалили данное сообщение|"
    "(?:此|这条|這則)?(?:消息|信息|訊息)已[删刪]除|[你您]已?[删刪]除了?(?:此|这条|這則)(?:消息|信息|訊息)"
)
_CALLS = (
    "Missed (?:group )?(?:voice|video) call|Verpasster (?:Sprach|Video)anruf|Llamada perdida|Videollamada perdida|"
    "Chamada de (?:voz|vídeo) perdida|Appel (?:vocal|vidéo) manqué|未接(?:语音|视频|語音|視訊)(?:通话|通話|来电|來電)"
)
_ATTACHED = (
    "file attached|Datei angehängt|archivo adjunto|arquivo anexado|fichier joint|file allegato|文件附件|附件檔案"
)
_OMITTED = "(?:image|video|audio|sticker|GIF|document|Contact card) omitted"
_OTHERS = (
    "null|live location shared|Live-Standort wird geteilt|ubicación en tiempo real compartida|"
    "Waiting for this message|Esperando este mensaje|Aguardando mensagem"
)
# A poll in any language, whose options end with their votes; or an event.
_POLL = re.compile(r"[A-Z]{4,12}:\n.{1,600}\n[A-ZÓÇÃ]{4,12}: [^\n]{1,200}\(\d+ \w+\)|POLL:\n|EVENT: ", re.DOTALL)
_DOCUMENT = re.compile(r"(?i)(?:\.(?:pdf|docx?|xlsx?|pptx?|txt|csv|zip|apk|epub)|\.\w{2,5} •)\s*\Z")
# A first line that nobody typed. A caption may follow it.
_PLACEHOLDERS = (
    r'<(?![\d\s/])(?=[^>]*[^!-~])[^<>="]{1,200}>',  # words in angle brackets, in any language, but not <3 or <div>
    r"[A-Z]{3}-\d{8}-WA\d+\.\w* \(.+\)",  # a file that WhatsApp named
    rf".{{1,200}} \((?:{_ATTACHED})\)",
    rf"(?:{_DELETED}|{_CALLS}|{_OMITTED}|{_OTHERS})[.。]?",
    r"\w+: https://maps\.google\.com/\?q=\S+",
)
_PLACEHOLDER = re.compile("|".join(_PLACEHOLDERS))
_EDITED = "edited|bearbeitet|editó|editad|modifié|modificato|bewerkt|изменено|编辑|編輯"
_SUFFIX = re.compile(rf"<(?:attached: [^<>]{{1,200}}|(?=[^<>]{{0,40}}(?:{_EDITED}))[^<>]{{7,60}})>\Z")


def is_notice(name: str, text: str, marks_notices: bool) -> bool:
    """Returns whether an entry is a notice, though it has a `Name: `. iOS opens each with an invisible mark."""
    if len(_QUOTATION_MARK.findall(name)) % 2:  # the colon is in a group's title
        return True
    is_marked = text.startswith(_LEFT_TO_RIGHT) and not text.startswith(f"{_LEFT_TO_RIGHT}@")
    return (marks_notices and is_marked) or bool(_POLL.match(text) or _ENCRYPTION.match(unmarked(text)))


def what_was_typed(text: str, is_attachment: bool) -> str:
    """Returns the text without placeholders. On iOS, an attachment's comes after its caption and a mark."""
    if is_attachment and _LEFT_TO_RIGHT in text:
        text = text.partition(_LEFT_TO_RIGHT)[0]
        if _DOCUMENT.search(text):
            return ""
    first, _, rest = unmarked(text).partition("\n")
    typed = rest if _PLACEHOLDER.fullmatch(_without_suffix(first)) else unmarked(text)
    return _without_suffix(typed)


def _without_suffix(text: str) -> str:
    return _SUFFIX.sub("", text.rstrip()).rstrip()


def unmarked(text: str) -> str:
    return re.sub(f"[{MARKS}]", "", text)
