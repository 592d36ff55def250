"""Writes `finetune`'s report: answers to a few questions, what to do about them, and the commands that come next.

The figures are stored with the model. So its exports have them, and a finished run is not measured again.
"""

import logging
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megaplato.config import Config
from megaplato.data.corpus import Corpus, read_report
from megaplato.data.layouts import style_of
from megaplato.engine.hardware import choose_dtype
from megaplato.errors import UserError
from megaplato.evaluation.comparison.describing import LEAST_KNOWN
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of
from megaplato.planner.workload import Workload
from megaplato.storage.locate import open_model
from megaplato.storage.model_folder import add_report
from megaplato.storage.run_folder import RunFolder
from megaplato.training.finetuning.answers import MUCH_OVERLAP, answers
from megaplato.training.finetuning.measuring import ReportMeasurements, measure, measured_split, why_not_measured
from megaplato.training.finetuning.targets import replies_counted

log = logging.getLogger(__name__)

_ENOUGH_TO_LEARN = 500  # replies
_ENOUGH_KEPT = 0.8  # the share of its formerly right answers that a model should keep


def describe_result(config: Config, start: Path, device: torch.device) -> str:
    folder = RunFolder(Path(config.run.dir))
    model, corpus = open_model(folder.model), Corpus(folder.corpus)
    evaluate = f"megaplato evaluate {shlex.quote(str(folder))} {shlex.quote(str(folder.corpus))}"
    against = f"{evaluate} --against {shlex.quote(str(start))}"
    work = Workload(config, model.spec, choose_dtype(config.train.precision, device), device.type)
    figures: dict[str, Any] = {}
    if stored := model.history[-1].get("report"):
        figures, lines = stored["figures"], [*stored["lines"], "", f"For replies and any memorised passages: {against}"]
    elif not objective_of(model.spec).writes_replies:
        lines = [_on_validation(model.history[-1])]
    elif reason := why_not_measured(work, device):
        lines = [_on_validation(model.history[-1]), f"Nothing more is measured, since {reason}. To measure: {against}"]
    else:
        log.info("The model is saved in %s. Measuring it now; stopping loses nothing.", folder.model)
        try:
            measured = measure(model, open_model(start), corpus, device, work.dtype)
        except (UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            log.warning("The model could not be measured: %s", str(error) or "the memory is full.")
            lines = [_on_validation(model.history[-1]), "To measure it, run the same command again."]
        else:
            figures, lines = measured.figures, [*answers(measured, model.history[-1], _overlap(corpus))]
            _store(figures, model, corpus, folder)
    advice = [*_advice(figures, config, model, corpus, evaluate)]
    if model.is_worse_for_training:
        commands = [f"By the validation loss, {start} is the better model. Try a lower train.lr, with another --out."]
    else:
        commands = [*_next_commands(config, model, corpus)]
    return "\n\n".join("\n".join(part) for part in (lines, advice, commands) if part)


def _store(figures: dict[str, Any], model: StoredModel, corpus: Corpus, folder: RunFolder) -> None:
    """Stores the figures with the model. `answers` is given only those, so that no reply or passage is stored."""
    lines = [*answers(ReportMeasurements(figures), model.history[-1], _overlap(corpus))]
    try:
        add_report(folder.model, {"figures": figures, "lines": lines})
    except OSError as error:
        log.warning("The figures could not be stored with the model, so its exports will lack them: %s", error)


def _overlap(corpus: Corpus) -> float:
    """Returns the share of the measured replies that training has too."""
    report = read_report(corpus.folder)
    found = report.get("overlap", {}).get(measured_split(corpus))
    return found["also_in_training"] / found["samples"] if found and not report["overlap_dropped"] else 0


def _on_validation(facts: dict[str, Any]) -> str:
    """Returns a summary of the validation metrics, for a model that is not measured further."""
    before, after = facts.get("before"), facts.get("after")
    if not after:
        return "Nothing could be held out, so there is no telling whether the model is better."
    sentences = []
    for name in [name for name in ("accuracy", "margin", "perplexity") if name in after] or ["loss"]:
        earlier = f"{before[name]:.4g} before, and " if before else ""
        sentences.append(f"Validation {name}: {earlier}{after[name]:.4g} after step {facts['steps']:,}.")
    line = " ".join(sentences)
    chose = f" Those replies were also used to choose that step, so expect a higher {name} on new ones."
    return line + chose if facts.get("chose_step") else line


def _advice(figures: dict[str, Any], config: Config, model: StoredModel, corpus: Corpus, command: str) -> Iterator[str]:
    """Yields advice on the results. `command` is the command line that evaluates the model."""
    learns_preferences = objective_of(model.spec).comparisons is not None
    if measured_split(corpus) != "test":
        yield (
            "For figures on replies that were used neither to train nor to choose the model, give --test FILE and "
            "another --out."
        )
    if _overlap(corpus) >= MUCH_OVERLAP:
        yield "To measure it only on replies that training lacks, give --drop-overlap and another --out."
    if (calls := figures.get("calls")) and calls["checked"] < calls["calls"]:
        yield f"To check all {calls['calls']:,} of its calls: {command} --strategy greedy"
    questions = [own for own in figures.get("questions", {}).values() if own["right_before"] >= LEAST_KNOWN]
    if any(own["kept_share"]["value"] < _ENOUGH_KEPT for own in questions):
        replay = "" if learns_preferences else f"a higher data.replay than {config.data.replay:g} or "
        remedy = f"{replay}a lower train.lr than {config.train.lr:g}"
        yield f"It has forgotten much. Train again with another --out, and {remedy}."
    if not learns_preferences and len(corpus.labels["train"]):
        name, source = "dpo" if len(corpus.pairs["train"]) else "kto", shlex.quote(config.run.dir)
        yield (
            "The data also says which replies are better. To train on that next, give the same files with --from "
            f"{source} objective.name={name} and another --out."
        )
    if not learns_preferences and (count := model.history[-1]["replies"]) < _ENOUGH_TO_LEARN:
        yield f"From {replies_counted(count)} a model picks up a manner of speaking, and hardly any facts."
    if count := read_report(corpus.folder).get("replies_lacking_tools"):
        yield (
            f"The model does not support tools, so it was not trained on the {replies_counted(count)} with a call or "
            "after one. To train on those, start from a Hugging Face model with --template chatml and another --out."
        )


def _next_commands(config: Config, model: StoredModel, corpus: Corpus) -> Iterator[str]:
    path = shlex.quote(str(Path(config.run.dir)))
    if style_of(config.data).shows_names and config.data.speaker:
        yield f"It speaks as {config.data.speaker}. For someone else, give chat or export --speaker NAME."
    if corpus.has_tool_calls:  # `chat` offers no tools, and without them the model would invent their results
        yield f"To use it, send the tools and any system prompt of these chats to: megaplato serve {path}"
    elif objective_of(model.spec).writes_replies:
        yield f"To talk to it: megaplato chat {path}"
    elif len(corpus.replies["test"]):
        yield f"To measure it on the held-out replies: megaplato evaluate {path} {shlex.quote(str(corpus.folder))}"
    if model.base:
        yield f"It is an adapter, and needs its base, {model.base.place}. An export to hf or gguf merges the two."
        yield f"For PEFT, the adapter alone: megaplato export {path} --format peft --out FOLDER"
        yield f"For transformers: megaplato export {path} --format hf --out FOLDER"
    if style_of(config.data).is_templated:
        yield f"For Ollama and llama.cpp: megaplato export {path} --format gguf --out FOLDER"
