"""A meeting's transcript as WebVTT or SRT. A cue is `Name: text` in Zoom's, and `<v Name>text</v>` in Teams's."""

import html
import io
import re
from collections.abc import Iterator
from functools import partial

import webvtt

from megaplato.errors import UserError
from megaplato.ingest.containers.file import Line, UnknownFormatError
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.messengers import logged
from megaplato.ingest.values import fingerprint
from megaplato.text.message import Message

_OPENS = re.compile(r"\s*(?:WEBVTT|\d+\n[\d:,]+ --> )")
_NAME = re.compile(r"([^:：\n!?]{1,60})(?::\s|：)")
_TAG = re.compile(r"</?[a-z\d][^<>]*>")  # Zoom does not escape the < of a text, which webvtt would take for a tag


def recognises(file: DialogueFile) -> bool:
    return bool(_OPENS.match(file.head))


def read(file: DialogueFile) -> Iterator[Message]:
    whole = "".join(passage.text for passage in file.passages(lambda _: False)).strip()
    try:
        cues = webvtt.from_buffer(io.StringIO(whole), format="vtt" if whole.startswith("WEBVTT") else "srt").captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise UserError(f"{file.name} cannot be read as subtitles: {error}.") from None
    if 2 * sum(bool(cue.voice or _NAME.match(cue.text)) for cue in cues) <= len(cues):
        raise UnknownFormatError(
            f"{file.name} is no dialogue format that megaplato knows: its subtitles name no speakers."
        )
    chat = f"meeting {fingerprint(cue.text for cue in cues)}"
    speaker = None  # a cue with no name goes on from the one before
    for number, cue in enumerate(cues, 1):
        said = _TAG.sub("", cue.raw_text)
        name = None if cue.voice else _NAME.match(said)
        speaker = html.unescape(name[1] if name else cue.voice or speaker or "") or None
        text = " ".join(html.unescape(said[name.end() if name else 0 :]).split())
        parse = partial(logged, file, chat=chat, speaker=speaker, text=text, seconds=cue.start_in_seconds)
        yield from file.messages([Line(f"{file.name}, cue {number}", text)], parse)
