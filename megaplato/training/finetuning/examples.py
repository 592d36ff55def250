"""Generates the greedy replies that `finetune`'s report shows, and checks the model's tool calls."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from megaplato.data.corpus import Corpus
from megaplato.data.sample import Sample
from megaplato.data.shuffle import shuffled
from megaplato.data.trees import Indices
from megaplato.data.utterances import Utterance
from megaplato.evaluation.comparison.tasks import InputTokenCounter
from megaplato.evaluation.dialogues import entries_of
from megaplato.evaluation.tools import has_right_arguments, has_right_tools, spelt_out
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.model.weights import StoredModel

_SHOWN_REPLIES = 3
_DRAWN_REPLIES = 32  # the shown replies are chosen among this many
_SHORT_PROMPT = 256  # tokens. Among longer prompts the shortest are shown, as a CPU takes seconds for each
_REPLY_TOKENS, _MAX_REPLY_TOKENS = 48, 256  # a call or reasoning may get twice the true reply's length
_MAX_CALLS, _MIN_CALLS = 50, 5
_DECODE_COST = 12  # on a CPU, decoding one token takes as long as prefilling this many
_SHOWN_CHARACTERS = 200


class ReportExample(NamedTuple):
    reply: Utterance
    sample: Sample


def shown_examples(corpus: Corpus, split: str, model: StoredModel, budget: int) -> list[ReportExample]:
    """Returns a few replies with short prompts, and among them a call if there is one."""
    drawn = islice(_examples(corpus, model, corpus.replies[split]), _DRAWN_REPLIES)
    ordered = sorted(drawn, key=lambda each: max(each.sample.prefix, _SHORT_PROMPT))
    call = next((each for each in ordered if each.reply.extras.calls), None)
    return _within(budget, sorted(ordered, key=lambda each: each is not call)[:_SHOWN_REPLIES], model, decode_cost=0)


def call_examples(corpus: Corpus, split: str, model: StoredModel, budget: int) -> tuple[list[ReportExample], int]:
    """Returns the calls to check, and how many the split has. It returns none if too few fit in the budget."""
    nodes = corpus.replies[split].tolist() if corpus.has_tool_calls else []
    calling = np.array([node for node in nodes if corpus.text_turn(node).extras.calls and corpus.tools(node)], int)
    examples = _within(budget, islice(_examples(corpus, model, calling), _MAX_CALLS), model, _DECODE_COST)
    is_whole = all(len(each.sample.targets) <= _MAX_REPLY_TOKENS for each in examples)
    return examples if is_whole and len(examples) >= min(_MIN_CALLS, len(calling)) else [], len(calling)


def _examples(corpus: Corpus, model: StoredModel, nodes: Indices) -> Iterator[ReportExample]:
    """Yields these replies in a fixed random order, except those that the model's chat template cannot take."""
    for node in nodes[shuffled(np.arange(len(nodes)), len(nodes), 0)].tolist() if len(nodes) else ():
        reply = entries_of(corpus, [node])[0].utterance
        if sample := reply.scorable(model.spec.reading_layout, model.tokenizer):
            yield ReportExample(reply, sample)


def _within(
    budget: int, examples: Iterable[ReportExample], model: StoredModel, decode_cost: int
) -> list[ReportExample]:
    """Returns as many of the first examples as fit in the token budget."""
    processed, chosen = InputTokenCounter(model), []
    for each in examples:
        budget -= processed.cost(each.sample) + decode_cost * len(each.sample.targets)
        if budget < 0:
            break
        processed.add(each.sample)
        chosen.append(each)
    return chosen


def greedy_reply(responder: Responder, example: ReportExample) -> Candidate:
    """Returns a greedy responder's reply. Prompts go one at a time, so that a shared prefix is processed once."""
    is_plain = not (example.reply.extras.calls or responder.generator.layout.reasoning)
    needed = 0 if is_plain else min(2 * len(example.sample.targets), _MAX_REPLY_TOKENS)
    decoding = replace(responder.decoding, max_tokens=max(_REPLY_TOKENS, needed))
    return best(next(replace(responder, decoding=decoding).candidates([example.reply])))


def count_right_calls(responder: Responder, examples: list[ReportExample]) -> dict[str, int]:
    pairs = [(greedy_reply(responder, each).tool_calls, each.reply.extras.calls) for each in examples]
    return {
        "checked": len(pairs),
        "right_tools": sum(has_right_tools(*pair) for pair in pairs),
        "right_arguments": sum(has_right_arguments(*pair) for pair in pairs),
    }


def describe_example(example: ReportExample, before: Candidate, after: Candidate) -> Iterator[str]:
    reply = example.reply
    texts = {"message": next(reply.history()).text, "true": spelt_out(reply.text, reply.extras.calls)}
    for label, each in ("before", before), ("after", after):
        thought = each.reasoning and f"(reasoning) {each.reasoning}"
        texts[label] = spelt_out(each.text, each.tool_calls) or thought
    return (f"  {label + ':':9}{_shortened(text)}" for label, text in texts.items())


def _shortened(text: str) -> str:
    """Returns the text truncated and on one line, with a slash for each line break."""
    line = " / ".join(" ".join(each.split()) for each in text.splitlines() if each.strip())
    return line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "..."
