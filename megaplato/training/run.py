"""Sets a run up, fresh or resumed, and leaves its model folder at the end."""

import logging
import shlex
from contextlib import ExitStack
from pathlib import Path

from megaplato.checkpoints.checkpoint import Progress, State, checkpoint_model, read_state
from megaplato.checkpoints.locate import open_model
from megaplato.checkpoints.series import Series
from megaplato.checkpoints.tensors import TensorReader
from megaplato.config import Config
from megaplato.data.corpus import Corpus
from megaplato.data.loader import Share
from megaplato.engine.engine import Engine
from megaplato.engine.job import Job, job_size, joined_job
from megaplato.engine.rounds import round_size
from megaplato.model.folder import write_model
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Weights, fresh_weights, parameter_count, parameter_shapes
from megaplato.objectives.generation import Generation
from megaplato.parallel.grid import Grid
from megaplato.training import run_folder
from megaplato.training.data import RunData, prepare_builtin
from megaplato.training.hardware import choose_attention, choose_dtype
from megaplato.training.layouts import choose_layout
from megaplato.training.resuming import check_resumable, check_starting_model
from megaplato.training.signals import StopRequest
from megaplato.training.tracking import Tracker
from megaplato.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(config: Config, stop: StopRequest) -> bool:
    """False if the run was stopped before its end."""
    folder = Path(config.run.dir)
    with ExitStack() as claim:
        with joined_job(config.parallel.timeout) as job:
            finished, step = _train_in(job, config, stop, claim)
        if not finished:
            log.info("Stopped%s. Run the same command to go on.", f", and saved step {step}" if step else "")
        elif job.ranks.is_first:
            write_model(checkpoint_model(Series(folder / "checkpoints").path(step)), folder / "model")
            log.info("Finished at step %d. To talk to the model: megaplato chat %s", step, shlex.quote(str(folder)))
    return finished


def _train_in(job: Job, config: Config, stop: StopRequest, claim: ExitStack) -> tuple[bool, int]:
    ranks, folder = job.ranks, Path(config.run.dir)
    dtype = choose_dtype(config.train.precision, job.device)
    ranks.first(lambda: prepare_builtin(config))
    corpus = Corpus(Path(config.data.path))
    spec = ModelSpec.of(config.model, config.data.layout, corpus.tokenizer.size)
    layout = ranks.first(lambda: choose_layout(config, spec, *job_size(), job.device, dtype))
    grid = Grid(layout, job.device, job.timeout)
    data = RunData.of(config, corpus, Share(grid.dp.rank(), layout.dp, round_size(config.train, layout)))

    run_id = ranks.first(lambda: claim.enter_context(run_folder.claimed(folder)))
    checkpoints = Series(folder / "checkpoints", ranks)
    newest = checkpoints.newest()
    start: State | Weights
    if newest is None:
        start = _starting_weights(job, config, spec, corpus)
    else:
        start = read_state(checkpoints.path(newest))
        check_resumable(start, config, spec, corpus)

    backend = choose_attention(config, spec, layout.tp, job.device, dtype)
    precision = str(dtype).removeprefix("torch.")
    log.info("%s parameters on %s: %s, %s.", f"{parameter_count(spec):,}", job.device.type, layout, precision)
    if data.steps < config.train.warmup:
        log.warning("The run's %d step(s) end inside train.warmup, so the rate never reaches train.lr.", data.steps)
    engine = Engine(config, spec, Generation(backend), grid, dtype)
    if isinstance(start, State):
        progress = start.progress
        ranks.each(lambda: TensorReader(checkpoints.path(progress.step)).load(engine.shards(copies=True)))
        engine.restore(start.engine)
        ranks.first(lambda: checkpoints.set_aside_after(progress.step))
        log.info("Resuming after step %d.", progress.step)
    else:
        progress = Progress()
        engine.set_weights(start)

    with ExitStack() as tracking:
        tracker = None
        if ranks.is_first:
            run_folder.write_config(folder, config)
            tracker = tracking.enter_context(Tracker(config, run_id, progress.step, data.steps))
        return Trainer(config, job, engine, data, checkpoints, progress, stop, tracker).run(), progress.step


def _starting_weights(job: Job, config: Config, spec: ModelSpec, corpus: Corpus) -> Weights:
    if config.init.path is None:
        return fresh_weights(spec, config.model.init_std, config.seed, job.device)
    model, shapes = open_model(Path(config.init.path), job.ranks), parameter_shapes(spec)
    check_starting_model(model, Path(config.init.path), spec, corpus)
    log.info("Starting from the weights of %s.", config.init.path)
    return lambda name: model.read(name, shapes[name])
