"""Runs config_checks.py, and the checks that need to know the objectives, the architectures and the engine."""

from megaplato.config import Config
from megaplato.config_checks import (
    budget_conflicts,
    check,
    choice_problems,
    has_soft_micro_tokens,
    lora_conflicts,
    value_problems,
)
from megaplato.data.layouts import STYLES
from megaplato.engine.rounds import max_sample_tokens
from megaplato.errors import UserError
from megaplato.model.spec import ARCHITECTURES, architecture_conflicts
from megaplato.objectives import OBJECTIVES, check_style
from megaplato.training.overrides import Overrides, apply_overrides


def check_single_values(given: Overrides) -> Config:
    """Checks what can be checked before a run's model and corpus exist. Returns the defaults with `given` applied."""
    config = apply_overrides([given])
    unknown = choice_problems("objective.name", config.objective.name, OBJECTIVES)
    if problems := [*unknown, *value_problems(config), *lora_conflicts(config.lora)]:
        raise UserError("\n".join(problems))
    return config


def check_explicit(config: Config) -> None:
    """Checks a config before its defaults are adapted to the corpus, which relies on valid values."""
    unknown = [
        *choice_problems("objective.name", config.objective.name, OBJECTIVES),
        *choice_problems("model.architecture", config.model.architecture, ARCHITECTURES),
        *choice_problems("data.style", config.data.style, STYLES),
    ]
    if unknown:
        raise UserError("\n".join(unknown))
    check(config)
    if problem := next(architecture_conflicts(config.model), None):
        raise UserError(problem)


def check_final(config: Config) -> None:
    """Checks a config after its defaults are adapted, which may have changed its style and raised its limits."""
    check(config)
    if problems := list(budget_conflicts(config)):
        raise UserError("\n".join(problems))
    check_style(config.objective.name, config.data)
    tokens = max_sample_tokens(config)
    if (
        config.train.micro_tokens is not None
        and config.train.micro_tokens < tokens
        and not has_soft_micro_tokens(config)
    ):
        raise UserError(f"train.micro_tokens must be at least {tokens} for the longest sample under this objective.")
