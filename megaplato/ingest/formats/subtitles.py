"""A meeting's transcript as WebVTT or SRT. A cue is `Name: text` in Zoom's, and `<v Name>text</v>` in Teams's."""

import html
import io
import re
from collections import Counter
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
_NEXT_SPEAKER = re.compile(r"(?=<v[ .])|\n(?=(?:[A-Z][\w.]* ){0,2}[A-Z]\w*: )")
_NAME = re.compile(r"<v(?:\.\S+)? ([^<>]+)>|([^:：\n!?]{1,60})(?::\s|：(?!\d\d))")
# Words before a colon that show it to be speech, as in "the rule is: none", unless they come as often as a name.
_SPEECH = re.compile(
    r"\b(?:the|is|are|was|for|so|to|this|that|we|you|it|said)\b|^(?:Note|Tip|Example|Step \d+)$|[是我你这就说，。]"
)
_LEAST_REPEATS = 3
_TAG = re.compile(r"</?[a-z\d][^<>]*>")  # Zoom does not escape the < of a text, which webvtt would take for a tag


def recognises(file: DialogueFile) -> bool:
    return bool(_OPENS.match(file.head))


def read(file: DialogueFile) -> Iterator[Message]:
    whole = file.whole_text().strip()
    try:
        cues = webvtt.from_buffer(io.StringIO(whole), format="vtt" if whole.startswith("WEBVTT") else "srt").captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as error:
        raise UserError(f"{file.name} cannot be read as subtitles: {error}.") from None
    # Each speaker's part of a cue, with that cue's number and start.
    parts = [
        (number, cue.start_in_seconds, part)
        for number, cue in enumerate(cues, 1)
        for part in _NEXT_SPEAKER.split(cue.raw_text)
        if part.strip()
    ]
    said = _with_names([part for *_, part in parts])
    named = sum(bool(name) for name, _ in said)
    if 2 * named <= len(said) and not (named and file.reading.format):
        remedy = " If each of the others continues the one before, give --format subtitles." if named else ""
        raise UnknownFormatError(
            f"{file.name} is no dialogue format that megaplato knows: {named} of its {len(said)} subtitles name a "
            f"speaker.{remedy}"
        )
    chat = f"meeting {fingerprint(cue.text for cue in cues)}"
    speaker = None  # a cue with no name goes on from the one before
    for (number, start, _), (name, written) in zip(parts, said, strict=True):
        speaker = html.unescape(name) or speaker
        text = " ".join(html.unescape(_TAG.sub("", written)).split())
        parse = partial(logged, file, chat=chat, speaker=speaker, text=text, seconds=start)
        yield from file.messages([Line(f"{file.name}, cue {number}", text)], parse)


def _with_names(texts: list[str]) -> list[tuple[str, str]]:
    """Returns each text's speaker, which is empty if it names none, and the rest of it."""
    labels = [_NAME.match(text if text.startswith("<v") else _TAG.sub("", text)) for text in texts]
    counts = Counter(label[2] for label in labels if label)
    said = []
    for text, label in zip(texts, labels, strict=True):
        if label and (label[1] or counts[label[2]] >= _LEAST_REPEATS or not _SPEECH.search(label[2])):
            said.append((label[1] or label[2], label.string[label.end() :]))
        else:
            said.append(("", text))
    return said
