"""What `finetune` tells its user: whose replies it learns, and at the end what has changed."""

import gc
import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megaplato.config import Config, SampleLayout
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.mixture import Mixture
from megaplato.data.shuffle import shuffled
from megaplato.data.trees import NONE, Indices, climb
from megaplato.data.utterances import Utterance
from megaplato.engine.hardware import choose_dtype
from megaplato.evaluation.dialogues import entries_of
from megaplato.evaluation.skipping import why_no_prompt
from megaplato.evaluation.tools import has_right_arguments, has_right_tools, spelt_out
from megaplato.inference.loading import Loaded
from megaplato.inference.options import Decoding
from megaplato.inference.responder import Candidate, Responder, best, default_decoding
from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.adapters import fresh_adapter
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_wrapped
from megaplato.planner.layouts import USABLE, device_memory
from megaplato.planner.memory import runtime_bytes
from megaplato.planner.workload import Workload
from megaplato.planner.wrapped_memory import base_bytes
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder
from megaplato.training.data import VALID_SEED

_SHOWN_REPLIES = 3
_DRAWN_REPLIES = 32  # among which those are chosen
_SHORT_PROMPT = 512  # tokens. Of longer ones the shortest are shown, since a CPU takes seconds to read each
_REPLY_TOKENS, _MOST_REPLY_TOKENS = 48, 256  # a call, or a reply that reasons, may be twice the true one
_MOST_CALLS, _LEAST_CALLS, _SECONDS_FOR_CALLS = 50, 5, 15
_LONGEST_ON_CPU = 1024  # tokens of a prompt whose call is checked
_MOST_WEIGHTS_ON_CPU = 5e8  # of a base's layers, that a token meets
_SHOWN_CHARACTERS = 200
_ENOUGH_HELD_OUT = 50  # replies, to tell a change in perplexity from chance
_ENOUGH_TO_LEARN = 500
_MUCH_OVERLAP = 0.1


class _Example(NamedTuple):
    reply: Utterance
    prompt_tokens: int
    reply_tokens: int


def _replies_counted(count: int) -> str:
    return "1 reply" if count == 1 else f"{count:,} replies"


def describe_targets(config: Config) -> list[str]:
    """How the replies are shown to the model, and how many are not learnt whole."""
    corpus = Corpus(Path(config.data.path))
    replies = corpus.replies["train"]
    lines = []
    if config.data.shows_names:
        lines.append("These are groups, so each turn shows its speaker's name. data.labels=roles hides the names.")
    if config.data.is_templated:  # which cuts no text. The run says what it leaves out
        return lines
    if cut := int((corpus.nodes["length"][replies] + 2 > config.data.max_response).sum()):
        limit = f"data.max_response={config.data.max_response}"
        lines.append(f"Of {_replies_counted(cut)} only the beginning is learnt, up to {limit} tokens.")
    if room := config.data.max_knowledge:
        _, misfits = climb(corpus.nodes, corpus.nodes["knowledge"][replies], np.full(len(replies), room + 1))
        if cut := int((misfits != NONE).sum()):
            limit = f"data.max_knowledge={room}"
            lines.append(f"For {_replies_counted(cut)}, the system prompt or other knowledge is cut to {limit} tokens.")
    return lines


def describe_result(config: Config, samples: Mixture, start: Path, device: torch.device) -> str:
    return "\n".join(_lines(config, samples, start, device))


def _lines(config: Config, samples: Mixture, start: Path, device: torch.device) -> Iterator[str]:
    folder = RunFolder(Path(config.run.dir))
    model, corpus = open_model(folder.model), Corpus(folder.corpus)
    writes_replies = objective_of(model.spec).writes_replies
    calls_line = None
    work = Workload(config, model.spec, choose_dtype(config.train.precision, device), device.type)
    if model.base and (reason := _why_no_replies(work, device)):
        yield f"No replies are shown, since {reason}."
    elif writes_replies:
        before = _before(model, open_model(start))
        load = partial(_responder, device=device, dtype=work.dtype)
        shown = [each for each in _shown(corpus, model) if not why_no_prompt(each.reply, before)]
        old = [*map(partial(_reply, load(before)), shown)]  # that model is gone before the next is loaded
        responder = load(model)
        yield from _before_and_after(corpus, shown, old, [_reply(responder, each) for each in shown])
        calls_line = _calls_line(corpus, model, responder, folder)
    yield from _verdict(model.history[-1], _validated_replies(config, samples))
    if calls_line:
        yield calls_line
    yield from _overlap(corpus)
    if count := read_report(corpus.folder).get("replies_lacking_tools"):
        yield (
            f"The model has no place for tools, so it has not learnt the {_replies_counted(count)} with a call or "
            "after one. To learn those, start from a Hugging Face model with --template chatml and another --out."
        )
    if model.is_worse_for_training:
        yield f"So {start} is the better model. Try a lower train.lr, with another --out."
        return

    path = shlex.quote(str(folder))
    if config.data.shows_names and config.data.speaker:
        yield f"It speaks as {config.data.speaker}. For someone else, give chat or export --speaker NAME."
    if len(corpus.replies["test"]):
        yield f"To measure it on the test replies: megaplato evaluate {path} {shlex.quote(str(folder.corpus))}"
    if corpus.has_tool_calls:  # `chat` offers no tools, and without them the model would invent their results
        yield f"To use it, send the tools and any system prompt of these chats to: megaplato serve {path}"
    elif writes_replies:
        yield f"To talk to it: megaplato chat {path}"
    if model.base:
        yield f"It is an adapter, and needs its base, {model.base.place}. An export to hf or gguf merges the two."
        yield f"For PEFT, the adapter alone: megaplato export {path} --format peft --out FOLDER"
        yield f"For transformers: megaplato export {path} --format hf --out FOLDER"
    if config.data.is_templated:
        yield f"For Ollama and llama.cpp: megaplato export {path} --format gguf --out FOLDER"


def _why_no_replies(work: Workload, device: torch.device) -> str | None:
    if device.type == "cpu" and work.spec.anatomy.row_cost > _MOST_WEIGHTS_ON_CPU:
        return "a CPU would take minutes to write them"
    if base_bytes(work) > USABLE * device_memory(device) - runtime_bytes(work):
        return "the base does not fit on one device"
    return None


def _before(trained: StoredModel, start: StoredModel) -> StoredModel:
    """Under LoRA it has the same base as the trained model, so that it takes no more memory."""
    if trained.base:
        return replace(trained, weights=start.weights if start.base else fresh_adapter(trained.shapes, seed=0))
    if start.spec.wrapped:  # the run's trial was of these weights, and need not be repeated
        start = replace(start, spec=replace(start.spec, wrapped=trained.spec.wrapped))
    return _reading_as(trained.spec.sample_layout, start)


def _validated_replies(config: Config, samples: Mixture) -> int:
    """How many each validation has scored."""
    size = samples.size("valid")
    if not size:
        return 0
    indices = samples.order("valid", np.arange(min(size, config.valid.samples or size)), VALID_SEED)
    return sum(len(samples.replies_in(key)) for key in samples.keys("valid", indices).tolist())


def _examples(corpus: Corpus, model: StoredModel, nodes: Indices) -> Iterator[_Example]:
    """Yields these replies in a fixed random order, except those that the model's chat template cannot take."""
    layout = model.spec.reading_layout
    for node in nodes[shuffled(np.arange(len(nodes)), len(nodes), 0)].tolist():
        reply = entries_of(corpus, [node])[0].utterance
        if sample := (reply.sample if layout.is_templated else reply.fitted)(layout, model.tokenizer):
            yield _Example(reply, sample.prefix, len(sample.targets))


def _shown(corpus: Corpus, model: StoredModel) -> list[_Example]:
    """Returns a few replies with short prompts, and among them a call if there is one."""
    nodes = corpus.replies["valid" if len(corpus.replies["valid"]) else "train"]
    drawn = islice(_examples(corpus, model, nodes), _DRAWN_REPLIES)
    ordered = sorted(drawn, key=lambda each: max(each.prompt_tokens, _SHORT_PROMPT))
    call = next((each for each in ordered if each.reply.extras.calls), None)
    return sorted(ordered, key=lambda each: each is not call)[:_SHOWN_REPLIES]


def _before_and_after(
    corpus: Corpus, shown: list[_Example], before: list[Candidate], after: list[Candidate]
) -> Iterator[str]:
    is_held_out = len(corpus.replies["valid"]) > 0
    yield f"Greedy replies to {'validation messages' if is_held_out else 'messages that it was trained on'}:"
    for (reply, _, _), old, new in zip(shown, before, after, strict=True):
        texts = {"message": next(reply.history()).text, "true": spelt_out(reply.text, reply.extras.calls)}
        for label, each in ("before", old), ("after", new):
            thought = each.reasoning and f"(reasoning) {each.reasoning}"
            texts[label] = spelt_out(each.text, each.tool_calls) or thought
        yield from (f"  {label + ':':9}{_shortened(text)}" for label, text in texts.items())
        yield ""


def _reading_as(trained: SampleLayout, model: StoredModel) -> StoredModel:
    """Lets the starting model read what the trained one does, as far as it has the positions and tables for that."""
    own = model.spec.sample_layout
    layout = trained  # a chat template needs no table, and fits its limits to the model's positions
    if not (own.is_templated and trained.is_templated):
        limits = {name: getattr(trained, name) for name in ("max_context", "max_response", "max_turns")}
        if own.max_knowledge:  # or else it has not learnt to read any
            limits["max_knowledge"] = trained.max_knowledge
        layout = replace(own, **limits)
        if layout.style != trained.style or layout.positions > model.spec.positions:
            return model
    return replace(model, spec=replace(model.spec, sample_layout=layout))


def _responder(model: StoredModel, device: torch.device, dtype: torch.dtype) -> Responder:
    """A base is kept as it was in training, in its `dtype`. `chat` would expand it if it found room."""
    # Loading asks the GPU for its free memory, and what torch has cached from earlier models counts as taken.
    gc.collect()  # the engine's hooks hold it in cycles
    torch.cuda.empty_cache()
    if not model.base:
        return Responder.load(model, None, None, None, strategy="greedy")
    loaded = Loaded(build_wrapped(model, device, dtype).requires_grad_(False).eval(), model.tokenizer)
    return Responder(loaded, None, Decoding.of(default_decoding(model.spec), strategy="greedy"))


def _reply(responder: Responder, example: _Example) -> Candidate:
    """Returns the model's own reply. Taken one at a time, prompts that begin alike have that beginning fed once."""
    is_plain = not (example.reply.extras.calls or responder.generator.layout.reasoning)
    needed = 0 if is_plain else min(2 * example.reply_tokens, _MOST_REPLY_TOKENS)
    decoding = replace(responder.decoding, max_tokens=max(_REPLY_TOKENS, needed))
    return best(next(replace(responder, decoding=decoding).candidates([example.reply])))


def _calls_line(corpus: Corpus, model: StoredModel, responder: Responder, run: RunFolder) -> str | None:
    """Returns how many of the validation calls it makes rightly, of as many as some seconds allow."""
    valid = corpus.replies["valid"].tolist() if corpus.has_tool_calls else []
    nodes = np.array([node for node in valid if corpus.text_turn(node).extras.calls and corpus.tools(node)])
    if not (len(nodes) and responder.reply_format.has_calls):
        return None
    examples = [*islice(_examples(corpus, model, nodes), _MOST_CALLS)]
    longest = _LONGEST_ON_CPU if responder.generator.model.device.type == "cpu" else math.inf
    pairs = []
    if all(each.prompt_tokens <= longest and each.reply_tokens <= _MOST_REPLY_TOKENS for each in examples):
        deadline = time.monotonic() + _SECONDS_FOR_CALLS
        in_time = takewhile(lambda _: time.monotonic() < deadline, examples)
        pairs = [(_reply(responder, each).tool_calls, each.reply.extras.calls) for each in in_time]
    command = f"megaplato evaluate {shlex.quote(str(run))} {shlex.quote(str(run.corpus))} --strategy greedy"
    if len(pairs) < min(_LEAST_CALLS, len(nodes)):
        return f"To see how often it calls the right tool: {command}"
    tools, arguments = (sum(is_right(*pair) for pair in pairs) for is_right in (has_right_tools, has_right_arguments))
    line = (
        f"Of {len(pairs)} validation call(s), it has the right tool in {tools} ({tools / len(pairs):.0%}), and the "
        f"right arguments too in {arguments} ({arguments / len(pairs):.0%})."
    )
    return f"{line} To measure more: {command}" if len(pairs) < len(nodes) else line


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "..."


def _overlap(corpus: Corpus) -> Iterator[str]:
    report = read_report(corpus.folder)
    found = report.get("overlap", {}).get("valid")
    if found and not report["overlap_dropped"]:
        share = found["also_in_training"] / found["samples"]
        if share >= _MUCH_OVERLAP:
            yield (
                f"But {share:.0%} of the validation replies are in the training data too, which flatters the model. "
                "For a fair figure, give --drop-overlap and another --out."
            )


def _verdict(facts: dict[str, Any], validated: int) -> Iterator[str]:
    before, after = facts.get("before"), facts.get("after")
    if not after:
        yield (
            "Nothing could be held out, so there is no telling whether the model is better. For that, give "
            "--valid FILE and another --out."
        )
    else:
        measure = "perplexity" if "perplexity" in after else "loss"
        earlier = f"{before[measure]:.4g} before, and " if before else ""
        yield (
            f"Validation {measure}, on {_replies_counted(validated)}: {earlier}{after[measure]:.4g} after step "
            f"{facts['steps']:,}."
        )
        if facts.get("chose_step"):
            yield f"Those replies also chose that step, so expect a higher {measure} on new ones."
        if validated < _ENOUGH_HELD_OUT:
            yield "That is too little data to tell how good the model is."
    if facts["replies"] < _ENOUGH_TO_LEARN:
        yield f"From {_replies_counted(facts['replies'])} a model picks up a manner of speaking, and hardly any facts."
