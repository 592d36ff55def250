"""Implements `megaplato evaluate --against`, which runs two models in turn and reports how they differ."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megaplato.data.corpus import Corpus
from megaplato.data.mixture import stored_folders
from megaplato.errors import UserError
from megaplato.evaluation.comparison.describing import describe
from megaplato.evaluation.comparison.figures import Figures, compare, lost_answers
from megaplato.evaluation.comparison.preferences import (
    HeldOutPairs,
    PairScores,
    compare_preferences,
    describe_preferences,
    held_out_pairs,
    score_pairs,
)
from megaplato.evaluation.comparison.results import TaskResults, run_tasks
from megaplato.evaluation.comparison.tasks import ComparisonTasks, choose_tasks, is_trained
from megaplato.evaluation.dialogues import NO_REPLIES, read_entries
from megaplato.evaluation.memorisation.describing import describe_passages, describe_shares
from megaplato.evaluation.memorisation.passages import findings
from megaplato.evaluation.memorisation.probes import Probes, can_be_probed, choose_probes
from megaplato.evaluation.memorisation.survey import survey_of_corpus
from megaplato.evaluation.memorisation.word_scores import WordScores, score_words
from megaplato.inference.loading import release_memory
from megaplato.inference.settings import InferenceSettings
from megaplato.ingest.options import ReadOptions
from megaplato.model.weights import StoredModel
from megaplato.objectives import objective_of

log = logging.getLogger(__name__)

_MEMORISATION_BUDGET = 32_768  # tokens of the training split that each model processes


class ComparisonReport(NamedTuple):
    record: Figures  # what --json prints
    text: str


def compare_models(
    before: StoredModel,
    after: StoredModel,
    paths: Sequence[Path],
    reading: ReadOptions,
    inference: InferenceSettings,
    limit: int | None,
) -> ComparisonReport:
    for model in before, after:
        if not objective_of(model.spec).writes_replies:
            raise UserError(
                f"{model.name} writes no replies, and --against compares two models that do. To compare evaluators, "
                "run evaluate on each without --against."
            )
    tasks = choose_tasks(read_entries(paths, reading, after), [before, after], limit=limit)
    if not tasks[0].held_out:
        raise UserError(NO_REPLIES)
    if not tasks[0].scored:
        raise UserError(
            "The two models can take none of these replies whole. Run evaluate on each without --against, which "
            "scores the beginning of a long reply, or says why it cannot."
        )
    probes = _probes(paths, before, after)
    readers = [
        replace(model, spec=replace(model.spec, sample_layout=own.layout))
        for model, own in zip((before, after), tasks, strict=True)
    ]
    pairs = _pairs(paths, readers, limit)
    old, old_words, old_pairs = _run(before, inference, tasks[0], probes, pairs)
    new, new_words, new_pairs = _run(after, inference, tasks[1], probes, pairs)

    figures, lost = compare(old, new), lost_answers(old, new)
    both = is_trained(before) and is_trained(after)
    memorised, passages = findings(probes, old_words, new_words, are_both_trained=both) if probes else (None, [])
    lines = [f"before: {before.name}", f"after:  {after.name}", "", *describe(figures, lost)]
    if pairs and old_pairs and new_pairs:
        figures["preferences"] = compare_preferences(pairs, old_pairs, new_pairs, after.spec.objective.beta)
        lines += ["", *describe_preferences(figures["preferences"], "held-out")]
    if memorised:
        lines += ["", *describe_shares(memorised), *describe_passages(passages)]
    texts = {"lost": lost, "passages": [each.text for each in passages]}
    record = {"before": before.name, "after": after.name, **figures, "recitation": memorised, **texts}
    return ComparisonReport(record, "\n".join(lines))


def _probes(paths: Sequence[Path], before: StoredModel, after: StoredModel) -> Probes | None:
    """Returns the training replies to examine, if the data is one corpus that has any."""
    folders = [folder for path in paths for folder in stored_folders(str(path))]
    if len(folders) != 1 or not (can_be_probed(before.spec) and can_be_probed(after.spec)):
        return None
    probes = choose_probes(survey_of_corpus(Corpus(folders[0])), after, _MEMORISATION_BUDGET)
    return probes if probes.chosen else None


def _pairs(paths: Sequence[Path], readers: Sequence[StoredModel], limit: int | None) -> HeldOutPairs | None:
    """Returns the held-out pairs, if the data is one corpus that has any."""
    folders = [folder for path in paths for folder in stored_folders(str(path))]
    if len(folders) != 1:
        if readers[-1].history and "preferences" in readers[-1].history[-1]:
            log.warning(
                "Accuracy on pairs is measured only on one corpus, such as RUN/corpus. To make one of other files: "
                "megaplato prepare TRAINING_FILE --valid FILE --tokenizer MODEL --out DIR"
            )
        return None
    corpus = Corpus(folders[0])
    found = held_out_pairs(corpus, "test" if len(corpus.replies["test"]) else "valid", readers, None)
    return replace(found, pairs=found.pairs[:limit]) if found.pairs else None


def _run(
    model: StoredModel,
    inference: InferenceSettings,
    tasks: ComparisonTasks,
    probes: Probes | None,
    pairs: HeldOutPairs | None,
) -> tuple[TaskResults, list[WordScores], PairScores | None]:
    release_memory()
    responder = inference.responder(model)
    results = run_tasks(responder, tasks, **inference.decoding)
    reader = responder.generator._replace(borrowed_layout=tasks.layout)
    return results, score_words(reader, probes) if probes else [], score_pairs(reader, pairs) if pairs else None
