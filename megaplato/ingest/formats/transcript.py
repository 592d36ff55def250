"""A transcript: `Name: text`, with an empty line, a rule or a heading between conversations.

A line with no name continues the turn before it. Between a user and an assistant, so does one such as `Step 1: Mix.`
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from megaplato.errors import UserError
from megaplato.ingest.containers.file import Line
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.guessing import has_log_levels, may_be_guessed
from megaplato.ingest.formats.roles import ASKS
from megaplato.ingest.formats.tool_results import read_by_role
from megaplato.ingest.values import as_speaker
from megaplato.text.message import Message

# A name of up to four words, perhaps with a time or in bold. The colon is not that of a link or a time.
_NAME = r"#?[^\W\d_][\w.'’#-]{0,24}(?: [\w.'’()#-]{1,24}){0,3}?"
_TIME = r"[\[(]?\d\d?:\d\d(?::\d\d)?[\])]?"
LABEL = rf"(?:{_TIME} )?(?:\*\*)?({_NAME})(?: {_TIME})?(?:\*\*)? ?(?::(?!//|(?<=\d:)\d)|：)(?:\*\*)?"
_LABEL = re.compile(rf"\s?{LABEL}")
_BREAK = re.compile(
    r"(?i)[-=*_#]{3,}|\[scene\b.*\]"
    r"|[-=#* ]{0,40}(?:conversation|dialogue|dialog|chat|scene|session|对话) ?#?\d+[-=*:： ]{0,40}"
    r"|(?:[a-z]{3,9} \d\d?, \d{4}|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}),? \d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?"  # a date
)
_DIRECTION = re.compile(r"(?m)^(?:\[[^\n\]]*\]|\([^\n)]*\))[ \t]*$")  # a line such as (They all stare.)
_ROLES = {"user", "assistant", "system", "human", "tool", "You said", "ChatGPT said"}
_PARTICULARS = {"title", "date", "time", "location", "duration", "participants", "subject"}  # of a heading
_OPENS_REMARK = re.compile(r"(?i)note|nb|p\.?s\.?|tip|edit|update|example|warning|step \d+|注|注意|备注")
_TITLE_LINES = 5


def recognises(file: DialogueFile) -> bool:
    """Returns whether most lines have names. Those must recur, unlike a settings file's keys, or the file be named."""
    texts = [line.text for line in file.opening if not _BREAK.fullmatch(line.text.strip())]
    names = _names(file)
    if not may_be_guessed(file) or len(names) < 2 or not any(map(_speaker, texts[:_TITLE_LINES])):
        return False
    if _is_chat(names):  # whose answers may have many lines
        return True
    if 2 * names.total() < len(texts) or has_log_levels(names):
        return False
    if file.is_named:
        return names.total() > len(names) or not any(name.islower() for name in names)
    return 2 * names.total() >= 3 * len(names) and names.total() > 0.8 * len(texts)


def read(file: DialogueFile) -> Iterator[Message]:
    return threads_of_dialogues(_dialogues(file), merge_turns=file.reading.merge_turns is not False)


def _speaker(text: str) -> str | None:
    found = _LABEL.match(text)
    is_particular = found and found[1].lower() in _PARTICULARS
    return as_speaker(found[1]) if found and not is_particular and not _BREAK.fullmatch(text.strip()) else None


def _names(file: DialogueFile) -> Counter[str]:
    return Counter(filter(None, (_speaker(line.text) for line in file.opening)))


def _is_chat(names: Counter[str]) -> bool:
    return len(names.keys() & _ROLES - {"system", "tool"}) > 1


def _refuse_lone_name(file: DialogueFile, names: Counter[str]) -> None:
    """Stops at a name that speaks once among regular speakers, and may be none. In a cast, some have one line."""
    if names.total() <= 2 * len(names):
        return
    is_cast = sum(count > 1 for count in names.values()) > 2
    for line in file.opening:
        name = _speaker(line.text)
        is_lone = name and names[name] == 1 and name not in _ROLES and not _LABEL.fullmatch(line.text.rstrip())
        if name and is_lone and (not is_cast or _OPENS_REMARK.fullmatch(name)):
            raise UserError(
                f"{line.source}: {name} speaks only here, and may be no speaker. If the line belongs to the turn "
                "before, put two spaces before it. If every name is a speaker, give --format transcript."
            )


def _dialogues(file: DialogueFile) -> Iterator[list[Message]]:
    names = _names(file)
    is_chat = _is_chat(names)
    if not is_chat and not file.reading.format:
        _refuse_lone_name(file, names)

    def is_turn(text: str) -> bool:
        speaker = _speaker(text)
        if is_chat or not speaker:
            return speaker in _ROLES
        is_lone_heading = names[speaker] < 2 and bool(_LABEL.fullmatch(text.rstrip()))  # as of a list
        return not is_lone_heading

    def parse(passage: Line) -> list[Message]:
        _, name, text = _LABEL.split(passage.text, maxsplit=1)
        if not is_chat:
            text, directions = _DIRECTION.subn("", f":{text}")  # the colon keeps the turn's own line from matching
            text = text[1:]
            if directions:
                file.notes.add_routine("stage direction(s) are left out", passage.source, directions)
        message = utterance(text, passage, as_speaker(name))
        if message.speaker == "tool":
            read_by_role(message)
        message.in_log = True
        return [message] if message.text else []

    lines = file.head.split("\n", 5000)[:5000]
    spacing = _usual_spacing([(number, is_turn(text)) for number, text in enumerate(lines) if text.strip()])
    dialogue: list[Message] = []
    prompts: tuple[str, ...] = ()
    has_ended = False  # whether the next turn opens a new conversation
    for passage in file.passages(lambda text: is_turn(text) or bool(_BREAK.fullmatch(text.strip()))):
        first, _, rest = passage.text.partition("\n")
        is_break = bool(_BREAK.fullmatch(first.strip()))
        if is_turn(first):
            if has_ended and dialogue:
                yield dialogue
                dialogue = []
                prompts = ()
            for message in file.messages([passage], parse):
                if message.speaker == "system" and not dialogue:
                    prompts += (message.text,)
                else:
                    message.knowledge = () if message.speaker in ASKS else prompts
                    dialogue.append(message)
        elif is_chat and dialogue and rest.strip():  # a rule inside an answer
            dialogue[-1].text += "".join(f"\n\n{each.text}" for each in file.messages([passage], _whole))
            is_break = False
        elif not is_break or rest.strip():
            file.notes.add("passage(s) have no speaker, and are not read", passage.source)
        empty_lines = passage.text.count("\n", len(passage.text.rstrip()))
        has_ended = is_break or empty_lines > spacing
    if dialogue:
        yield dialogue


def _whole(passage: Line) -> list[Message]:
    return [utterance(passage.text, passage)]


def _usual_spacing(filled: list[tuple[int, bool]]) -> int:
    """Returns how many empty lines part two turns, given each filled line's number and whether it opens a turn."""
    gaps = Counter(below - above - 1 for (above, _), (below, is_turn) in pairwise(filled) if is_turn)
    return min((gap for gap, count in gaps.items() if 3 * count >= gaps.total()), default=0)
