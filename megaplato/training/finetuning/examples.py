"""The greedy replies that `finetune`'s report shows, and its check of the model's tool calls."""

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
from megaplato.evaluation.comparison.tasks import FedTokens
from megaplato.evaluation.dialogues import entries_of
from megaplato.evaluation.tools import has_right_arguments, has_right_tools, spelt_out
from megaplato.inference.responder import Candidate, Responder, best
from megaplato.model.weights import StoredModel

_SHOWN_REPLIES = 3
_DRAWN_REPLIES = 32  # among which those are chosen
_SHORT_PROMPT = 256  # tokens. Of longer ones the shortest are shown, since a CPU takes seconds to read each
_REPLY_TOKENS, _MOST_REPLY_TOKENS = 48, 256  # a call, or a reply that reasons, may be twice the true one
_MOST_CALLS, _LEAST_CALLS = 50, 5
_WRITING_COST = 12  # tokens of a prompt that take a CPU as long as one that it writes
_SHOWN_CHARACTERS = 200


class Example(NamedTuple):
    reply: Utterance
    sample: Sample


def shown_examples(corpus: Corpus, split: str, model: StoredModel, budget: int) -> list[Example]:
    """Returns a few replies with short prompts, and among them a call if there is one."""
    drawn = islice(_examples(corpus, model, corpus.replies[split]), _DRAWN_REPLIES)
    ordered = sorted(drawn, key=lambda each: max(each.sample.prefix, _SHORT_PROMPT))
    call = next((each for each in ordered if each.reply.extras.calls), None)
    return _within(budget, sorted(ordered, key=lambda each: each is not call)[:_SHOWN_REPLIES], model, writing_cost=0)


def call_examples(corpus: Corpus, split: str, model: StoredModel, budget: int) -> tuple[list[Example], int]:
    """Returns the calls to check, and how many the split has. It returns none if too few fit in the budget."""
    nodes = corpus.replies[split].tolist() if corpus.has_tool_calls else []
    calling = np.array([node for node in nodes if corpus.text_turn(node).extras.calls and corpus.tools(node)], int)
    examples = _within(budget, islice(_examples(corpus, model, calling), _MOST_CALLS), model, _WRITING_COST)
    is_whole = all(len(each.sample.targets) <= _MOST_REPLY_TOKENS for each in examples)
    return examples if is_whole and len(examples) >= min(_LEAST_CALLS, len(calling)) else [], len(calling)


def _examples(corpus: Corpus, model: StoredModel, nodes: Indices) -> Iterator[Example]:
    """Yields these replies in a fixed random order, except those that the model's chat template cannot take."""
    for node in nodes[shuffled(np.arange(len(nodes)), len(nodes), 0)].tolist() if len(nodes) else ():
        reply = entries_of(corpus, [node])[0].utterance
        if sample := reply.scorable(model.spec.reading_layout, model.tokenizer):
            yield Example(reply, sample)


def _within(budget: int, examples: Iterable[Example], model: StoredModel, writing_cost: int) -> list[Example]:
    """Returns the first examples, as far as the budget of tokens goes."""
    fed, chosen = FedTokens(model), []
    for each in examples:
        budget -= fed.cost(each.sample) + writing_cost * len(each.sample.targets)
        if budget < 0:
            break
        fed.add(each.sample)
        chosen.append(each)
    return chosen


def greedy_reply(responder: Responder, example: Example) -> Candidate:
    """The responder must be greedy. Taken one at a time, prompts that begin alike have that beginning fed once."""
    is_plain = not (example.reply.extras.calls or responder.generator.layout.reasoning)
    needed = 0 if is_plain else min(2 * len(example.sample.targets), _MOST_REPLY_TOKENS)
    decoding = replace(responder.decoding, max_tokens=max(_REPLY_TOKENS, needed))
    return best(next(replace(responder, decoding=decoding).candidates([example.reply])))


def count_right_calls(responder: Responder, examples: list[Example]) -> dict[str, int]:
    pairs = [(greedy_reply(responder, each).tool_calls, each.reply.extras.calls) for each in examples]
    return {
        "checked": len(pairs),
        "right_tools": sum(has_right_tools(*pair) for pair in pairs),
        "right_arguments": sum(has_right_arguments(*pair) for pair in pairs),
    }


def describe_example(example: Example, before: Candidate, after: Candidate) -> Iterator[str]:
    reply = example.reply
    texts = {"message": next(reply.history()).text, "true": spelt_out(reply.text, reply.extras.calls)}
    for label, each in ("before", before), ("after", after):
        thought = each.reasoning and f"(reasoning) {each.reasoning}"
        texts[label] = spelt_out(each.text, each.tool_calls) or thought
    return (f"  {label + ':':9}{_shortened(text)}" for label, text in texts.items())


def _shortened(text: str) -> str:
    """A slash parts the lines, which may be a burst's messages."""
    line = " / ".join(" ".join(each.split()) for each in text.splitlines() if each.strip())
    return line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "..."
