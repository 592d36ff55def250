"""Puts a model on the CPU, on a GPU or, by layer, on several."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megaplato.config import GB, SampleLayout
from megaplato.errors import UserError
from megaplato.model.backbone import Backbone
from megaplato.model.spec import ModelSpec
from megaplato.model.weights import Shapes, StoredModel, dtype_named
from megaplato.objectives import objective_of
from megaplato.objectives.building import build_network, build_wrapped
from megaplato.objectives.objective import Backends, Objective
from megaplato.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_SHARE_FOR_WEIGHTS = 0.85  # of a GPU's free memory. The rest is for the cache and activations


class Loaded(NamedTuple):
    """A model that is ready to run."""

    model: Backbone
    tokenizer: Tokenizer

    @property
    def spec(self) -> ModelSpec:
        return self.model.spec

    @property
    def layout(self) -> SampleLayout:
        """The layout in which it reads. In a chat template that has all of the model's context."""
        return self.spec.reading_layout

    @property
    def objective(self) -> Objective:
        # The fused kernels run only where training has checked them.
        return objective_of(self.spec, Backends("batched", "batched") if self.model.device.type == "cuda" else None)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def load(stored: StoredModel, device: str | None, dtype: str | None) -> Loaded:
    """By default on a GPU in half precision, or else on the CPU in float32."""
    devices = _devices(device or default_device())
    is_cpu = devices[0].type == "cpu"
    dtype = dtype or ("fp32" if is_cpu else "bf16" if torch.cuda.is_bf16_supported(False) else "fp16")
    if stored.spec.wrapped:
        return Loaded(build_wrapped(stored, devices[0], dtype_named(dtype)).requires_grad_(False), stored.tokenizer)
    itemsize = dtype_named(dtype).itemsize
    # Asking a GPU for its free memory takes some of it, so the others are left alone if the first will do.
    free: list[float] = [math.inf if is_cpu else torch.cuda.mem_get_info(devices[0])[0]]
    if sum(_sizes(stored.shapes, itemsize).values()) > _SHARE_FOR_WEIGHTS * free[0]:
        free = [torch.cuda.mem_get_info(each)[0] for each in devices]
    cards = cards_of_layers(stored.spec, itemsize, free)
    if len(set(cards)) > 1:
        log.info("The model is spread over %d GPUs.", len(set(cards)))
    home = devices[free.index(max(free))]
    return Loaded(build_across(stored, home, [devices[card] for card in cards], dtype_named(dtype)), stored.tokenizer)


def _sizes(shapes: Shapes, itemsize: int) -> dict[str, int]:
    """The bytes of each tensor. Only the blocks take `itemsize` for a number; the rest are float32."""
    return {name: math.prod(shape) * (itemsize if name.startswith("blocks.") else 4) for name, shape in shapes.items()}


def _devices(name: str) -> list[torch.device]:
    if name == "cpu":
        return [torch.device("cpu")]
    visible = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not (chosen := [device for device in visible if name in ("cuda", str(device))]):
        raise UserError(f"There is no device {name}. torch sees: {', '.join(['cpu', *map(str, visible)])}.")
    return chosen


def cards_of_layers(spec: ModelSpec, itemsize: int, free: Sequence[float]) -> list[int]:
    """The card of each block, given each card's `free` bytes.

    The emptiest card takes the tables and heads, and all blocks if it can. Otherwise all cards share, by their room.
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
        card = rooms.index(max(rooms))
        counts[card] += 1
        rooms[card] -= layer
    if min(rooms) < 0:
        raise UserError(
            f"The model's {total / GB:.1f} GB of weights, with room to work, do not fit in the "
            f"{sum(free) / GB:.1f} GB free on {len(free)} GPU(s). Use more GPUs, half precision, or --device cpu."
        )
    return [card for card, count in enumerate(counts) for _ in range(count)]


def build_across(
    stored: StoredModel, home: torch.device, layers: Sequence[torch.device], dtype: torch.dtype
) -> Backbone:
    """Puts each block on its device of `layers`, in `dtype`, with hooks that move its inputs there.

    The tables and heads stay on `home` in float32: GPT-2's logits are near -60, where bf16 moves in steps of 0.25.
    """

    def place(name: str, tensor: Tensor) -> Tensor:
        if name.startswith("blocks."):
            return tensor.to(layers[int(name.split(".")[1])], dtype)
        return tensor.to(home, torch.float32)

    model = build_network(stored, place).requires_grad_(False)
    for block, device in zip(model.blocks.values(), layers, strict=True):
        block.register_forward_pre_hook(partial(_move_inputs, device, dtype), with_kwargs=True)
    last_block = model.blocks[str(len(layers) - 1)]
    last_block.register_forward_hook(lambda _block, _inputs, output: output.to(home, torch.float32))
    return model


def _move_inputs(device: torch.device, dtype: torch.dtype, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    moved = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in kwargs.items()}
    return (args[0].to(device, dtype),), moved
