"""ParlAI's dialog format: `text:...<TAB>labels:...` on each line, up to one with `episode_done:True`.

Only the labels are in the loss, as in ParlAI.
"""

import re
from collections.abc import Iterator

from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.personachat import PARTNER, SILENCE, YOU
from megaplato.text.message import Message

_TEXT = re.compile(r"(?:^|\t)text:")
_LABELS = re.compile(r"(?:^|\t)(?:eval_)?labels:")
_DONE = re.compile(r"(?i)(?:^|\t)episode_done:(?:true|1)\s*(?:\t|$)")
_PERSONA = "your persona:"


def recognises(file: DialogueFile) -> bool:
    texts = [line.text for line in file.opening]
    return 2 * sum(bool(_TEXT.search(text) and _LABELS.search(text)) for text in texts) >= len(texts)


def read(file: DialogueFile) -> Iterator[Message]:
    return threads_of_dialogues(_episodes(file))


def _episodes(file: DialogueFile) -> Iterator[list[Message]]:
    episode: list[Message] = []
    persona: list[str] = []

    def parse(line: Line) -> list[Message]:
        cells = {key: value for key, _, value in (cell.partition(":") for cell in line.text.split("\t"))}
        if "text" not in cells:
            raise ValueError("this line has no text:")
        said = []
        for text in _unescaped(cells["text"]).split("\n"):
            if text.startswith(_PERSONA):
                persona.append(text.removeprefix(_PERSONA).strip())
            elif text != SILENCE:
                said.append(text)
        label, *others = cells.get("labels", cells.get("eval_labels", "")).split("|")
        if others:
            file.notes.add_routine("further label(s) of a line are left out", line.source, len(others))
        reply = utterance(_unescaped(label), line, YOU, target=file.chooses(cells))
        reply.knowledge = tuple(persona)
        return [each for each in (utterance("\n".join(said), line, PARTNER, target=False), reply) if each.text]

    for line in file.lines():
        episode += file.messages([line], parse)
        if _DONE.search(line.text):
            if episode:
                yield episode
            episode = []
            persona.clear()
    if episode:
        yield episode


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t").replace("__PIPE__", "|")
