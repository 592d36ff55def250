"""Loads a model onto the CPU, onto a GPU or, split by layer, onto several. A wrapped model takes one device."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from megaplato.config import GB, SampleLayout
from megaplato.errors import UserError
from megaplato.host import host_memory
from megaplato.model.backbone import Backbone
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Shapes, StoredModel, dtype_named
from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network, build_wrapped, equivalence_checked
from megaplato.objectives.objective import Backends, Objective
from megaplato.storage.bases import frozen_weights
from megaplato.text.tokenizers import Tokenizer
from megaplato_kernels.linear import has_bf16_matmul
from megaplato_kernels.rounding import dithered_bf16
from megaplato_kernels.streaming import can_stream

log = logging.getLogger(__name__)

_SHARE_FOR_WEIGHTS = 0.85  # of a device's free memory. The rest is for the cache and activations
_SHARE_TO_EXPAND = 0.6  # a LoRA base is expanded to the compute dtype, which is faster, if it fits in this share
_LEAST_WIDTH_FOR_BF16 = 256
_CACHE_LINE = 64  # bytes


class LoadedModel(NamedTuple):
    """A model that is on its devices and ready to run, with its tokenizer."""

    model: Backbone
    tokenizer: Tokenizer
    borrowed_layout: SampleLayout | None = None  # another model's, used in order to compare the two

    @property
    def spec(self) -> ModelSpec:
        own = self.model.spec
        return replace(own, sample_layout=self.borrowed_layout) if self.borrowed_layout else own

    @property
    def layout(self) -> SampleLayout:
        """The sample layout for inference. In a chat template, its limit is the model's whole context length."""
        return self.spec.reading_layout

    @property
    def objective(self) -> Objective:
        # The fused kernels run only where training has checked them.
        return objective_of(self.spec, Backends("batched", "batched") if self.model.device.type == "cuda" else None)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def release_memory() -> None:
    """Frees the memory of earlier models. A GPU counts it as taken while reference cycles or torch's cache hold it."""
    gc.collect()
    torch.cuda.empty_cache()


def load(stored: StoredModel, device: str | None, dtype: str | None) -> LoadedModel:
    """Loads a model: by default onto a GPU in half precision, or else onto the CPU in float32.

    On a CPU the matmuls run in bf16 where that is faster. The hidden states stay in float32, since rounding them would
    raise the loss and gain no speed.
    """
    devices = _devices(device or default_device())
    is_cpu = devices[0].type == "cpu"
    if dtype is None and not (is_cpu or torch.cuda.is_bf16_supported(False)):
        stored = equivalence_checked(stored, devices[0])
        dtype = "fp32" if stored.spec.wrapped and not stored.spec.wrapped.fits_fp16 else "fp16"
    bf16_matrices = is_cpu and dtype is None and _gains_from_bf16(stored.spec)
    dtype = dtype or ("fp32" if is_cpu else "bf16")
    if stored.spec.wrapped:
        return LoadedModel(_load_wrapped(stored, devices, dtype_named(dtype), bf16_matrices), stored.tokenizer)
    if bf16_matrices:
        return LoadedModel(_with_bf16_matrices(stored), stored.tokenizer)
    itemsize = dtype_named(dtype).itemsize
    # Asking a GPU for its free memory takes some of it, so the others are left alone if the first will do.
    free: list[float] = [math.inf if is_cpu else torch.cuda.mem_get_info(devices[0])[0]]
    if sum(_sizes(stored.shapes, itemsize).values()) > _SHARE_FOR_WEIGHTS * free[0]:
        free = [torch.cuda.mem_get_info(each)[0] for each in devices]
    gpus = gpus_of_layers(stored.spec, itemsize, free)
    if len(set(gpus)) > 1:
        log.info("The model is spread over %d GPUs.", len(set(gpus)))
    home = devices[free.index(max(free))]
    return LoadedModel(build_across(stored, home, [devices[gpu] for gpu in gpus], dtype_named(dtype)), stored.tokenizer)


def _gains_from_bf16(spec: ModelSpec) -> bool:
    """Returns whether bf16 is faster on this CPU. A tiny model gains little, and may be slower without the kernels."""
    return has_bf16_matmul() and spec.hidden >= _LEAST_WIDTH_FOR_BF16


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a weight. Rounding to bf16 is dithered, since rounding to nearest would undo part of a short fine-tune.

    A memory-mapped tensor is copied if it is not aligned to the CPU's cache lines, which would slow the matmuls.
    """
    if dtype == torch.bfloat16 and tensor.dtype != dtype:
        return dithered_bf16(tensor)
    return tensor.to(dtype, copy=tensor.data_ptr() % _CACHE_LINE != 0)


def _with_bf16_matrices(stored: StoredModel) -> Backbone:
    """Builds a float32 model with bf16 matrices. The output embedding is bf16 only if its logits stay float32."""
    spec = stored.spec
    lm_head = "tokens.weight" if spec.tied_head else "unembedding.weight"

    def place(name: str, tensor: Tensor) -> Tensor:
        is_bf16 = can_stream(torch.bfloat16, spec.hidden) if name == lm_head else name.startswith(("blocks.", "head."))
        return _cast(tensor, torch.bfloat16 if is_bf16 and tensor.ndim == 2 else torch.float32)

    model = build_network(stored, place).requires_grad_(False)
    model.tokens.register_forward_hook(lambda _embedding, _inputs, output: output.float())
    return model


def _load_wrapped(
    stored: StoredModel, devices: list[torch.device], dtype: torch.dtype, bf16_matrices: bool
) -> Backbone:
    """Loads a wrapped model onto the first device if its fastest form fits there, and otherwise onto the emptiest."""
    expanded, compact = _wrapped_sizes(stored, dtype.itemsize)
    free = {devices[0]: _free_bytes(devices[0])}
    if expanded > _SHARE_TO_EXPAND * free[devices[0]]:
        free = {each: _free_bytes(each) for each in devices}
    device = max(free, key=free.__getitem__)
    if compact > _SHARE_FOR_WEIGHTS * free[device]:
        raise UserError(_too_large(stored, compact, device, free[device]))
    expands = expanded <= _SHARE_TO_EXPAND * free[device]
    if stored.spec.lora.base in BYTES_PER_ELEMENT and not expands:
        log.info(
            "The base stays in %s, which is slower, since it would take %.1f GB.", stored.spec.lora.base, expanded / GB
        )
    stored, precise = equivalence_checked(stored, device), stored.spec.structure.precise

    def weights(name: str) -> Tensor:
        tensor = stored.weights(name)
        return _cast(tensor, dtype) if tensor.dtype == torch.float32 and name not in precise else tensor

    bf16_matrices &= expands or not stored.base  # a base that could not be expanded has no room for bf16 matrices
    model = build_wrapped(replace(stored, weights=weights), device, dtype, expands=expands, narrows=bf16_matrices)
    return model.requires_grad_(False).eval()


def _wrapped_sizes(stored: StoredModel, itemsize: int) -> tuple[float, float]:
    """Returns a wrapped model's bytes with any LoRA base expanded to `itemsize`, and with it stored as in training."""
    own = itemsize * sum(map(math.prod, stored.shapes.values()))
    if not stored.base:
        return own, own
    structure = stored.spec.structure
    stored_width = frozen_weights(stored)(min(structure.matrices, key=structure.sizes.__getitem__)).itemsize
    expanded = own + itemsize * sum(structure.sizes.values())
    # One matrix at a time is dequantised: to bf16, and then to the compute dtype.
    scratch = (2 + itemsize) * max(structure.sizes[name] for name in structure.matrices)
    return expanded, min(expanded, own + structure.base_bytes(stored.spec.lora.base, stored_width, itemsize) + scratch)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, host_memory() - psutil.Process().memory_info().rss)


def _too_large(stored: StoredModel, size: float, device: torch.device, free: int) -> str:
    """Returns the message for a model that does not fit. It names only the remedies that would work."""
    remedies, (_, halved) = [], _wrapped_sizes(stored, 2)
    if halved <= _SHARE_FOR_WEIGHTS * free:
        remedies.append("--dtype bf16")
    elif device.type == "cuda" and halved <= _SHARE_FOR_WEIGHTS * _free_bytes(torch.device("cpu")):
        remedies.append("--device cpu --dtype bf16")
    remedies.append(f"a device with {size / _SHARE_FOR_WEIGHTS / GB:.1f} GB free")
    return (
        f"The model's {size / GB:.1f} GB of weights, with room to work, do not fit in the {free / GB:.1f} GB free on "
        f"{device}, and a model that transformers builds is never spread over several. Use {', or '.join(remedies)}."
    )


def _sizes(shapes: Shapes, itemsize: int) -> dict[str, int]:
    """Returns the bytes of each tensor. The blocks take `itemsize` bytes an element, and the rest are float32."""
    return {name: math.prod(shape) * (itemsize if name.startswith("blocks.") else 4) for name, shape in shapes.items()}


def _devices(name: str) -> list[torch.device]:
    if name == "cpu":
        return [torch.device("cpu")]
    visible = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not (chosen := [device for device in visible if name in ("cuda", str(device))]):
        raise UserError(f"There is no device {name}. torch sees: {', '.join(['cpu', *map(str, visible)])}.")
    return chosen


def gpus_of_layers(spec: ModelSpec, itemsize: int, free: Sequence[float]) -> list[int]:
    """Returns the index of each block's GPU, given each GPU's `free` bytes.

    The emptiest GPU takes the embeddings and heads, and all blocks if they fit. Otherwise the blocks are spread over
    the GPUs by their free memory.
    """
    sizes = _sizes(objective_of(spec).parameter_shapes(), itemsize)
    layer = sum(size for name, size in sizes.items() if name.startswith("blocks.0."))
    total = sum(sizes.values())
    home = free.index(max(free))
    rooms = [_SHARE_FOR_WEIGHTS * each for each in free]
    if total <= rooms[home]:
        return [home] * spec.layers
    rooms[home] -= total - layer * spec.layers
    counts = [0] * len(free)
    for _ in range(spec.layers):
        gpu = rooms.index(max(rooms))
        counts[gpu] += 1
        rooms[gpu] -= layer
    if min(rooms) < 0:
        raise UserError(
            f"The model's {total / GB:.1f} GB of weights, with room to work, do not fit in the "
            f"{sum(free) / GB:.1f} GB free on {len(free)} GPU(s). Use more GPUs, half precision, or --device cpu."
        )
    return [gpu for gpu, count in enumerate(counts) for _ in range(count)]


def build_across(
    stored: StoredModel, home: torch.device, layers: Sequence[torch.device], dtype: torch.dtype
) -> Backbone:
    """Puts each block on its device of `layers`, in `dtype`, with hooks that move its inputs there.

    The embeddings and heads stay on `home` in float32: GPT-2's logits are near -60, where bf16 has steps of 0.25.
    """

    def place(name: str, tensor: Tensor) -> Tensor:
        if name.startswith("blocks."):
            return _cast(tensor.to(layers[int(name.split(".")[1])]), dtype)
        return _cast(tensor.to(home), torch.float32)

    model = build_network(stored, place).requires_grad_(False)
    for block, device in zip(model.blocks.values(), layers, strict=True):
        block.register_forward_pre_hook(partial(_move_inputs, device, dtype), with_kwargs=True)
    last_block = model.blocks[str(len(layers) - 1)]
    last_block.register_forward_hook(lambda _block, _inputs, output: output.to(home, torch.float32))
    return model


def _move_inputs(device: torch.device, dtype: torch.dtype, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    moved = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in kwargs.items()}
    return (args[0].to(device, dtype),), moved
