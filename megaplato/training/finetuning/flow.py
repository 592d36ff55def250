"""The steps of `finetune`. All that it makes lies in one run folder, and the same command resumes it."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megaplato.config import Config, LoraConfig, ParallelConfig, dotted
from megaplato.engine.hardware import choose_dtype
from megaplato.engine.job import Job, joined_job
from megaplato.engine.signals import StopRequest
from megaplato.errors import UserError
from megaplato.folders import expand_home
from megaplato.ingest.preparing.prepare import CorpusRecipe
from megaplato.interop.chat_template import given_template
from megaplato.model.spec import ModelSpec
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT, bitsandbytes
from megaplato.planner.layouts import Planner, job_planner
from megaplato.planner.workload import Workload
from megaplato.storage.locate import stored_spec
from megaplato.storage.model_folder import read_model
from megaplato.storage.run_folder import RUN, RunFolder
from megaplato.storage.tokenizers import open_tokenizer
from megaplato.training.checks import check_single_values
from megaplato.training.compose import Runs
from megaplato.training.data import open_corpus
from megaplato.training.finetuning.corpus import provide_corpus
from megaplato.training.finetuning.fitting import fit_to_corpus
from megaplato.training.finetuning.importing import follow_base, starting_model
from megaplato.training.finetuning.inputs import TEST_SHARE, CorpusInputs
from megaplato.training.finetuning.method import Methods, describe_choice, describe_shortage
from megaplato.training.finetuning.replay import provide_replay
from megaplato.training.finetuning.report import describe_result
from megaplato.training.finetuning.settings import finetune_config
from megaplato.training.finetuning.system_prompt import choose_system
from megaplato.training.finetuning.targets import describe_targets
from megaplato.training.overrides import Overrides, parse_command_line
from megaplato.training.run import train_in

log = logging.getLogger(__name__)

_OPTION_OF = {"data.path": "FILE...", "init.path": "--from", "run.dir": "--out"}


@dataclass(frozen=True)
class FinetuneCommand:
    """The arguments of one `finetune` command, and the steps that carry it out."""

    paths: Mapping[str, Sequence[Path]]  # each split's files
    recipe: CorpusRecipe
    source: str  # a model of megaplato's, or a Hugging Face model's folder or name
    folder: RunFolder
    overrides: Sequence[str]
    template: str | None = None  # the value of --template
    system: str | None = None  # the value of --system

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
        with ExitStack() as claim:  # rank 0's lock, which keeps other jobs out from the import to the report
            with joined_job(timeout if isinstance(timeout, int | float) else ParallelConfig.timeout) as job:
                with stop.immediate():
                    run_id, start, lora, saved = job.ranks.first(lambda: self._set_up(claim, given, job))
                    config = finetune_config(start, self.folder, lora, given, saved, on_cpu=job.device.type == "cpu")
                    choose_system(config.data, self.system, "data.system" in given, saved, self.recipe.masks)
                    config.data.replay = job.ranks.first(
                        lambda: provide_replay(config, "data.replay" in given, saved, job.device)
                    )
                    corpus = open_corpus(config, job)
                    for line in describe_targets(config):
                        log.info("%s", line)
                    fit_to_corpus(config, corpus, set(given), saved)
                if not train_in(job, Runs(config, {}), stop, run_id):
                    return None
            if not job.ranks.is_first:
                return ""
            if start == self.folder.imported_model:  # the best checkpoint may be from before the base was moved
                follow_base(self.folder.model, read_model(start).base)
            with stop.immediate():
                return describe_result(config, start, job.device)

    def _given_keys(self) -> Overrides:
        """Parses and checks the `key=value` arguments, so that a mistake is reported before any download."""
        given = parse_command_line(self.overrides)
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

    def _set_up(self, claim: ExitStack, given: Overrides, job: Job) -> tuple[str, Path, LoraConfig, dict[str, Any]]:
        """Claims the folder, imports the model and prepares the corpus.

        Returns the run's id, its starting model, its LoRA settings, and its saved keys if it has begun.
        """
        inputs = CorpusInputs.find(self.paths, self.recipe)  # a missing file is reported before any download
        source = Path(expand_home(self.source))
        if is_new := not RUN.holds(self.folder.path):
            self._refuse_users_folder(inputs)
        if source.resolve().is_relative_to(self.folder.path.resolve()) and stored_spec(source):
            raise UserError(f"The new run would replace {source}, which it is to start from. Choose another --out.")
        run_id = claim.enter_context(self.folder.claimed())
        if is_new:
            claim.callback(self._clean_up_unless_begun)
        state = self.folder.checkpoints().newest_state()
        if state is None:
            self.folder.refuse_to_start_over()
        lora = state.spec.lora if state else self._choose_method(given, job)
        start = starting_model(self.source, self.template, self.folder, state, lora, check_single_values(given).seed)
        reading = replace(self.recipe.reading, tokenizer=open_tokenizer(start))
        recipe = replace(self.recipe, reading=reading, test_share=TEST_SHARE)
        provide_corpus(replace(inputs, recipe=recipe), self.folder, state)
        return run_id, start, lora, dict(dotted(state.config)) if state else {}

    def _choose_method(self, given: Overrides, job: Job) -> LoraConfig:
        """Chooses full fine-tuning or LoRA from the model's config, so what cannot fit is refused before a download."""

        def planner_for(config: Config, spec: ModelSpec) -> Planner:
            dtype = choose_dtype(config.train.precision, job.device, job)
            return job_planner(Workload(config, spec, dtype, job.device.type), job)

        if self.template:
            given_template(self.template, {})  # reports a mistyped template first
        methods = Methods(self.source, given, planner_for)
        if choice := methods.choose():
            if choice.is_hopeless:
                raise UserError(describe_shortage(choice))
            if choice.method.spec.lora.base in BYTES_PER_ELEMENT:
                bitsandbytes()  # which may be missing
            log.info("%s", describe_choice(choice))
        return methods.keys_for(choice)

    def _refuse_users_folder(self, inputs: CorpusInputs) -> None:
        """Refuses an --out folder whose present content would be lost or hidden if it became a run folder."""
        for own in self.folder.corpus, self.folder.imported_model, self.folder.replay:
            if own.exists():
                raise UserError(
                    f"{self.folder} is not a run folder, and its {own.name} would be lost. Choose another --out."
                )
        if (self.folder.path / "config.json").exists():
            raise UserError(f"{self.folder} holds a model, and a run needs a folder of its own. Choose another --out.")
        out = self.folder.path.resolve()
        # A search that begins outside a run folder, or at it, skips everything in it.
        searches = [path for paths in self.paths.values() for path in paths if out not in path.resolve().parents]
        if not all(map(Path.is_file, searches)) and any(
            out in path.resolve().parents for path in inputs.paths_on_disk()
        ):
            raise UserError(
                f"{self.folder} holds dialogue files, which would no longer be read once it is a run folder. Choose "
                "another --out."
            )

    def _clean_up_unless_begun(self) -> None:
        """Deletes the import, corpus and replay of a run that never trained, since a rerun would make them again."""
        if not self.folder.has_begun:
            for own in self.folder.corpus, self.folder.imported_model, self.folder.replay:
                shutil.rmtree(own, ignore_errors=True)
