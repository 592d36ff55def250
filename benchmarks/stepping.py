"""Sets up megaplato's training step as a run does, for benchmarks to time or measure."""

from collections.abc import Iterator, Sequence

from megaplato.config import Config
from megaplato.data.chats.mixture import samples_for
from megaplato.data.loader import Step, built_ahead
from megaplato.data.mixture import Mixture
from megaplato.engine.engine import Engine
from megaplato.engine.hardware import choose_apex, choose_backends, choose_dtype
from megaplato.engine.job import Job
from megaplato.engine.rounds import training_loader
from megaplato.model.dropout import Dropout
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Weights, initial_weights
from megaplato.objectives import objective_of
from megaplato.parallel.grid import Grid
from megaplato.planner.layouts import choose_layout
from megaplato.planner.workload import Workload
from megaplato.training.allocator import tune_allocator

Steps = Iterator[tuple[int, float]]  # runs a step for each item, and yields its token count and FLOPs


class StepSetup:
    def __init__(self, config: Config, job: Job) -> None:
        self.config = config
        self.job = job
        self.corpus = samples_for(Mixture.open(config.data.path), config.data.sample_layout)
        self.dtype = choose_dtype(config.train.precision, job.device)
        spec = ModelSpec.of(config.model, config.data.sample_layout, self.corpus.tokenizer.size, config.objective)
        self.work = Workload(config, spec, self.dtype, job.device.type)
        layout = choose_layout(self.work, job)
        self.grid = Grid(layout, job.device, job.timeout)
        backends = choose_backends(config, spec, layout.tp, job, self.dtype)
        self.objective = objective_of(spec, backends)
        self.loader = training_loader(config, self.corpus, self.objective, self.grid)

    def _weights(self) -> Weights:
        config = self.config
        return initial_weights(self.objective.parameter_shapes(), config.model.init_std, config.seed, self.job.device)

    def _steps(self, ends: Sequence[int | None] = (None,)) -> Iterator[tuple[Step, Dropout]]:
        steps = (step for end in ends for step in built_ahead(self.loader.steps(0, end)))
        for number, step in enumerate(steps):
            yield step, Dropout(self.config.model.dropout).at(number)

    def engine_steps(self, ends: Sequence[int | None] = (None,)) -> Steps:
        """Yields after each engine step. It trains from position 0 to each of `ends` in turn, where None is no end."""
        engine = Engine(self.config, self.objective, self.grid, self.dtype, choose_apex(self.job, self.dtype))
        engine.set_weights(self._weights())
        tune_allocator(self.work, self.grid.layout, self.job)
        for step, dropout in self._steps(ends):
            engine.train(step, self.config.train.lr, dropout)
            yield step.tokens, engine.flops(step)
