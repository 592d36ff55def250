"""Chooses the replies and questions on which models are compared. All get the same ones, and no weights are read."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
from megaplato.data.sample import Sample
from megaplato.data.shuffle import shuffled
from megaplato.data.utterances import Utterance
from megaplato.evaluation.comparison.questions import Question, questions_in
from megaplato.evaluation.dialogues import DialogueEntry, without_unsupported
from megaplato.inference.scoring import shares_contexts
from megaplato.model.weights import StoredModel
from megaplato.text.chinese import is_partly_chinese

T = TypeVar("T")

CPU_BUDGET = 4096  # tokens. Two fp32 cores then compare two models of SmolLM2-135M's size in under a minute

_CONVERSATIONS = 24  # a budget is divided among this many, if there are that many
_MOST_MISFITS = 64  # a budget counts as spent once this many replies have not fitted
_SHORTEST_LIMIT, _LONGEST_LIMIT = 40, 256  # bounds on max_tokens for a generated reply
_TOKENS_FOR_A_CHARACTER = 1.5  # a tokenizer that needs more for Chinese suggests a model that was hardly trained on it


class HeldOutReply(NamedTuple):
    """A held-out reply, and the name of its conversation."""

    conversation: str
    utterance: Utterance


@dataclass(frozen=True)
class ComparisonTasks:
    """The inputs of one model in a comparison. Only `layout` differs between the models."""

    layout: SampleLayout  # for the held-out conversations
    held_out: Sequence[HeldOutReply]
    scored: Sequence[HeldOutReply]  # those whose likelihood is measured
    rewritten: Sequence[HeldOutReply]  # those in whose place the model generates its own
    max_tokens: int  # of each generated reply
    questions: Sequence[Question]


def choose_tasks(
    entries: list[DialogueEntry], models: Sequence[StoredModel], *, budget: int | None = None, limit: int | None = None
) -> list[ComparisonTasks]:
    """Returns each model's tasks. A reply is left out unless all of the models can score it without truncation.

    A `budget` bounds the input tokens with which a model scores the replies, and also the tokens that it generates.
    `limit` takes a fixed random subset of the replies, as `evaluate` does.
    """
    readers = [_as_reader(model, models) for model in models]
    for reader in readers:
        entries = without_unsupported(entries, reader)
    held_out = [HeldOutReply(entry.thread, entry.utterance) for entry in entries if entry.is_in_loss]
    drawn = _drawn(held_out, limit)
    scored = _within(budget, drawn, readers) if budget else [each for each in drawn if _samples(each, readers)]

    texts = [each for each in scored if not each.utterance.extras.calls]
    max_tokens = _limit_on_replies(texts, models)
    rewritten = _drawn(texts, max(1, budget // max_tokens) if budget else None)
    questions = questions_in("English")
    if is_partly_chinese(each.utterance.text for each in held_out) and (
        not budget or all(map(_tokenizes_chinese_well, models))
    ):
        questions += questions_in("Chinese")
    return [
        ComparisonTasks(each.spec.sample_layout, held_out, scored, rewritten, max_tokens, questions) for each in readers
    ]


def _tokenizes_chinese_well(model: StoredModel) -> bool:
    text = "".join(question.text for question in questions_in("Chinese"))
    return len(model.tokenizer.encode([text])[0]) <= _TOKENS_FOR_A_CHARACTER * len(text)


def _as_reader(model: StoredModel, models: Sequence[StoredModel]) -> StoredModel:
    """Returns the model with the sample layout to compare it in.

    A starting model takes the trained model's layout, so that both see the same input, such as a group's names. Any
    other model keeps its own.
    """
    steps = len(model.history)
    for other in models:
        has_led_to_other = len(other.history) > steps and other.history[:steps] == model.history
        if is_trained(other) and (has_led_to_other or not is_trained(model)):
            return _reading_as(other.spec.sample_layout, model)
    return model


def is_trained(model: StoredModel) -> bool:
    """Returns whether megaplato has trained the model.

    An exported model has no history, so speakers' names or a system prompt in its layout count as evidence too.
    """
    layout = model.spec.sample_layout
    return any("steps" in entry for entry in model.history) or style_of(layout).shows_names or bool(layout.system)


def _reading_as(trained: SampleLayout, model: StoredModel) -> StoredModel:
    """Gives the starting model the trained model's layout, as far as its positions and embeddings allow."""
    own = model.spec.sample_layout
    layout = trained  # a chat template needs no extra embedding, and fits its limits to the model's positions
    if not (style_of(own).is_templated and style_of(trained).is_templated):
        limits = {name: getattr(trained, name) for name in ("max_context", "max_response", "max_turns")}
        if own.max_knowledge:  # otherwise it was never trained with knowledge
            limits["max_knowledge"] = trained.max_knowledge
        layout = replace(own, **limits)
        if layout.style != trained.style or style_of(layout).positions > model.spec.positions:
            return model
    return replace(model, spec=replace(model.spec, sample_layout=layout))


def fixed_shuffle(items: Sequence[T]) -> list[T]:
    """Returns the items in a random order that is the same every time."""
    return [items[at] for at in shuffled(np.arange(len(items)), len(items), 0)] if items else []


def _drawn(items: Sequence[T], most: int | None) -> list[T]:
    """Returns a fixed random subset of at most `most` items, in their original order."""
    return [items[at] for at in sorted(fixed_shuffle(range(len(items)))[:most])]


def _samples(reply: HeldOutReply, readers: Sequence[StoredModel]) -> list[Sample]:
    """Returns each model's sample of the reply, or an empty list if any of them would skip or truncate it."""
    samples = []
    for reader in readers:
        layout, tokenizer = reader.spec.reading_layout, reader.tokenizer
        sample = reply.utterance.scorable(layout, tokenizer)
        if not sample:
            return []
        if not style_of(layout).is_templated and len(sample.targets) <= len(
            tokenizer.encode([reply.utterance.text])[0]
        ):
            return []
        samples.append(sample)
    return samples


class InputTokenCounter:
    """Counts the input tokens that a sample adds to those chosen so far, if the model shares their common prefixes."""

    def __init__(self, reader: StoredModel) -> None:
        self._shares = shares_contexts(reader.spec)
        self._trie: dict[int, Any] = {}

    def cost(self, sample: Sample) -> int:
        node = self._trie
        for known, token in enumerate(sample.tokens):
            if token not in node:
                return len(sample.tokens) - known
            node = node[token]
        return 1

    def add(self, sample: Sample) -> None:
        node = self._trie
        for token in sample.tokens if self._shares else ():
            node = node.setdefault(token, {})


def _within(budget: int, replies: Sequence[HeldOutReply], readers: Sequence[StoredModel]) -> list[HeldOutReply]:
    """Returns the first replies of random conversations, up to a `budget` of input tokens.

    A conversation's first replies have whole contexts, which are processed only once. The conversations are visited
    round robin, and each visit may spend only a share of the budget, so that a long one cannot take it all.
    """
    conversations: dict[str, deque[HeldOutReply]] = {}
    for reply in replies:
        conversations.setdefault(reply.conversation, deque()).append(reply)
    waiting = deque(fixed_shuffle([*conversations.values()]))
    counters = [InputTokenCounter(reader) for reader in readers]
    chosen: set[HeldOutReply] = set()
    left, misfits = budget, 0
    while waiting and misfits < _MOST_MISFITS:
        own, left_at_end = waiting.popleft(), left - budget / _CONVERSATIONS
        while own and left > left_at_end and misfits < _MOST_MISFITS:
            reply = own.popleft()
            pairs = [*zip(counters, _samples(reply, readers), strict=False)]
            cost = max((tokens.cost(sample) for tokens, sample in pairs), default=None)
            if cost is None or cost > left:
                misfits += 1
                break
            for tokens, sample in pairs:
                tokens.add(sample)
            chosen.add(reply)
            left -= cost
        if own:
            waiting.append(own)
    return [reply for reply in replies if reply in chosen]


def _limit_on_replies(replies: Sequence[HeldOutReply], models: Sequence[StoredModel]) -> int:
    """Returns max_tokens, since a model may never stop: twice the 90th percentile of the true replies' lengths."""
    texts = [each.utterance.text for each in replies] or [""]
    usual = max(np.quantile([*map(len, model.tokenizer.encode(texts))], 0.9) for model in models)
    return int(np.clip(2 * usual, _SHORTEST_LIMIT, _LONGEST_LIMIT))
