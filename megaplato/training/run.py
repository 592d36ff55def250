"""Sets up runs, fresh or resumed, and leaves their model folders at the end.

Every rank goes through the same steps. What only one should do, such as writing, goes through `ranks.first`, which
hands its result or its error to all.
"""

import gc
import logging
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megaplato.config import Config
from megaplato.data.comparisons.mixture import ComparisonMixture
from megaplato.data.mixture import Mixture, stored_folders
from megaplato.data.unfinished_runs import forget_need, note_need
from megaplato.engine.engine import Engine
from megaplato.engine.hardware import (
    choose_apex,
    choose_backends,
    choose_dtype,
    reset_peak_memory,
    widen_if_overflowing,
)
from megaplato.engine.job import Job, joined_job
from megaplato.engine.signals import StopRequest
from megaplato.engine.slurm import report_divergence
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import BaseRef, Weights
from megaplato.model.wrapped.equivalence import AttentionKind, EquivalenceResult, check_equivalence
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid, ParallelLayout
from megaplato.permissions import bits_denied_by_files, withholding
from megaplato.planner.layouts import choose_layout
from megaplato.planner.workload import Workload
from megaplato.storage.bases import base_weights
from megaplato.storage.checkpoint import CheckpointState, RunProgress, checkpoint_model, load_shards, read_state
from megaplato.storage.health import RunHealth
from megaplato.storage.run_folder import RunFolder
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato.tracking.tracker import Tracker
from megaplato.training.allocator import tune_allocator
from megaplato.training.compose import Runs
from megaplato.training.data import RunData, open_corpus, prepare_builtin, source_files
from megaplato.training.finishing import write_final_model
from megaplato.training.monitor import note_verdict
from megaplato.training.precision import note_precision, resumed_dtype
from megaplato.training.reference import provide_reference
from megaplato.training.resuming import check_resumable, resumed_progress, spikes_to_resume, unmet_settings
from megaplato.training.rollbacks import DivergedRunError, RollbackPlanner
from megaplato.training.schedules import keep_warmup, shorten_warmup
from megaplato.training.starting import (
    as_trained,
    base_of_resumed,
    current_origin,
    open_starting_model,
    origin_of,
    spec_of,
    starting_weights,
)
from megaplato.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(runs: Runs, stop: StopRequest) -> bool:
    """Trains one run, or each phase in turn. Returns False if it was stopped before its end."""
    with joined_job(runs.whole.parallel.timeout) as job:
        try:
            spec = train_in(job, runs, stop)
        except DivergedRunError:
            job.ranks.first(report_divergence)
            raise
        if spec:
            command = "chat {}" if objective_of(spec).writes_replies else "score {} FILE"
            log.info("Finished. To use the model: megaplato %s", command.format(shlex.quote(runs.whole.run.dir)))
    return spec is not None


def train_sweep(sweep: list[Runs], stop: StopRequest) -> bool:
    """Trains each run of a sweep, as `train` does. One that diverges does not keep the others from training."""
    diverged = []
    with joined_job(max(runs.whole.parallel.timeout for runs in sweep)) as job:
        with stop.immediate():
            _check_corpora([config for runs in sweep for config in runs.phases.values() or [runs.whole]], job)
        for number, runs in enumerate(sweep, 1):
            log.info("Run %d of %d: %s.", number, len(sweep), runs.whole.run.dir)
            try:
                if not train_in(job, runs, stop):
                    return False
            except DivergedRunError as error:
                log.warning("%s has diverged. %s", runs.whole.run.dir, error)
                diverged.append(runs.whole.run.dir)
            gc.collect()  # the engine's hooks keep it alive in reference cycles
            reset_peak_memory(job.device)
    places = dict.fromkeys(str(Path(runs.whole.run.dir).parent) for runs in sweep)
    log.info("The sweep has ended. To see its results: megaplato compare %s", shlex.join(places))
    if diverged:
        report_divergence()
        raise UserError(f"These runs diverged, and have no model: {', '.join(diverged)}.")
    return True


def _check_corpora(configs: list[Config], job: Job) -> None:
    """Opens every corpus, so that a mistyped path is reported now, and not after the runs before it."""
    for config in {str(each.data.path): each for each in configs}.values():
        job.ranks.first(partial(prepare_builtin, config))
        job.ranks.own(partial(Mixture.open, config.data.path))


def train_in(job: Job, runs: Runs, stop: StopRequest, run_id: str | None = None) -> ModelSpec | None:
    """Trains in an existing job. Returns the final model's spec, or None if it was stopped before its end.

    A caller that has claimed the run's folder itself gives the `run_id` of that claim.
    """
    folder = RunFolder(Path(runs.whole.run.dir))
    with ExitStack() as claims, job.naming_lost_ranks():  # in this order, so a lost rank is recorded in the folder
        session = _Session(job, stop, folder, claims, run_id)
        if not (session.train_phases(runs.phases) if runs.phases else session.train(runs.whole)):
            return None
        spec = write_final_model(folder, list(runs.phases), job.ranks, runs.whole.checkpoint.final)
    if session.unmet and not session.has_trained:
        raise UserError(
            f"Nothing was trained: {folder} had reached its end with other settings ({'; '.join(session.unmet)}), and "
            "its model is as it was. To train with the new ones, choose another run folder. Or make this run longer, "
            "with more steps or epochs and valid.patience=null."
        )
    return spec


@dataclass
class _Session:
    """Trains the runs of one command. Its methods return False if they were stopped before their end."""

    job: Job
    stop: StopRequest
    whole: RunFolder  # the folder of the only run, or the one that holds the phases' folders
    claims: ExitStack  # rank 0's locks on run folders, and the umask for private data, until the final model is written
    run_id: str | None  # of `whole`, if the caller holds its lock
    has_trained: bool = False
    unmet: list[str] = field(default_factory=list)  # new settings that came too late for a finished run

    def train_phases(self, phases: dict[str, Config]) -> bool:
        self._claim(self.whole)
        for name, config in phases.items():
            log.info("Phase: %s.", name)
            if config.init.path in [str(self.whole.phase(earlier).model) for earlier in phases]:
                self._set_aside_if_stale(name, config)
            if not self.train(config):
                return False
            gc.collect()  # the engine's hooks keep it alive in reference cycles
            write_final_model(self.whole.phase(name), [], self.job.ranks, config.checkpoint.final)
        return True

    def _set_aside_if_stale(self, name: str, config: Config) -> None:
        """Makes a phase start over if the phase that it started from has since been trained further."""
        ranks = self.job.ranks
        state = ranks.first(self.whole.phase(name).checkpoints().newest_state)
        if state is None or not (saved := state.progress.origin):
            return
        # The run may have been moved, so only the paths' ends are compared. Another init.path is refused later.
        is_from_same_phase = Path(state.config["init"]["path"]).parts[-2:] == Path(config.init.path or "").parts[-2:]
        if is_from_same_phase and current_origin(config, ranks, saved) not in (saved, None):
            ranks.first(self.whole.set_model_aside)
            aside = ranks.first(lambda: self.whole.set_phase_aside(name))
            log.info(
                "%s has changed, so this phase starts over from it. Its last run is now %s.", config.init.path, aside
            )

    def _claim(self, folder: RunFolder) -> str:
        if self.run_id and folder == self.whole:
            return self.run_id
        return self.job.ranks.first(lambda: self.claims.enter_context(folder.claimed()))

    def train(self, config: Config) -> bool:
        """Sets up and trains one run. If that reaches its end, the newest checkpoint is the last step's."""
        job, ranks, began = self.job, self.job.ranks, time.monotonic()
        folder = RunFolder(Path(config.run.dir))
        job.watchdog.note("setting the run up")
        with self.stop.immediate():  # preparing, indexing and scoring a corpus can each take long
            ranks.first(lambda: prepare_builtin(config))
            dtype = fastest = choose_dtype(config.train.precision, job.device, job)
            corpus = self._open_corpus(config, dtype)
            self.claims.enter_context(withholding(bits_denied_by_files(source_files(config, corpus))))
            spec = ranks.first(lambda: spec_of(config, corpus))
            layout = self._layout(config, spec, dtype)
            run_id = self._claim(folder)
            start, progress = self._starting_point(config, spec, corpus, folder)
            self.claims.enter_context(job.watchdog.recording(partial(note_verdict, folder, progress.step)))
            frozen = None
            attentions: Sequence[AttentionKind] = ()
            if spec.wrapped:
                frozen, (spec, attentions) = self._check_wrapped(spec, start, progress, folder)
                dtype = widen_if_overflowing(dtype, spec, config.train.precision)
            if isinstance(start, CheckpointState):
                dtype = resumed_dtype(dtype, start, config, job.device)
            if spec.wrapped or dtype != fastest:
                layout = self._layout(config, spec, dtype)  # given the equivalence check and the precision
            backends = choose_backends(config, spec, layout.tp, job, dtype, attentions)
            if kernels_failed := backends.pointwise == "batched" and not spec.wrapped:
                layout = self._layout(config, spec, dtype, kernels_failed=True)
            grid = Grid(layout, job.device, job.timeout)
            data = RunData.of(config, spec, corpus, grid, ranks, progress)

        shorten_warmup(
            config.train, data.steps, start.config["train"]["warmup"] if isinstance(start, CheckpointState) else 0
        )
        if data.steps < config.train.warmup:
            log.warning(
                "The run's %d step(s) end inside train.warmup, so the learning rate never reaches train.lr.", data.steps
            )
        if ranks.is_first:
            self.claims.enter_context(_needing(corpus, self.whole))
        if data.is_done(progress) and not progress.spikes.strikes:
            log.info("%s has already reached its end, at step %d.", folder, progress.step)
            if isinstance(start, CheckpointState) and (
                unmet := unmet_settings(start, config, data.has_stalled(progress))
            ):
                log.warning("So it was not trained with the new settings.")
                self.unmet += [change for change in unmet if change not in self.unmet]
            return True
        self.has_trained = True

        objective = objective_of(spec, backends)
        precision = str(dtype).removeprefix("torch.")
        note_precision(progress, precision)
        trained = f"{objective.parameter_count():,} parameters"
        if spec.lora.rank:
            trained += f", in adapters of rank {spec.lora.rank} on a frozen {spec.lora.base} base,"
        log.info("%s on %s: %s, %s.", trained, job.device.type, layout, precision)
        recomputing = (
            f", and a rank uses activation checkpointing in {layout.recomputed} layer(s)" if layout.recomputed else ""
        )
        log.info("A micro-batch has up to %s tokens%s.", f"{layout.micro_tokens:,}", recomputing)
        engine = Engine(config, objective, grid, dtype, choose_apex(job, dtype), frozen)
        if objective.needs_reference:
            with self.stop.immediate():
                provide_reference(config, engine, data.train, folder, start, progress, ranks)
        self._load(engine, start, folder)
        del start, frozen  # these may hold a checkpoint's files open
        tune_allocator(Workload(config, spec, dtype, job.device.type, kernels_failed), layout, job)

        rollbacks = RollbackPlanner(config, data, ranks.first(lambda: RunHealth.read(folder.health).rollbacks))
        with self._tracking(config, run_id, progress.step, data.steps, began) as tracker:
            try:
                while Trainer(config, job, engine, data, folder, progress, self.stop, tracker, rollbacks).run():
                    job.watchdog.note("going back to a healthy checkpoint")
                    start, progress = self._starting_point(config, spec, corpus, folder)
                    note_precision(progress, precision)
                    self._load(engine, start, folder)
                    del start
                    if tracker:
                        tracker.rewind(progress.step)
            except DivergedRunError:
                engine.close()
                raise
        job.watchdog.note("finishing the run")
        ranks.each(lambda: None)  # all leave together, since Slurm ends the others soon after the first has left
        engine.close()  # not after an error, when it could wait for ranks that are gone
        if data.has_stalled(progress):
            log.info("Validation has not improved since step %d, so the run ends here.", progress.best_step)
        if not data.is_done(progress):
            saved = f", and saved step {progress.step}" if progress.step else ""
            log.info("Stopped%s. Run the same command to go on.", saved)
        return data.is_done(progress)

    def _load(self, engine: Engine, start: CheckpointState | Weights, folder: RunFolder) -> None:
        if isinstance(start, CheckpointState):
            path = folder.checkpoints().path(start.progress.step)
            self.job.ranks.each(lambda: load_shards(path, engine.shards(with_replicas=True)))
            engine.restore(start.engine)
            log.info("Resuming after step %d.", start.progress.step)
        else:
            engine.set_weights(start)

    @contextmanager
    def _tracking(self, config: Config, run_id: str, step: int, steps: int, began: float) -> Iterator[Tracker | None]:
        """Yields the tracker on rank 0, which also readies the run's folder for training, and None elsewhere."""
        if not self.job.ranks.is_first:
            yield None
            return
        folder = RunFolder(Path(config.run.dir))
        folder.write_config(config)
        with Tracker(config, run_id, step, steps, began) as tracker:
            folder.set_model_aside()
            self.whole.set_model_aside()  # the model that was put together from the phases, if this is one
            yield tracker

    def _check_wrapped(
        self, spec: ModelSpec, start: CheckpointState | Weights, progress: RunProgress, folder: RunFolder
    ) -> tuple[Weights, EquivalenceResult]:
        """Returns the base's weights, or else the model's own, and their equivalence check, which every job repeats."""
        ranks = self.job.ranks
        if base := progress.base:
            weights = ranks.own(lambda: base_weights(spec, BaseRef(**base), str(folder)))
        elif isinstance(start, CheckpointState):
            saved = folder.checkpoints().path(progress.step)
            weights = ranks.own(lambda: checkpoint_model(saved, may_be_pruned=False)).read
        else:
            weights = start
        return weights, ranks.first(lambda: check_equivalence(spec, weights, self.job.device))

    def _layout(
        self, config: Config, spec: ModelSpec, dtype: torch.dtype, kernels_failed: bool = False
    ) -> ParallelLayout:
        return self.job.ranks.first(
            lambda: choose_layout(Workload(config, spec, dtype, self.job.device.type, kernels_failed), self.job)
        )

    def _open_corpus(self, config: Config, dtype: torch.dtype) -> Mixture:
        """Opens the corpus. If there is none, the error also says whether the job is too small for the model."""
        try:
            return open_corpus(config, self.job)
        except UserError as error:
            problems = [str(error)]
        if not self.job.ranks.first(lambda: stored_folders(config.data.path)):
            spec = ModelSpec.of(config.model, config.data.sample_layout, DEFAULT_SIZE, config.objective)
            try:
                self._layout(config, spec, dtype)
            except UserError as error:
                problems.append(f"Nor would this job be able to train on it. {error}")
            problems.append("To try megaplato on chats that come with it: megaplato train +experiment=quickstart")
        raise UserError("\n".join(problems))

    def _starting_point(
        self, config: Config, spec: ModelSpec, corpus: Mixture, folder: RunFolder
    ) -> tuple[CheckpointState | Weights, RunProgress]:
        """Returns the newest undamaged checkpoint's state, or else the initial weights, with the progress."""
        ranks = self.job.ranks
        checkpoints = folder.checkpoints(ranks)
        newest = checkpoints.newest()
        if newest is None:
            ranks.first(folder.refuse_to_start_over)
            model = open_starting_model(config, ranks)
            facts: dict[str, Any] = {"replies": sum(len(each.replies["train"]) for each in corpus.users_corpora)}
            if isinstance(corpus, ComparisonMixture):
                facts["preferences"] = {
                    "objective": spec.objective.name,
                    "count": corpus.count("train"),
                    "unit": corpus.index_class.unit,
                }
            progress = RunProgress(origin_of(model, ranks), history=model.history if model else (), facts=facts)
            progress.epoch_size = corpus.size("train")
            model = model and as_trained(model, spec, config.seed, ranks)
            progress.base = asdict(model.base) if model and model.base else None
            return starting_weights(config, spec, corpus, model, self.job.device), progress
        state = read_state(checkpoints.path(newest))
        keep_warmup(config.train, state.config["train"])
        check_resumable(state, config, spec, corpus, current_origin(config, ranks, state.progress.origin))
        ranks.first(lambda: checkpoints.set_aside_after(newest, "damaged"))
        if state.progress.base:
            state.progress.base = asdict(base_of_resumed(config, BaseRef(**state.progress.base), ranks))
        progress = ranks.first(lambda: resumed_progress(state, config, corpus, folder))
        progress.spikes = spikes_to_resume(state, config, progress)
        return state, progress


@contextmanager
def _needing(corpus: Mixture, folder: RunFolder) -> Iterator[None]:
    """Keeps `prepare` from replacing the corpus, during the block and for as long as there is a run to resume."""
    for each in corpus.users_corpora:
        note_need(each.folder, each.fingerprint, folder.path)
    try:
        yield
    finally:
        if folder.model.exists() or not (folder.checkpoints().steps() or folder.phases()):
            for each in corpus.users_corpora:
                forget_need(each.folder, folder.path)
