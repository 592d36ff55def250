"""What a model is trained to do. objective.py has the contract, and each other objective is one file."""

from importlib import import_module

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.objectives.objective import Backends, Objective

# Each value of `objective.name`, with "FILE.CLASS" for its class in this package. Stored models name theirs, so a
# released one must stay.
OBJECTIVES = {
    "generation": "generation.Generation",
    "latent": "latent.Latent",
    "plato": "plato.Plato",
    "coherence": "coherence.Coherence",
}


def objective_class(name: str) -> type[Objective]:
    module, _, kind = OBJECTIVES[name].partition(".")
    return getattr(import_module(f"{__name__}.{module}"), kind)


def objective_of(spec: ModelSpec, backends: Backends | None = None) -> Objective:
    if spec.objective.name not in OBJECTIVES:
        raise UserError(
            f"The model's objective is {spec.objective.name}, and this megaplato has only {', '.join(OBJECTIVES)}. "
            "If its config.json was not edited, upgrade megaplato."
        )
    return objective_class(spec.objective.name)(spec, backends or Backends())
