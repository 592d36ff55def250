"""megaplato's own training step, set up as a run sets it up, for benchmarks to time or measure."""

from collections.abc import Iterator

from megaplato.checkpoints.checkpoint import Progress
from megaplato.config import Config
from megaplato.data.loader import Share, built_ahead
from megaplato.data.mixture import Mixture
from megaplato.engine.engine import Engine
from megaplato.engine.job import Job
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import fresh_weights
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid, Layout
from megaplato.training.data import RunData
from megaplato.training.hardware import choose_dtype


def megaplato_steps(config: Config, job: Job) -> Iterator[int]:
    """Takes a step for each item, which is the step's count of tokens."""
    corpus = Mixture.open(config.data.path)
    spec = ModelSpec.of(config.model, config.data.layout, corpus.tokenizer.size, config.objective)
    grid = Grid(Layout(), job.device, job.timeout)
    engine = Engine(config, spec, objective_of(spec), grid, choose_dtype(config.train.precision, job.device))
    engine.set_weights(fresh_weights(spec, config.model.init_std, config.seed, job.device))
    for number, step in enumerate(
        built_ahead(RunData.of(config, corpus, Share(), job.ranks, Progress()).train.steps(0, None))
    ):
        engine.train(step, config.train.lr, Dropout(config.model.dropout).at(number))
        yield step.tokens
