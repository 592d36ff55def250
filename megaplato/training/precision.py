"""Records the precision that a run computes in, and keeps it on a resume."""

import logging

import torch

from megaplato.config import Config
from megaplato.storage.checkpoint import CheckpointState, RunProgress

log = logging.getLogger(__name__)


def resumed_dtype(fastest: torch.dtype, saved: CheckpointState, config: Config, device: torch.device) -> torch.dtype:
    """Returns a resumed run's dtype. One that began in fp32 stays so on a CPU by default, to keep its result."""
    began_in = saved.progress.facts.get("precisions", ["float32"])[0]  # version 0.2.0 recorded none
    is_kept = device.type == "cpu" and config.train.precision == "auto" and began_in == "float32"
    if is_kept and fastest != torch.float32:
        log.info("The run keeps to fp32. On this CPU, train.precision=bf16 is faster.")
    return torch.float32 if is_kept else fastest


def note_precision(progress: RunProgress, precision: str) -> None:
    """Records the precision in use. A checkpoint is always float32, so a run can resume in another precision."""
    used = progress.facts.setdefault("precisions", [])
    if used and used[-1] != precision:
        log.info("The run has computed in %s so far, and goes on in %s.", used[-1], precision)
    if used[-1:] != [precision]:
        used.append(precision)
