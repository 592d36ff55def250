"""What a model is trained to do. objective.py has the contract, and each other objective is one file."""

from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.objectives import coherence, generation, latent, plato
from megaplato.objectives.objective import Backends, Objective

# The values of `objective.name`. Stored models name theirs, so a released one must stay.
OBJECTIVES: dict[str, type[Objective]] = {
    "generation": generation.Generation,
    "latent": latent.Latent,
    "plato": plato.Plato,
    "coherence": coherence.Coherence,
}


def objective_of(spec: ModelSpec, backends: Backends | None = None) -> Objective:
    if spec.objective.name not in OBJECTIVES:
        raise UserError(
            f"The model's objective is {spec.objective.name}, and this megaplato has only {', '.join(OBJECTIVES)}. "
            "If its config.json was not edited, upgrade megaplato."
        )
    return OBJECTIVES[spec.objective.name](spec, backends or Backends())
