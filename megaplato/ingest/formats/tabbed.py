"""A dialogue on each line, with tabs between any number of turns."""

from collections import Counter
from collections.abc import Iterator

from megaplato.ingest.containers.delimited import rows
from megaplato.ingest.containers.file import Record
from megaplato.ingest.formats.contract import DialogueFile
from megaplato.ingest.formats.dialogues import threads_of_dialogues, utterance
from megaplato.ingest.formats.eou import EOU
from megaplato.ingest.formats.lccc import unspaced_if_lccc
from megaplato.ingest.formats.pairs import holds_sentences
from megaplato.text.message import Message


def recognises(file: DialogueFile) -> bool:
    """Returns whether all columns are speech, and the lines are neither pairs nor knowledge, context and response."""
    texts = [line.text.rstrip() for line in file.opening]
    dialogues = [text.split("\t") for text in texts if "\t" in text]
    if 2 * len(dialogues) < len(texts) or any(EOU in text or "[SEP]" in text for text in texts):
        return False
    ((width, count),) = Counter(map(len, dialogues)).most_common(1)
    if width <= 3 and count > 0.8 * len(dialogues):
        return False
    columns = (tuple(turns[at] for turns in dialogues if at < len(turns)) for at in range(min(width, 20)))
    return all(map(holds_sentences, columns))


def read(file: DialogueFile) -> Iterator[Message]:
    def parse(record: Record) -> list[Message]:
        return [utterance(text, record) for text in record.value if text.strip()]

    messages = threads_of_dialogues(file.each(rows(file, file.lines(blank=True), "\t", may_be_raw=True), parse))
    return unspaced_if_lccc(messages, None, (line.text for line in file.opening))
