"""The settings that `finetune` uses in place of an experiment. The command line overrides them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from megaplato.config import Config, LoraConfig, dotted
from megaplato.storage.run_folder import RunFolder
from megaplato.training.experiments import ConfigFiles, Experiment
from megaplato.training.overrides import Overrides, escaped
from megaplato.training.precedence import resolve_config

_RECIPE = {
    "init.inherit": ["architecture", "data", "objective"],
    "train.schedule": "linear",
    "train.warmup_share": None,  # fitting.py chooses the warm-up itself
    "train.clip": 1,
    "train.weight_decay": 0,
    "valid.at_start": True,
    "valid.patience": 3,
    "valid.replies": 0,
    "checkpoint.final": "best",
    "checkpoint.keep": 1,
}


def finetune_config(
    start: Path, run: RunFolder, lora: LoraConfig, given: Overrides, saved: dict[str, Any], *, on_cpu: bool
) -> Config:
    """Returns a fine-tune's config, before its system prompt, replay and hyperparameters are chosen for the corpus.

    `given` has the keys on the command line, and `saved` those of the run if it has begun.
    """
    recipe = _RECIPE | dict(dotted({"lora": asdict(lora)}))
    settings = {
        **{key: saved.get(key, value) for key, value in recipe.items()},  # a run that has begun keeps its own
        "train.micro_tokens": None,  # these three depend on the machine, so they are chosen again on each resume
        "train.recompute": None,
        "checkpoint.background": not on_cpu,
        "init.path": str(start),
        "data.path": str(run.corpus),
        "run.dir": str(run.path),
    }
    return resolve_config(ConfigFiles(), Experiment(size=[], keys=[escaped(settings)]), [given])
