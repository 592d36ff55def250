"""What `finetune` tells its user: whose replies it learns, and at the end what has changed."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megaplato.config import Config
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.shuffle import shuffled
from megaplato.data.utterances import Utterance
from megaplato.evaluation.dialogues import entries_of
from megaplato.inference.responder import Responder, best
from megaplato.ingest.options import Reading
from megaplato.objectives import objective_of
from megaplato.storage.locate import open_model
from megaplato.storage.run_folder import RunFolder

_SHOWN_SPEAKERS = 5
_SHOWN_REPLIES = 3
_REPLY_TOKENS = 48
_SHOWN_CHARACTERS = 200
_ENOUGH_HELD_OUT = 50  # replies, to tell a change in perplexity from chance
_ENOUGH_TO_LEARN = 500


def describe_targets(config: Config, reading: Reading) -> str:
    report = read_report(Path(config.data.path))
    replies = report["splits"]["train"]["samples"]
    main = dict(list(report.get("replies_by_speaker", {}).items())[:_SHOWN_SPEAKERS])
    shares = [f"{name} {count / replies:.0%}" for name, count in main.items()]
    if rest := replies - sum(main.values()):
        shares.append(f"{'others' if main else 'unnamed speakers'} {rest / replies:.0%}")
    line = f"Learning {replies:,} replies, by {', '.join(shares)}."
    if not main:
        return line
    if not (reading.target_speaker or reading.target_if):
        line += " To choose whose, give --target-speaker REGEX or --target-if COLUMN=VALUE."
    if config.data.is_templated and config.data.labels == "names":
        line += " These are groups, so each turn shows its speaker's name. data.labels=roles hides the names."
    return line


def describe_result(config: Config, start: Path) -> str:
    return "\n".join(_lines(config, start))


def _lines(config: Config, start: Path) -> Iterator[str]:
    folder = RunFolder(Path(config.run.dir))
    model, corpus = open_model(folder.model), Corpus(folder.corpus)
    held_out = [entry.utterance for entry in entries_of(corpus, "valid")]
    if held_out and objective_of(model.spec).writes_replies:
        shown = [held_out[at] for at in shuffled(np.arange(min(_SHOWN_REPLIES, len(held_out))), len(held_out), 0)]
        yield "Greedy replies to held-out messages:"
        for reply, before, after in zip(shown, _replies(start, shown), _replies(folder.model, shown), strict=True):
            texts = {"message": next(reply.history()).text, "true": reply.text, "before": before, "after": after}
            yield from (f"  {label + ':':9}{_shortened(text)}" for label, text in texts.items())
            yield ""
    yield from _verdict(model.history[-1], len(held_out))

    path = shlex.quote(str(folder))
    if speaker := config.data.speaker if config.data.labels == "names" else None:
        yield f"It speaks as {speaker}. For someone else, give chat or export --speaker NAME."
    if objective_of(model.spec).writes_replies:
        yield f"To talk to it: megaplato chat {path}"
    if config.data.is_templated:
        yield f"For transformers and Ollama: megaplato export {path} --format hf --out DIR"


def _replies(model: Path, requests: list[Utterance]) -> list[str]:
    responder = Responder.load(open_model(model), None, None, None, strategy="greedy", max_tokens=_REPLY_TOKENS)
    return [best(found).text for found in responder.candidates(requests)]


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "..."


def _verdict(facts: dict[str, Any], held_out: int) -> Iterator[str]:
    before, after = facts.get("before"), facts.get("after")
    if not after:
        yield "Nothing could be held out, so there is no telling whether the model is better. Give --valid FILE."
    else:
        measure = "perplexity" if "perplexity" in after else "loss"
        earlier = f"{before[measure]:.4g} before, and " if before else ""
        yield f"Held-out {measure}: {earlier}{after[measure]:.4g} after {facts['steps']:,} steps."
        if before and after[measure] >= before[measure]:
            yield "So training has not made the model better. Try a lower train.lr, with another --out."
        if held_out < _ENOUGH_HELD_OUT:
            yield f"Only {held_out} replies were held out, which is too little data to tell how good the model is."
    if facts["replies"] < _ENOUGH_TO_LEARN:
        yield f"From {facts['replies']:,} replies a model picks up a manner of speaking, and hardly any facts."
