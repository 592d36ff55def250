"""Choices that depend on the device: the precision, how attention is computed, and how memory is read."""

import logging
import resource
import sys

import torch

from megaplato.config import Config
from megaplato.engine.settings import DTYPES
from megaplato.errors import UserError
from megaplato.model.spec import ModelSpec
from megaplato_kernels.attention import Backend
from megaplato_kernels.attention.check import fused_fault

log = logging.getLogger(__name__)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        if precision == "fp16":
            raise UserError("train.precision=fp16 needs a GPU. On a CPU, use fp32.")
        return DTYPES.get(precision, torch.float32)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use train.precision=fp16.")
    return DTYPES.get(precision, torch.bfloat16 if has_bf16 else torch.float16)


def choose_attention(config: Config, spec: ModelSpec, tp: int, device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cpu":
        return "cpu"
    if fault := fused_fault(device, spec.heads // tp, spec.head_size, dtype, config.model.dropout):
        log.warning("The fused attention kernels are off, because %s. Using the slower batched PyTorch path.", fault)
        return "batched"
    return "fused"


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process began."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
