"""The steps of `finetune`. All that it makes lies in one run folder, and the same command resumes it."""

import gc
import json
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from megaplato.config import Config, ParallelConfig, dotted
from megaplato.data.corpus import CORPUS, Corpus
from megaplato.engine.job import joined_job
from megaplato.engine.signals import StopRequest
from megaplato.errors import UserError
from megaplato.ingest.files import Files
from megaplato.ingest.preparing.prepare import Recipe, prepare_files
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.storage.checkpoint import State
from megaplato.storage.locate import stored_spec
from megaplato.storage.model_folder import MODEL, write_model
from megaplato.storage.run_folder import RUN, RunFolder
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.training.compose import check_single_values, compose_runs
from megaplato.training.data import open_corpus
from megaplato.training.finetuning.fitting import fit_to_corpus
from megaplato.training.finetuning.report import describe_result, describe_targets
from megaplato.training.overrides import Overrides, parse_command_line, quoted
from megaplato.training.run import train_in
from megaplato.training.starting import origin_of

log = logging.getLogger(__name__)

_VALID_SHARE = 0.1  # more than `prepare` holds out, since corpora to fine-tune on tend to be small
# A run that has begun keeps its own values of these keys, as of those that fitting.py chooses.
_SETTINGS = {
    "init.inherit": ["architecture", "data", "objective"],
    "train.schedule": "linear",
    "train.clip": 1,
    "train.weight_decay": 0,
    "valid.at_start": True,
    "valid.patience": 3,
    "valid.replies": 0,
    "checkpoint.final": "best",
    "checkpoint.keep": 1,
}
_OPTION_OF = {"data.path": "FILE...", "init.path": "--from", "run.dir": "--out"}


@dataclass(frozen=True)
class Finetuning:
    paths: Mapping[str, Sequence[Path]]  # each split's files
    recipe: Recipe
    source: str  # a model of megaplato's, or a Hugging Face model's folder or name
    folder: RunFolder
    overrides: Sequence[str]

    def run(self, stop: StopRequest) -> str | None:
        """Returns the report, which is empty on all ranks but the first, or None if it was stopped before its end."""
        given = self._given_keys()
        try:
            return self._run(stop, given)
        except UserError as error:  # whose remedy may name a key of train's
            if options := [f"{key} is {_OPTION_OF[key]}" for key in ("run.dir", "init.path") if key in str(error)]:
                raise UserError(f"{error} With finetune, {' and '.join(options)}.") from None
            raise

    def _run(self, stop: StopRequest, given: Overrides) -> str | None:
        timeout = given.get("parallel.timeout")
        with joined_job(timeout if isinstance(timeout, int | float) else ParallelConfig.timeout) as job:
            start, saved = job.ranks.first(self._set_up)
            places = {"init.path": start, "data.path": self.folder.corpus, "run.dir": self.folder.path}
            placed = [f"{key}={quoted(str(path))}" for key, path in places.items()]
            on_cpu = job.device.type == "cpu"
            settings = [f"{key}={json.dumps(saved.get(key, value))}" for key, value in _SETTINGS.items()]
            for_this_machine = "train.micro_tokens=null", "train.recompute=null", f"checkpoint.background={not on_cpu}"
            runs = compose_runs([*settings, *for_this_machine, *placed, *self.overrides])
            config = runs.whole
            corpus = open_corpus(config, job.ranks)
            for line in describe_targets(config):
                log.info("%s", line)
            fit_to_corpus(config, corpus, set(given), saved, on_cpu=on_cpu)
            if not train_in(job, runs, stop):
                return None
        gc.collect()  # the engine's hooks hold it in cycles, and the report loads models of its own
        return describe_result(config, corpus, start) if job.ranks.is_first else ""

    def _given_keys(self) -> Overrides:
        """A mistake in them is told before any download."""
        given = parse_command_line(list(self.overrides))
        for key in given:
            if key in _OPTION_OF:
                raise UserError(f"finetune does not take {key}. Give {_OPTION_OF[key]} instead.")
            if key == "experiment" or key.startswith("stages."):
                raise UserError("finetune chooses its own settings. To run an experiment, use `megaplato train`.")
        check_single_values(given)
        keys = dict(dotted(asdict(Config())))
        for path in self.paths["train"]:
            if str(path) in keys and not path.exists():
                raise UserError(f"{path} is a key, so write {path}=VALUE, with no spaces.")
        return given

    def _set_up(self) -> tuple[Path, dict[str, Any]]:
        """Imports the model and prepares the corpus. Returns the starting model, and the run's keys if it has begun."""
        for file in Files([path for paths in self.paths.values() for path in paths], self.recipe.reading).found:
            if file.size is None:
                file.path.stat()  # a missing one is told before any download
        for own in self.folder.corpus, self.folder.imported_model:
            if own.exists() and not RUN.holds(self.folder.path):
                raise UserError(
                    f"{self.folder} is not a run folder, and its {own.name} would be lost. Choose another --out."
                )
        if (self.folder.path / "config.json").exists() and not RUN.holds(self.folder.path):
            raise UserError(f"{self.folder} holds a model, and a run needs a folder of its own. Choose another --out.")
        source = Path(self.source).expanduser()
        if source.resolve().is_relative_to(self.folder.path.resolve()) and stored_spec(source):
            raise UserError(f"The new run would replace {source}, which it is to start from. Choose another --out.")
        with self.folder.claimed():
            state = self.folder.checkpoints().newest_state()
            if state is None:
                self.folder.refuse_to_start_over()
            start = source if stored_spec(source) else self._imported(state)
            self._prepare(start, state)
        return start, dict(dotted(state.config)) if state else {}

    def _imported(self, state: State | None) -> Path:
        name = str(Path(self.source).expanduser()) if self.source.startswith("~") else self.source
        folder = self.folder.imported_model
        opened = partial(open_hugging_face, name, styles=["thread", "plato2"])
        if state:
            # A folder is known by its weights, since it may have been moved or changed. The hub need not be asked.
            is_same = tuple(state.progress.history) == ({"source": name},)
            if Path(name).is_dir():
                is_same = origin_of(opened()) == state.progress.origin
            if not is_same:
                raise UserError(
                    f"The run in {self.folder} did not start from any weights that are now at {name}. If they have "
                    "moved, give their new place as --from. For a new run, choose another --out."
                )
        if not (state and MODEL.holds(folder)):
            log.info("Importing %s.", name)
            write_model(opened(), folder)
        return folder

    def _prepare(self, start: Path, state: State | None) -> None:
        """A run that has begun keeps its corpus. The files are read all the same, to see that they still give it."""
        reading = replace(self.recipe.reading, tokenizer=open_tokenizer(start))
        recipe = replace(self.recipe, reading=reading, valid_share=_VALID_SHARE, favours_assistant=True)
        if state is None:
            log.info("%s", prepare_files(self.paths, self.folder.corpus, None, recipe))
            return
        with tempfile.TemporaryDirectory(prefix=".corpus-", dir=self.folder.path) as scratch:
            new = Path(scratch, "corpus")
            prepare_files(self.paths, new, None, recipe)
            if Corpus(new).fingerprint != state.corpus:
                raise UserError(
                    f"The run in {self.folder} was begun with other data, options or starting model, and stays as it "
                    f"is. Choose another --out. To go on from its weights, add --from {self.folder}."
                )
            if not CORPUS.holds(self.folder.corpus):
                new.rename(self.folder.corpus)
