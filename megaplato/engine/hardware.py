"""Choices that depend on the device: the precision, which kernels run, and how memory is read."""

import logging
import resource
import sys
from collections.abc import Sequence

import torch

from megaplato.config import Config
from megaplato.engine.apex import Apex, check_apex, import_apex
from megaplato.engine.job import Job
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import DTYPES
from megaplato.model.wrapped.equivalence import AttentionKind
from megaplato.objectives.objective import Backends
from megaplato_kernels.attention.check import check_fused as check_fused_attention
from megaplato_kernels.attention.fused import head_sizes
from megaplato_kernels.attention.scoring import PLAIN
from megaplato_kernels.backends import Backend
from megaplato_kernels.bow.check import check_fused as check_fused_bow
from megaplato_kernels.linear import has_bf16_matmul
from megaplato_kernels.pointwise.check import check_fused as check_fused_pointwise
from megaplato_kernels.vector import kernels

log = logging.getLogger(__name__)

APEX_DEVICE = "cuda"


def choose_dtype(precision: str, device: torch.device, job: Job | None = None) -> torch.dtype:
    """Returns the dtype for train.precision. `auto` is the fastest that the device has, or all CPUs of a `job`."""
    if device.type == "cpu":
        if precision == "fp16":
            raise UserError("train.precision=fp16 needs a GPU. On a CPU, leave it out.")
        has_bf16 = job.cpus_have_bf16 if job else has_bf16_matmul()
        return DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float32)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use train.precision=fp16.")
    return DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float16)


def widen_if_overflowing(dtype: torch.dtype, spec: ModelSpec, precision: str) -> torch.dtype:
    """Returns `dtype`, or float32 in place of fp16 if the model's equivalence check has shown that it overflows."""
    if dtype != torch.float16 or not spec.wrapped or spec.wrapped.fits_fp16:
        return dtype
    if precision == "fp16":
        raise UserError("This model's hidden states overflow fp16. Leave out train.precision.")
    log.warning("This model's hidden states overflow fp16, and this GPU has no bf16, so it computes in fp32.")
    return torch.float32


def choose_backends(
    config: Config, spec: ModelSpec, tp: int, job: Job, dtype: torch.dtype, attentions: Sequence[AttentionKind] = ()
) -> Backends:
    """Returns the backend of each kind of kernel. On a GPU, each is first compared with its reference.

    `attentions` are the kinds of attention that a wrapped model used in its equivalence check.
    """
    device = job.device
    if device.type == "cpu":
        # A plain and a fused block differ in their collectives and dropout masks, so all ranks must choose alike.
        all_have_kernels = all(job.ranks.each(lambda: kernels("pointwise", dtype) is not None))
        return Backends("cpu", "cpu", "cpu" if all_have_kernels else "batched")

    def check_attention() -> str | None:
        if torch.cuda.get_device_capability(device) < (8, 0):
            return "they use tensor cores only from compute capability 8.0"
        own = AttentionKind(spec.heads // tp, spec.kv_heads // tp, spec.head_size, PLAIN)
        faults = (
            check_fused_attention(device, heads, size, dtype, config.model.dropout, heads // kv_heads, scoring)
            for heads, kv_heads, size, scoring in (attentions if spec.wrapped else [own])
            if size in head_sizes(dtype) or not spec.wrapped  # a layer with other heads falls back by itself
        )
        return next(filter(None, faults), None)

    def check_pointwise() -> str | None:
        return check_fused_pointwise(
            device, spec.hidden, spec.traits.activation, dtype, config.model.dropout, spec.head_size
        )

    attention = _backend("attention", job.ranks.each(check_attention))
    pointwise: Backend = "batched" if spec.wrapped else _backend("pointwise", job.ranks.each(check_pointwise))
    bow = _backend("loss and BOW", job.ranks.each(lambda: check_fused_bow(device, spec.vocab_size, dtype, tp)))
    return Backends(attention, bow, pointwise)


def choose_apex(job: Job, dtype: torch.dtype) -> Apex | None:
    """Returns apex if it works on every rank, and otherwise None."""
    if job.device.type != APEX_DEVICE:
        return None
    if fault := next(filter(None, job.ranks.each(lambda: check_apex(job.device, dtype))), None):
        log.info("Using torch's fused AdamW and LayerNorm, and not apex's, because %s.", fault)
        return None
    log.info("Using apex's FusedAdam and, outside the blocks, its FusedLayerNorm.")
    return import_apex()


def _backend(name: str, faults: list[str | None]) -> Backend:
    if fault := next(filter(None, faults), None):
        log.warning("The fused %s kernels are off, because %s. Using PyTorch's own operators.", name, fault)
        return "batched"
    log.info("The fused %s kernels match their reference, and are on.", name)
    return "fused"


def peak_memory(device: torch.device) -> int:
    """Returns the peak memory in bytes, since the process began or since `reset_peak_memory`."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory(device: torch.device) -> None:
    """Resets a GPU's peak, for another run in the same process. A CPU's peak is the process's, and stays."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
