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
_VOICE = re.compile(r"<v(?:\.\S+)? ([^<>]+)>")
# What stands before a line's first colon, which may be a name. A dash or >> marks a change of speaker.
_LABELLED = re.compile(r"(?:-|>>)? *(?P<label>[^:：\n!?]{1,60})(?::\s|：(?!\d\d))(?P<text>.*\n?)")
# Labels that read as speech, such as "the rule is" and "Note".
_SPEECH = re.compile(
    r"\b(?:the|is|are|was|for|so|to|this|that|we|you|it|said)\b|^(?:Note|Tip|Example|Step \d+)$|[是我你这就说，。]"
)
_RUNS_ON = re.compile(r"[A-Z][^:]* [a-z]+: [a-z]")  # as in "Quick question: who", but not in "Guest user: Who"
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
    names = _names([cue.raw_text for cue in cues])
    turns = [
        (number, cue.start_in_seconds, name, text)
        for number, cue in enumerate(cues, 1)
        for name, text in _turns(cue.raw_text, names)
    ]
    named = sum(bool(name) for _, _, name, _ in turns)
    is_enough = named > 0 if file.reading.format else 2 * named > len(turns)
    if not is_enough:
        remedy = " If each of the others continues the one before, give --format subtitles." if named else ""
        raise UnknownFormatError(
            f"{file.name} is no dialogue format that megaplato knows: {named} of its {len(turns)} subtitles name a "
            f"speaker.{remedy}"
        )
    chat = f"meeting {fingerprint(cue.text for cue in cues)}"
    speaker = None  # a cue with no name goes on from the one before
    for number, start, name, written in turns:
        speaker, text = name or speaker, " ".join(written.split())
        parse = partial(logged, file, chat=chat, speaker=speaker, text=text, seconds=start)
        yield from file.messages([Line(f"{file.name}, cue {number}", text)], parse)


def _names(cues: list[str]) -> set[str]:
    """Returns the labels that open cues and are names. If every cue has a label, as in Zoom's, all are."""
    openings = [found for cue in cues if not _VOICE.match(cue) and (found := _LABELLED.match(_without_markup(cue)))]
    counts = Counter(opening["label"] for opening in openings)
    if len(openings) == len(cues):
        return set(counts)
    names = {each["label"] for each in openings if not (_SPEECH.search(each["label"]) or _RUNS_ON.match(each[0]))}
    return names | {label for label, count in counts.items() if count >= _LEAST_REPEATS}


def _turns(cue: str, names: set[str]) -> list[tuple[str, str]]:
    """Returns each speaker's name and part of a cue. The name is empty if the cue begins with none."""
    unvoiced, *voiced = _VOICE.split(cue)
    turns: list[tuple[str, list[str]]] = [("", [])]
    for line in _without_markup(unvoiced).splitlines(keepends=True):
        labelled = _LABELLED.match(line)
        if labelled and (labelled["label"] in names or _is_new_name(labelled["label"], turns[-1][1])):
            turns.append((labelled["label"], [labelled["text"]]))
        else:
            turns[-1][1].append(line)
    turns += [
        (html.unescape(name), [_without_markup(text)]) for name, text in zip(voiced[::2], voiced[1::2], strict=True)
    ]
    return [(name, "".join(lines)) for name, lines in turns if name or "".join(lines).strip()]


def _is_new_name(label: str, lines_above: list[str]) -> bool:
    """Returns whether a label inside a cue is a name, though it opens no cue: capitalised, after a whole sentence."""
    is_capitalised = label[0].isupper() and not any(word[0].islower() for word in label.split())
    follows_sentence = bool(lines_above) and lines_above[-1].rstrip().endswith((".", "?", "!", "…"))
    return is_capitalised and follows_sentence and not _SPEECH.search(label)


def _without_markup(text: str) -> str:
    return html.unescape(_TAG.sub("", text))
