"""What `score`, `generate` and `evaluate` run a model over: users' files, or a corpus's held-out split."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megaplato.data.corpus import Corpus
from megaplato.data.mixture import stored_folders
from megaplato.data.trees import NONE
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.ingest.files import Files
from megaplato.ingest.options import Reading
from megaplato.model.weights import StoredModel
from megaplato.text.message import SPLITS

log = logging.getLogger(__name__)

NO_REPLIES = (
    "There is no reply here: no message has text and a parent. `megaplato convert FILE` shows how a file is read."
)


@dataclass(frozen=True)
class Entry:
    """A message of a file or corpus, in its dialogue."""

    thread: str
    id: str
    utterance: Utterance
    is_target: bool
    is_answered: bool  # by a message that has text


def read_entries(paths: Sequence[Path], reading: Reading, model: StoredModel) -> list[Entry]:
    folders = [stored_folders(str(path)) for path in paths]
    if not any(folders):
        entries = entries_in(Files(paths, replace(reading, tokenizer=model.tokenizer)))
    elif all(folders):
        entries = _held_out_entries([Corpus(folder) for group in folders for folder in group])
    else:
        raise UserError("Name either corpora or dialogue files, not both.")
    if not model.spec.sample_layout.max_knowledge and any(entry.utterance.knowledge for entry in entries):
        log.warning("The model was trained with no place for knowledge, so it does not see that of these dialogues.")
    return entries


def entries_in(files: Files) -> list[Entry]:
    """Every message, in the trees that `prepare` would make of them."""
    messages = {(each.split, each.thread, each.id): each for each in files.linked()}
    splits = [split for split in SPLITS if any(each.split == split for each in messages.values())]
    if len(splits) > 1:
        log.warning(
            "These files hold several splits (%s), and all are read. To read one, name its files alone.",
            ", ".join(splits),
        )
    said = {key: Utterance(each.text, None, each.speaker, each.role, each.knowledge) for key, each in messages.items()}
    for key, message in messages.items():
        if message.parent is not None:
            said[key].before = said[message.split, message.thread, message.parent]
    answered = {utterance.before for utterance in said.values() if utterance.text.strip()}
    return [
        Entry(each.thread, each.id, said[key], each.target, said[key] in answered) for key, each in messages.items()
    ]


def _held_out_entries(corpora: list[Corpus]) -> list[Entry]:
    """Of the test split or, if that is empty, of the validation split."""
    for split in "test", "valid":
        if any(len(corpus.replies[split]) for corpus in corpora):
            log.info("Reading the %s split of the corpus.", split)
            return [entry for corpus in corpora for entry in entries_of(corpus, split)]
    raise UserError(
        f"The corpus {corpora[0].folder} has no test or validation samples. Name dialogue files instead, or prepare it "
        "with --test FILE."
    )


def entries_of(corpus: Corpus, split: str) -> list[Entry]:
    """A corpus keeps no ids. So an id is a node's number, and a thread is the corpus's folder with its root's."""
    said: dict[int, Utterance] = {}
    roots: dict[int, int] = {}
    replies = corpus.replies[split].tolist()
    for reply in replies:
        undecoded = []  # from the reply up to the first ancestor that an earlier reply shares
        node = reply
        for turn in corpus.path_to_root(reply):
            if node in said:
                break
            undecoded.append((node, turn))
            node = int(corpus.nodes["parent"][node])
        parent = node
        for node, turn in reversed(undecoded):
            knowledge = tuple(map(corpus.tokenizer.decode, corpus.knowledge(node)))
            text = corpus.tokenizer.decode(turn.pieces)
            said[node] = Utterance(text, said.get(parent), turn.speaker, turn.role, knowledge)
            roots[node] = node if parent == NONE else roots[parent]
            parent = node
    answered = {utterance.before for utterance in said.values()}
    return [
        Entry(f"{corpus.folder}:{roots[reply]}", str(reply), said[reply], True, said[reply] in answered)
        for reply in replies
    ]
