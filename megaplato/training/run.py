"""Sets runs up, fresh or resumed, and leaves their model folders at the end."""

import gc
import logging
import shlex
from contextlib import ExitStack
from pathlib import Path

from megaplato.config import Config
from megaplato.data.loader import Share
from megaplato.data.mixture import Mixture
from megaplato.engine.engine import Engine
from megaplato.engine.hardware import choose_apex, choose_backends, choose_dtype
from megaplato.engine.job import Job, joined_job
from megaplato.engine.rounds import round_size
from megaplato.engine.signals import StopRequest
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Weights, parameter_count
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid
from megaplato.planner.layouts import choose_layout
from megaplato.storage import run_folder
from megaplato.storage.checkpoint import Progress, State, checkpoint_model, read_state
from megaplato.storage.model_folder import read_model, write_model
from megaplato.storage.series import CheckpointSeries
from megaplato.storage.tensors import TensorReader
from megaplato.tracking.tracker import Tracker
from megaplato.training.data import RunData, prepare_builtin
from megaplato.training.resuming import check_resumable
from megaplato.training.starting import origin_of, starting_weights
from megaplato.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(whole: Config, stages: dict[str, Config], stop: StopRequest) -> bool:
    """One run or, if there are `stages`, each in turn. False if it was stopped before its end."""
    folder = Path(whole.run.dir)
    with ExitStack() as claims:
        with joined_job(whole.parallel.timeout) as job:
            if stages:
                job.ranks.first(lambda: claims.enter_context(run_folder.claimed(folder)))
            for name, stage in stages.items():
                log.info("Stage: %s.", name)
                if not _train_stage(job, stage, stop, claims):
                    return False
            if not stages and not _run(job, whole, stop, claims):
                return False
        # The other ranks are done, however long this takes.
        if job.ranks.is_first:
            if stages:
                generator, evaluator = (read_model(folder / name / "model") for name in ("generation", "evaluation"))
                write_model(generator, folder / "model", evaluator)
            else:
                _export(folder)
            command = "score {} FILE" if whole.objective.name == "coherence" else "chat {}"
            log.info("Finished. To use the model: megaplato %s", command.format(shlex.quote(str(folder))))
    return True


def _train_stage(job: Job, config: Config, stop: StopRequest, claims: ExitStack) -> bool:
    finished = _run(job, config, stop, claims)
    if finished:
        gc.collect()  # the engine's hooks hold it in cycles
        job.ranks.first(lambda: _export(Path(config.run.dir)))
    return finished


def _export(folder: Path) -> None:
    checkpoints = CheckpointSeries(folder / "checkpoints")
    write_model(checkpoint_model(checkpoints.path(checkpoints.steps()[-1])), folder / "model")


def _run(job: Job, config: Config, stop: StopRequest, claims: ExitStack) -> bool:
    """If it reaches the end, the newest checkpoint is the last step's."""
    ranks, folder = job.ranks, Path(config.run.dir)
    dtype = choose_dtype(config.train.precision, job.device)
    ranks.first(lambda: prepare_builtin(config))
    corpus = Mixture.open(config.data.path)
    spec = ModelSpec.of(config.model, config.data.sample_layout, corpus.tokenizer.size, config.objective)
    layout = ranks.first(lambda: choose_layout(config, spec, job, dtype))

    run_id = ranks.first(lambda: claims.enter_context(run_folder.claimed(folder)))
    checkpoints = CheckpointSeries(folder / "checkpoints", ranks)
    newest = checkpoints.newest()
    start: State | Weights
    if newest is None:
        ranks.first(lambda: run_folder.refuse_to_overwrite_model(folder))
        start, progress = starting_weights(config, spec, corpus, job), Progress(origin_of(config, job))
    else:
        start = read_state(checkpoints.path(newest))
        progress = start.progress
        check_resumable(start, config, spec, corpus, origin_of(config, job))
        ranks.first(lambda: checkpoints.set_aside_after(progress.step))

    grid = Grid(layout, job.device, job.timeout)
    data = RunData.of(config, corpus, Share(grid.dp.rank(), layout.dp, round_size(config, layout)), ranks, progress)
    if data.is_done(progress):
        log.info("%s has already reached its end, at step %d.", folder, progress.step)
        return True

    objective = objective_of(spec, choose_backends(config, spec, layout.tp, job, dtype))
    precision = str(dtype).removeprefix("torch.")
    log.info("%s parameters on %s: %s, %s.", f"{parameter_count(spec):,}", job.device.type, layout, precision)
    engine = Engine(config, spec, objective, grid, dtype, choose_apex(job, dtype))
    with ExitStack() as resources:
        if isinstance(start, State):
            ranks.each(lambda: TensorReader(checkpoints.path(progress.step)).load(engine.shards(copies=True)))
            engine.restore(start.engine)
            log.info("Resuming after step %d.", progress.step)
        else:
            engine.set_weights(start)
        tracker = None
        if ranks.is_first:
            run_folder.write_config(folder, config)
            run_folder.set_model_aside(folder)
            tracker = resources.enter_context(Tracker(config, run_id, progress.step, data.steps))
        resources.enter_context(stop.training())
        Trainer(config, job, engine, data, checkpoints, progress, stop, tracker).run()
    engine.close()  # not after an error, when it could wait for ranks that are gone
    if not data.is_done(progress):
        saved = f", and saved step {progress.step}" if progress.step else ""
        log.info("Stopped%s. Run the same command to go on.", saved)
    return data.is_done(progress)
