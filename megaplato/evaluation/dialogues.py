"""Reads the dialogues for `score`, `generate` and `evaluate`, from users' files or a corpus's held-out split."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path

from megaplato.data.corpus import Corpus
from megaplato.data.layouts import style_of
from megaplato.data.layouts.chat import template_of
from megaplato.data.mixture import stored_folders
from megaplato.data.trees import NONE
from megaplato.data.utterances import Utterance
from megaplato.errors import UserError
from megaplato.ingest.database import database_of
from megaplato.ingest.files import DialogueFiles
from megaplato.ingest.linking import link
from megaplato.ingest.options import ReadOptions
from megaplato.ingest.preparing.assistants import keep_assistant_loss_only
from megaplato.model.weights import StoredModel
from megaplato.text.message import SPLITS, Message
from megaplato.text.tokenizers.chat import ChatTokenizer

log = logging.getLogger(__name__)

NO_REPLIES = (
    "There is no reply here: no message has text and a parent. `megaplato convert FILE` shows how a file is read."
)


@dataclass(frozen=True)
class DialogueEntry:
    """A message of a file or corpus, linked to its context."""

    thread: str
    id: str
    utterance: Utterance
    is_target: bool
    is_answered: bool  # whether a message that is not blank replies to it

    @property
    def is_reply(self) -> bool:
        """True if a model could have written it: it has a parent, and is not a tool's result."""
        return self.utterance.before is not None and not self.utterance.extras.result_of

    @property
    def is_blank(self) -> bool:
        """True if it has no text, and is neither a tool call nor a tool's result, which need none."""
        return not (self.utterance.text.strip() or _uses_tool(self.utterance))

    @property
    def is_in_loss(self) -> bool:
        return self.is_target and self.is_reply and not self.is_blank


def read_entries(
    paths: Sequence[Path], reading: ReadOptions, model: StoredModel, *, with_users: bool = False
) -> list[DialogueEntry]:
    """Returns the messages as `prepare` would keep them for this model.

    In dialogues with an assistant, `prepare` keeps the users' turns only as context. `with_users` leaves them as
    targets.
    """
    folders = [stored_folders(str(path)) for path in paths]
    if not any(folders):
        strips_texts = not isinstance(model.tokenizer, ChatTokenizer)
        files = DialogueFiles(paths, replace(reading, tokenizer=model.tokenizer, strips_texts=strips_texts))
        entries = entries_in(files, with_users=with_users)
    elif all(folders):
        entries = _held_out_entries([Corpus(folder) for group in folders for folder in group])
    else:
        raise UserError("Name either corpora or dialogue files, not both.")
    if not model.spec.sample_layout.max_knowledge and any(entry.utterance.knowledge for entry in entries):
        log.warning("The model was trained without knowledge, so it does not see these dialogues' knowledge.")
    return without_unsupported(entries, model)


def without_unsupported(entries: list[DialogueEntry], model: StoredModel) -> list[DialogueEntry]:
    """Removes the tool use and the reasoning if the model's sample layout cannot represent them."""
    layout = model.spec.sample_layout
    template = template_of(layout, model.tokenizer) if style_of(layout).is_templated else None
    lacks = "this model's chat template does not support" if template else "only a chat template supports"
    has_tools = any(entry.utterance.tools or _uses_tool(entry.utterance) for entry in entries)
    # An evaluator reads a turn's text alone, and would take a tool's result for a user's words.
    if has_tools and not (template and template.holds_tools and model.evaluator is None):
        kept = without_tool_use(entries)
        if count := sum(entry.is_in_loss for entry in entries) - sum(entry.is_in_loss for entry in kept):
            if not any(entry.is_in_loss for entry in kept):
                raise UserError(
                    f"Every reply here calls a tool or follows a call, and {lacks} tools. Name a model whose template "
                    "has them, as `megaplato import hf NAME --template chatml` makes."
                )
            log.warning(
                "%s reply(s) call a tool or follow a call, and are left out, since %s tools.", f"{count:,}", lacks
            )
        entries = kept
        for entry in entries:
            entry.utterance.tools = ()
    reasoned = [entry.utterance for entry in entries if entry.utterance.extras.reasoning]
    if reasoned and not (template and template.holds_reasoning):
        log.warning("%s reply(s) are taken without their reasoning, since %s it.", f"{len(reasoned):,}", lacks)
        for utterance in reasoned:
            utterance.extras = utterance.extras._replace(reasoning="")
    return entries


def _uses_tool(utterance: Utterance) -> bool:
    return bool(utterance.extras.calls or utterance.extras.result_of)


def without_tool_use(entries: list[DialogueEntry]) -> list[DialogueEntry]:
    """Returns the entries that are not a tool call or result, and have none in their context."""
    depends: dict[Utterance | None, bool] = {None: False}
    for entry in entries:
        path = chain([entry.utterance], entry.utterance.history())  # a parent may come later, or not be an entry
        for each in reversed([*takewhile(lambda each: each not in depends, path)]):
            depends[each] = depends[each.before] or _uses_tool(each)
    return [entry for entry in entries if not depends[entry.utterance]]


def entries_in(files: DialogueFiles, *, with_users: bool = False) -> list[DialogueEntry]:
    """Returns every message, in the trees that `prepare` would make of them."""
    messages = files.linked()
    splits = [split for split in SPLITS if any(each.split == split for each in messages)]
    if len(splits) > 1:
        log.warning(
            "These files hold several splits (%s), and all are read. To read one, name its files alone.",
            ", ".join(splits),
        )
    if any(each.speaker for each in messages) and not (with_users or files.reading.target_speaker):
        _make_users_context(messages, files.reading)
    return linked_entries(messages)


def _make_users_context(messages: list[Message], reading: ReadOptions) -> None:
    """Applies `prepare`'s rule that, where there is an assistant, only its turns are targets."""
    with database_of(messages) as db:
        link(db, reading.skip_malformed)
        if keep_assistant_loss_only(db, bool(reading.target_if)):
            for (row,) in db.run("SELECT row FROM messages WHERE NOT target"):
                messages[row].target = False


def linked_entries(linked: Iterable[Message]) -> list[DialogueEntry]:
    """Returns an entry for each message that is not a rejected reply. Every parent must be among the messages.

    Like a negative, a reply that was rated thumbs-down is not a target.
    """
    messages = {(each.split, each.thread, each.id): each for each in linked}
    turns = {
        key: Utterance(each.text, None, each.speaker, each.role, each.knowledge, extras=each.extras, tools=each.tools)
        for key, each in messages.items()
    }
    for key, message in messages.items():
        if message.parent is not None:
            turns[key].before = turns[message.split, message.thread, message.parent]
    answered = {turns[key].before for key, message in messages.items() if not message.is_blank}
    return [
        DialogueEntry(each.thread, each.id, turns[key], each.target and not each.is_bad, turns[key] in answered)
        for key, each in messages.items()
        if not each.rejected
    ]


def _held_out_entries(corpora: list[Corpus]) -> list[DialogueEntry]:
    """Returns the replies of the test split or, if that is empty, of the validation split."""
    for split in "test", "valid":
        if any(len(corpus.replies[split]) for corpus in corpora):
            log.info("Reading the %s split of the corpus.", split)
            return [entry for corpus in corpora for entry in entries_of(corpus, corpus.replies[split].tolist())]
    raise UserError(
        f"The corpus {corpora[0].folder} has no test or validation samples. Name dialogue files instead, or prepare it "
        "with --test FILE."
    )


def entries_of(corpus: Corpus, replies: Sequence[int]) -> list[DialogueEntry]:
    """Returns an entry for each of these corpus nodes.

    A corpus stores no ids. So an entry's id is its node number, and its thread is the corpus's folder and the node
    number of its root.
    """
    turns: dict[int, Utterance] = {}
    roots: dict[int, int] = {}
    for reply in replies:
        # From the reply up to the first ancestor that an earlier reply shares.
        unread = list(takewhile(lambda node: node not in turns, chain([reply], corpus.ancestors(reply))))
        for node in reversed(unread):
            parent = next(corpus.ancestors(node), NONE)
            text, speaker, role, extras = corpus.text_turn(node)
            knowledge, tools = corpus.knowledge_texts(node), corpus.tools(node)
            turns[node] = Utterance(text, turns.get(parent), speaker, role, knowledge, extras=extras, tools=tools)
            roots[node] = roots.get(parent, node)
    answered = {utterance.before for utterance in turns.values()}
    return [
        DialogueEntry(f"{corpus.folder}:{roots[reply]}", str(reply), turns[reply], True, turns[reply] in answered)
        for reply in replies
    ]
