"""Provides a fine-tune's corpus. A new run prepares it, and a resumed one keeps it if its data is the same.

Another release may read the same files differently. So a run records a digest of its files and options, and while those
stay the same, it resumes with its own corpus. Otherwise the files are prepared again, and must give that corpus.
"""

import logging
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from megaplato.data.corpus import Corpus
from megaplato.data.unfinished_runs import forget_need
from megaplato.errors import UserError
from megaplato.ingest.notes import silenced
from megaplato.ingest.preparing.prepare import prepare_files
from megaplato.storage.checkpoint import CheckpointState
from megaplato.storage.run_folder import RunFolder
from megaplato.training.finetuning.inputs import CorpusInputs
from megaplato.training.finetuning.unrecorded import holds_pii, is_made_from

log = logging.getLogger(__name__)

_SCRATCH = ".corpus-rebuilt_"
_SCRATCH_PATTERN = ".corpus-" + "[a-z0-9_]" * 8  # release 232cdf5 chose such a name at random
_UNRECORDED_VALID_SHARE = 0.1  # that release had no test split


def provide_corpus(inputs: CorpusInputs, folder: RunFolder, state: CheckpointState | None) -> None:
    """Ensures that the run's folder, which must be claimed, has its corpus. `state` is None for a new run."""
    for leftover in folder.path.glob(_SCRATCH_PATTERN):  # left by a job that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    digest = inputs.digest()
    if state is None:
        forget_need(folder.corpus, folder.path)
        log.info("%s", prepare_files(inputs.paths, folder.corpus, None, inputs.recipe))
        folder.record_inputs(digest)
        return
    recorded, own = folder.recorded_inputs(), _intact(folder.corpus, state.corpus)
    if recorded is None:
        _resume_unrecorded(inputs, folder, state, own)
    elif not (own and digest and digest == recorded):
        with _rebuilt(inputs, folder) as new:
            if new.fingerprint != state.corpus:
                raise _lost(folder) if digest and digest == recorded else _other_data(folder)
            if not own:
                folder.replace_corpus(new.folder)


def _resume_unrecorded(inputs: CorpusInputs, folder: RunFolder, state: CheckpointState, own: Corpus | None) -> None:
    """Checks the corpus of a run of release 232cdf5, which recorded no digest, and redacted or merged only if asked."""
    reading = inputs.recipe.reading
    merges = bool(reading.merge_turns)
    as_then = replace(reading, redact=bool(reading.redact), merge_turns=merges, merges_with_spaces=merges)
    recipe = replace(inputs.recipe, reading=as_then, valid_share=_UNRECORDED_VALID_SHARE, test_share=0)
    with _rebuilt(replace(inputs, recipe=recipe), folder) as new:
        if new.fingerprint == state.corpus:
            if not own:
                folder.replace_corpus(new.folder)
        elif own and is_made_from(own, state, inputs, new):
            log.info(
                "This release prepares these files differently from the one that began the run, so the run keeps its "
                "own corpus."
            )
        else:
            raise _other_data(folder)
    with silenced():
        has_pii = reading.redact is not False and holds_pii(Corpus(folder.corpus), reading)
    if has_pii:
        log.warning(
            "The corpus of this run holds personal data that a new run would redact, and its model may repeat it. To "
            "train without it, choose another --out."
        )


def _intact(folder: Path, fingerprint: str) -> Corpus | None:
    with suppress(UserError):
        if (corpus := Corpus(folder)).fingerprint == fingerprint:
            return corpus
    return None


@contextmanager
def _rebuilt(inputs: CorpusInputs, folder: RunFolder) -> Iterator[Corpus]:
    """Yields the corpus that the files give now, in a hidden folder that is then removed."""
    scratch = folder.path / _SCRATCH
    log.info("Reading the files, to see that they are those that the run began with.")
    try:
        with silenced():
            prepare_files(inputs.paths, scratch / "corpus", None, inputs.recipe)
        yield Corpus(scratch / "corpus")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _other_data(folder: RunFolder) -> UserError:
    return UserError(
        f"The run in {folder} was begun with other data, options or starting model, and stays as it is. Choose "
        f"another --out. To go on from its weights, add --from {shlex.quote(str(folder))}."
    )


def _lost(folder: RunFolder) -> UserError:
    return UserError(
        f"The corpus in {folder.corpus} is gone, damaged or replaced, and this release prepares the files "
        f"differently. Restore it from a copy. Or choose another --out, with --from {shlex.quote(str(folder))} to "
        "keep the weights."
    )
