"""What a model is trained to do."""

from megaplato.model.spec import ModelSpec
from megaplato.objectives.coherence import Coherence
from megaplato.objectives.generation import Generation
from megaplato.objectives.latent import Latent, Plato
from megaplato.objectives.objective import Backends, Objective

_KINDS: dict[str, type[Objective]] = {
    "generation": Generation,
    "latent": Latent,
    "plato": Plato,
    "coherence": Coherence,
}


def objective_of(spec: ModelSpec, backends: Backends | None = None) -> Objective:
    return _KINDS[spec.objective.name](spec, backends or Backends())
