"""megaplato's own training step, set up as a run sets it up, for benchmarks to time or measure."""

from collections.abc import Iterator

from megaplato.config import Config
from megaplato.data.loader import Share, built_ahead
from megaplato.data.mixture import Mixture
from megaplato.engine.engine import Engine
from megaplato.engine.hardware import choose_apex, choose_backends, choose_dtype
from megaplato.engine.job import Job
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import fresh_weights
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid, ParallelLayout
from megaplato.storage.checkpoint import Progress
from megaplato.training.data import RunData


def megaplato_steps(config: Config, job: Job) -> Iterator[tuple[int, float]]:
    """Takes a step for each item, which is the step's count of tokens and of FLOPs."""
    corpus, dtype = Mixture.open(config.data.path), choose_dtype(config.train.precision, job.device)
    spec = ModelSpec.of(config.model, config.data.sample_layout, corpus.tokenizer.size, config.objective)
    objective = objective_of(spec, choose_backends(config, spec, 1, job, dtype))
    engine = Engine(config, objective, Grid(ParallelLayout(), job.device, job.timeout), dtype, choose_apex(job, dtype))
    engine.set_weights(fresh_weights(objective.parameter_shapes(), config.model.init_std, config.seed, job.device))
    loader = RunData.of(config, corpus, Share(), job.ranks, Progress()).train
    for number, step in enumerate(built_ahead(loader.steps(0, None))):
        engine.train(step, config.train.lr, Dropout(config.model.dropout).at(number))
        yield step.tokens, engine.flops(step)
