"""What a model is trained to do. objective.py has the contract, and each other objective is one file."""

from importlib import import_module

from megaplato.config import SampleLayout
from megaplato.data.layouts import style_of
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
    "dpo": "dpo.Dpo",
    "kto": "kto.Kto",
    "diamante": "diamante.Diamante",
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
    check_style(spec.objective.name, spec.sample_layout)
    if spec.wrapped and not objective_class(spec.objective.name).takes_wrapped:
        raise UserError(
            f"objective.name={spec.objective.name} adds a layer of its own, which is not possible in a model that "
            "transformers builds, as under LoRA. Use objective.name=dpo, or train all weights of a Llama or a Qwen2 "
            "or 3."
        )
    return objective_class(spec.objective.name)(spec, backends or Backends())


def check_style(name: str, layout: SampleLayout) -> None:
    if style_of(layout).trains_on_trees and not objective_class(name).takes_threads:
        raise UserError(
            f"objective.name={name} cannot train on whole threads, since it reads each reply together with its whole "
            "context. Use data.style=thread for a generation model, and start this one from that with init.path. With "
            "phases, write stage1.data.style=thread."
        )
