"""What `finetune` tells its user: whose replies it learns, and at the end what has changed."""

import gc
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megaplato.config import Config, SampleLayout
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.mixture import Mixture
from megaplato.data.shuffle import shuffled
from megaplato.data.trees import NONE, climb
from megaplato.data.utterances import Utterance
from megaplato.evaluation.dialogues import entries_of
from megaplato.inference.responder import Responder, best
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder
from megaplato.training.data import VALID_SEED

_SHOWN_REPLIES = 3
_REPLY_TOKENS = 48
_SHOWN_CHARACTERS = 200
_ENOUGH_HELD_OUT = 50  # replies, to tell a change in perplexity from chance
_ENOUGH_TO_LEARN = 500
_MUCH_OVERLAP = 0.1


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


def describe_result(config: Config, samples: Mixture, start: Path) -> str:
    return "\n".join(_lines(config, samples, start))


def _lines(config: Config, samples: Mixture, start: Path) -> Iterator[str]:
    folder = RunFolder(Path(config.run.dir))
    model, corpus = open_model(folder.model), Corpus(folder.corpus)
    writes_replies = objective_of(model.spec).writes_replies
    if writes_replies:
        yield from _before_and_after(corpus, open_model(start), model)
    facts = model.history[-1]
    yield from _verdict(facts, _validated_replies(config, samples))
    yield from _overlap(corpus)
    if model.is_worse_for_training:
        yield f"So {start} is the better model. Try a lower train.lr, with another --out."
        return

    path = shlex.quote(str(folder))
    if config.data.shows_names and config.data.speaker:
        yield f"It speaks as {config.data.speaker}. For someone else, give chat or export --speaker NAME."
    if len(corpus.replies["test"]):
        yield f"To measure it on the test replies: megaplato evaluate {path} {shlex.quote(str(folder.corpus))}"
    if writes_replies:
        yield f"To talk to it: megaplato chat {path}"
    if config.data.is_templated:
        yield f"For Ollama and llama.cpp: megaplato export {path} --format gguf --out FOLDER"


def _validated_replies(config: Config, samples: Mixture) -> int:
    """How many each validation has scored."""
    size = samples.size("valid")
    if not size:
        return 0
    indices = samples.order("valid", np.arange(min(size, config.valid.samples or size)), VALID_SEED)
    return sum(len(samples.replies_in(key)) for key in samples.keys("valid", indices).tolist())


def _before_and_after(corpus: Corpus, before: StoredModel, after: StoredModel) -> Iterator[str]:
    is_held_out = len(corpus.replies["valid"]) > 0
    replies = [entry.utterance for entry in entries_of(corpus, "valid" if is_held_out else "train")]
    shown = [replies[at] for at in shuffled(np.arange(min(_SHOWN_REPLIES, len(replies))), len(replies), 0)]
    before = _with_limits_of(after.spec.sample_layout, before)
    yield f"Greedy replies to {'validation messages' if is_held_out else 'messages that it was trained on'}:"
    for reply, old, new in zip(shown, _replies(before, shown), _replies(after, shown), strict=True):
        texts = {"message": next(reply.history()).text, "true": reply.text, "before": old, "after": new}
        yield from (f"  {label + ':':9}{_shortened(text)}" for label, text in texts.items())
        yield ""


def _with_limits_of(trained: SampleLayout, model: StoredModel) -> StoredModel:
    """Lets the starting model read as much as the trained one, if it has the positions for that."""
    own = model.spec.sample_layout
    limits = {name: getattr(trained, name) for name in ("max_context", "max_response", "max_turns")}
    if own.max_knowledge:  # or else it has not learnt to read any
        limits["max_knowledge"] = trained.max_knowledge
    layout = replace(own, **limits)
    fits = layout.style == trained.style and layout.positions <= model.spec.positions
    return replace(model, spec=replace(model.spec, sample_layout=layout)) if fits else model


def _replies(model: StoredModel, requests: list[Utterance]) -> list[str]:
    # Loading asks the GPU for its free memory, and what torch has cached from earlier models counts as taken.
    gc.collect()  # the engine's hooks hold it in cycles
    torch.cuda.empty_cache()
    responder = Responder.load(model, None, None, None, strategy="greedy", max_tokens=_REPLY_TOKENS)
    return [best(found).text for found in responder.candidates(requests)]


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
