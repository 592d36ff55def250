"""Runs the starting model and then the trained one for `finetune`'s report. Only one is in memory at a time.

The work is bounded by budgets of tokens, and never by the clock, so the same run always gives the same report.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from megaplato.data.corpus import Corpus
from megaplato.evaluation.comparison.figures import compare, lost_answers
from megaplato.evaluation.comparison.preferences import (
    HeldOutPairs,
    PairScores,
    compare_preferences,
    held_out_pairs,
    score_pairs,
)
from megaplato.evaluation.comparison.results import TaskResults, run_tasks
from megaplato.evaluation.comparison.tasks import CPU_BUDGET, ComparisonTasks, choose_tasks, is_trained
from megaplato.evaluation.dialogues import entries_of
from megaplato.evaluation.memorisation.passages import MemorisedPassage, findings
from megaplato.evaluation.memorisation.probes import Probes, can_be_probed, choose_probes
from megaplato.evaluation.memorisation.survey import survey_of_corpus
from megaplato.evaluation.memorisation.word_scores import WordScores, score_words
from megaplato.evaluation.skipping import why_no_prompt
from megaplato.inference.loading import LoadedModel, release_memory
from megaplato.inference.options import DecodingOptions
from megaplato.inference.responder import Candidate, Responder, default_decoding
from megaplato.model.cost import layer_weights
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import StoredModel
from megaplato.model.wrapped.adapters import initial_adapter
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_wrapped
from megaplato.planner.layouts import USABLE, device_memory
from megaplato.planner.memory import runtime_bytes
from megaplato.planner.workload import Workload
from megaplato.planner.wrapped_memory import base_bytes
from megaplato.training.finetuning.examples import (
    ReportExample,
    call_examples,
    count_right_calls,
    greedy_reply,
    shown_examples,
)

# The tokens that each model processes on a CPU, if its layers have up to `_USUAL_WEIGHTS`. A larger one gets fewer.
_MEMORISATION_BUDGET, _EXAMPLES_BUDGET, _CALLS_BUDGET, _PAIRS_BUDGET = 8192, 2048, 6144, 49_152
_USUAL_WEIGHTS = 1.1e8  # SmolLM2-135M has about that many
_MIN_WEIGHTS_TO_ASK, _MAX_WEIGHTS_ON_CPU = 1e6, 5e8
_TIMES_ON_GPU = 8
_MAX_HELD_OUT = 20_000  # the limit on held-out replies that are read


@dataclass(frozen=True)
class ReportMeasurements:
    """The measurements for a report. Only `figures` may be stored, since the rest holds text from the data."""

    figures: dict[str, Any]
    examples: list[tuple[ReportExample, Candidate, Candidate]] = field(
        default_factory=list
    )  # with the old and new reply
    lost: list[dict[str, str]] = field(default_factory=list)
    passages: list[MemorisedPassage] = field(default_factory=list)


class _ModelOutputs(NamedTuple):
    """One model's outputs on the report's tasks."""

    results: TaskResults
    replies: list[Candidate]
    word_scores: list[WordScores]
    calls: dict[str, int] | None
    judgements: PairScores | None


def measured_split(corpus: Corpus) -> str | None:
    """Returns the split that the report measures. The test split is preferred, as it played no part in training."""
    return next((split for split in ("test", "valid") if len(corpus.replies[split])), None)


def why_not_measured(work: Workload, device: torch.device) -> str | None:
    if device.type == "cpu" and _active_weights(work.spec) > _MAX_WEIGHTS_ON_CPU:
        return "a CPU would take many minutes"
    if work.spec.lora.rank and base_bytes(work) > USABLE * device_memory(device) - runtime_bytes(work):
        return "the base does not fit on one device"
    return None


def measure(
    model: StoredModel, start: StoredModel, corpus: Corpus, device: torch.device, dtype: torch.dtype
) -> ReportMeasurements:
    """Measures a generator against its starting model. `dtype` is the one that it was trained in."""
    before, split = _starting_model(model, start), measured_split(corpus)
    scale = min(1, _USUAL_WEIGHTS / _active_weights(model.spec)) if device.type == "cpu" else _TIMES_ON_GPU
    scale /= max(1, objective_of(model.spec).latents)  # each value of z takes a pass

    entries = entries_of(corpus, corpus.replies[split][:_MAX_HELD_OUT].tolist()) if split else []
    tasks = choose_tasks(entries, [before, model], budget=max(1, int(scale * CPU_BUDGET)))
    # PLATO and BERT were never trained to answer questions, and a toy model knows none.
    if not before.spec.style.is_templated or _active_weights(before.spec) < _MIN_WEIGHTS_TO_ASK:
        tasks = [replace(each, questions=()) for each in tasks]
    reader = replace(before, spec=replace(before.spec, sample_layout=tasks[0].layout))
    shown = shown_examples(corpus, split or "train", model, _EXAMPLES_BUDGET * max(1, int(scale)))
    shown = [each for each in shown if not why_no_prompt(each.reply, reader)]
    calls, all_calls = call_examples(corpus, split, model, int(scale * _CALLS_BUDGET)) if split else ([], 0)
    probes = None
    if can_be_probed(before.spec) and can_be_probed(model.spec):
        probes = choose_probes(survey_of_corpus(corpus), model, int(scale * _MEMORISATION_BUDGET))

    pairs = None
    if split and objective_of(model.spec).comparisons:
        pairs = held_out_pairs(corpus, split, [reader, model], int(scale * _PAIRS_BUDGET))

    old = _run(_responder(before, device, dtype), tasks[0], shown, probes, [], pairs)
    new = _run(_responder(model, device, dtype), tasks[1], shown, probes, calls, pairs)
    recited, passages = None, list[MemorisedPassage]()
    if probes and probes.chosen:
        recited, passages = findings(probes, old.word_scores, new.word_scores, are_both_trained=is_trained(before))
    figures = {"split": split, **compare(old.results, new.results), "recitation": recited}
    if pairs:
        beta, judged = model.spec.objective.beta, old.judgements and new.judgements and (old.judgements, new.judgements)
        figures["preferences"] = compare_preferences(pairs, *judged, beta) if judged else None
    return ReportMeasurements(
        figures | {"calls": new.calls | {"calls": all_calls} if new.calls and all_calls else None},
        [*zip(shown, old.replies, new.replies, strict=True)],
        lost_answers(old.results, new.results),
        passages,
    )


def _active_weights(spec: ModelSpec) -> int:
    """Returns the number of layer weights that are active for one token."""
    return spec.layers * layer_weights(spec)


def _run(
    responder: Responder,
    tasks: ComparisonTasks,
    shown: list[ReportExample],
    probes: Probes | None,
    calls: list[ReportExample],
    pairs: HeldOutPairs | None,
) -> _ModelOutputs:
    results = run_tasks(responder, tasks, samples=1)
    reader = replace(responder, generator=responder.generator._replace(borrowed_layout=tasks.layout))
    return _ModelOutputs(
        results,
        [greedy_reply(reader, each) for each in shown],
        score_words(reader.generator, probes) if probes else [],
        count_right_calls(reader, calls) if reader.reply_format.has_calls else None,
        score_pairs(reader.generator, pairs) if pairs and pairs.pairs else None,
    )


def _starting_model(trained: StoredModel, start: StoredModel) -> StoredModel:
    """Returns the starting model. Under LoRA it shares the trained model's base, so that it takes no more memory."""
    if trained.base:
        weights = start.weights if start.base else initial_adapter(trained.shapes, seed=0)
        start = replace(trained, weights=weights, spec=replace(trained.spec, sample_layout=start.spec.sample_layout))
    elif start.spec.wrapped:  # reuse the run's equivalence check of these weights
        start = replace(start, spec=replace(start.spec, wrapped=trained.spec.wrapped))
    return replace(start, history=trained.history[:-1])  # so that a comparison knows that it is the start


def _responder(model: StoredModel, device: torch.device, dtype: torch.dtype) -> Responder:
    """Returns a greedy responder. A LoRA base stays quantised as in training, where `chat` might dequantise it."""
    release_memory()
    if not model.base:
        return Responder.load(model, None, device.type, None, strategy="greedy")
    loaded = LoadedModel(build_wrapped(model, device, dtype).requires_grad_(False).eval(), model.tokenizer)
    return Responder(loaded, None, DecodingOptions.of(default_decoding(model.spec), strategy="greedy"))
