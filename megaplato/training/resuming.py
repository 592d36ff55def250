"""What a run must have in common with the checkpoint that it resumes."""

import json
import logging
import math
from dataclasses import asdict, replace
from fractions import Fraction

from megaplato.config import Config, changes, dotted
from megaplato.data.layouts import style_of
from megaplato.data.mixture import Mixture
from megaplato.data.threads.index import stored_size
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.storage.checkpoint import CheckpointState, RunProgress, SpikeState
from megaplato.storage.metrics_file import MetricsFile
from megaplato.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_DECISIVE_KEYS = (
    *("train.batch_tokens", "train.lr", "train.schedule", "train.warmup", "train.weight_decay", "train.adam_eps"),
    *("train.clip", "model.dropout", "model.init_std", "curriculum.", "seed"),
)


def check_resumable(
    saved: CheckpointState, config: Config, spec: ModelSpec, corpus: Mixture, origin: str | None
) -> None:
    """Refuses another corpus or model, and logs the other keys that changed. `origin` is init.path's digest today."""
    old_keys, new_keys = saved.spec.as_keys(), spec.as_keys()
    problems = changes(old_keys, new_keys)
    if saved.corpus != corpus.fingerprint:
        was = f"{saved.config['data']['path']} with the fingerprint {saved.corpus}"
        problems.insert(0, f"its corpus was {was} and is now {corpus.name} with {corpus.fingerprint}")
    was_from = saved.config["init"]["path"]
    has_other_origin = origin != saved.progress.origin
    if config.init.path not in (None, was_from) and (has_other_origin or origin is None):
        problems.append(f"it started from {was_from or 'fresh weights'}, and init.path is now {config.init.path}")
    if problems:
        overrides = [_override(key, value) for key, value in old_keys.items() if value != new_keys[key]]
        undo = f"Undo that (to get its model back, set {' '.join(overrides)})" if overrides else "Undo that"
        raise UserError(
            f"The run in {config.run.dir} cannot be resumed: {'; '.join(problems)}. {undo}, or choose another run.dir."
        )
    for change in _changes(saved, config):
        log.info("Changed since the checkpoint: %s.", change)
    if (saved.config["seed"], saved.config["curriculum"]) != (config.seed, asdict(config.curriculum)):
        log.warning("A new seed or curriculum changes the order in mid-epoch, so some samples repeat and others wait.")
    if saved.config["valid"]["samples"] != config.valid.samples and saved.progress.best_step:
        log.warning("With another valid.samples, the losses do not compare with the best one so far.")
    if origin and has_other_origin:
        log.warning(
            "%s has changed since %s started from it, which has no effect on that run. To start from the new weights, "
            "move the run's folder away.",
            config.init.path,
            config.run.dir,
        )


def resumed_progress(saved: CheckpointState, config: Config, corpus: Mixture, folder: RunFolder) -> RunProgress:
    """Returns the saved progress. If the epoch now has another number of samples, the position is rescaled."""
    progress, size = saved.progress, corpus.size("train")
    if progress.epoch_size == size or (progress.epoch_size is None and not style_of(config.data).is_templated):
        return replace(progress, epoch_size=size)
    if progress.epoch_size:
        epochs = Fraction(progress.position, progress.epoch_size)
    else:
        epochs = _epochs_of_version_2(progress, config, corpus, folder)
    progress = replace(progress, position=math.ceil(epochs * size), epoch_size=size)
    has_stalled = progress.best_step and progress.step - progress.best_step >= (
        (config.valid.patience or math.inf) * config.valid.every
    )
    if not has_stalled and (progress.step < config.train.steps if config.train.steps else epochs < config.train.epochs):
        log.info(
            "This release splits the threads differently. The run goes on %.2f epoch(s) in, in a new order.", epochs
        )
        progress.best_step = progress.best_loss = None  # other replies are validated, so the losses do not compare
    return progress


def _epochs_of_version_2(progress: RunProgress, config: Config, corpus: Mixture, folder: RunFolder) -> Fraction:
    """Returns the epochs done by a version 2 checkpoint, which lacks its epoch size, from its index or its metrics."""
    sizes = [stored_size(each, config.data.sample_layout) for each in corpus.corpora]
    if None not in sizes:
        return Fraction(progress.position, sum(filter(None, sizes)))
    records = MetricsFile(folder.metrics).records() if folder.metrics.exists() else ()
    logged = [each for each in records if "train/epoch" in each and each.get("train/tokens")]
    if nearest := min(logged, key=lambda each: abs(each["step"] - progress.step), default=None):
        return Fraction(nearest["train/epoch"] * (progress.tokens / nearest["train/tokens"]))
    return Fraction(progress.position, corpus.size("train"))  # most threads are one sample, in either release


def spikes_to_resume(saved: CheckpointState, config: Config, progress: RunProgress) -> SpikeState:
    """Returns the spike detector's state for a resumed run.

    A run that was not looking for spikes counts as healthy. If the dropout or curriculum has changed, the recent losses
    are no longer comparable, and are dropped unless a spike is in progress.
    """
    if not (config.spikes.skip and saved.config.get("spikes", {}).get("skip")):
        return SpikeState(healthy=[progress.step, progress.position], first_saved=progress.step)
    spikes = replace(progress.spikes, first_saved=progress.spikes.first_saved or progress.step)
    has_other_loss = any(change.startswith(("model.dropout", "curriculum.")) for change in _changes(saved, config))
    return replace(spikes, losses=[], norms=[]) if has_other_loss and not spikes.strikes else spikes


def _changes(saved: CheckpointState, config: Config) -> list[str]:
    """Returns a phrase for each key that has changed, except keys that were added to megaplato since the save."""
    old, new = dict(dotted(saved.config)), dict(dotted(asdict(config)))
    return changes(old, new, [key for key in old | new if key in old or key.startswith("parallel.deepspeed.")])


def unmet_settings(saved: CheckpointState, config: Config, has_stalled: bool) -> list[str]:
    """Returns the changed settings that would have given a finished run other weights.

    A new length counts only after early stopping. Otherwise it is a shorter one, which is how users end a run.
    """
    keys = (*_DECISIVE_KEYS, "train.steps", "train.epochs") if has_stalled else _DECISIVE_KEYS
    return [change for change in _changes(saved, config) if change.startswith(keys)]


def _override(key: str, value: object) -> str:
    """Returns the argument that a user would type to set this value."""
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
