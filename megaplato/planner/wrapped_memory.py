"""The terms of a memory estimate that only a wrapped model has, in bytes. memory.py adds them up."""

import torch

from megaplato.model.wrapped.quantising import BYTES_PER_ELEMENT
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.activations import SavedActivations
from megaplato.planner.workload import Workload
from megaplato_kernels.attention.blocks import MAX_SAVED_WEIGHTS

_SIDE_COPIES = 4  # of a linear layer's output or its gradient, while PEFT adds the adapter's output
_LOGIT_COPIES = 3  # in float32, without trees: the log-probabilities, their gradient and that of the logits


def base_bytes(work: Workload, shard: int = 1) -> float:
    """Returns the bytes of the frozen LoRA base on one rank, if it is sharded over `shard` ranks."""
    return work.spec.structure.base_bytes(work.spec.lora.base, work.stored_width, work.dtype.itemsize) / shard


def expanded_bytes(work: Workload, layout: ParallelLayout) -> float:
    """Returns the bytes of the base that are briefly gathered or dequantised: one matrix, or one layer's experts."""
    width = work.dtype.itemsize
    is_quantised = work.spec.lora.base in BYTES_PER_ELEMENT
    copies = 0.0 if layout.held else work.base_width  # as it is gathered
    if is_quantised:  # to bf16, and then to the compute dtype
        copies += 2 + (0 if work.dtype == torch.bfloat16 else width)
    elif work.base_width < width:
        copies += width
    experts = work.layer_experts * width if copies else 0
    embedding = 0 if layout.held else max(work.spec.structure.sizes.values()) * width
    return max(copies * max(work.matrix_sizes) + experts, embedding)


def starting_bytes(work: Workload, layout: ParallelLayout, state: float) -> float:
    """Returns how far the equivalence check, or loading the base, peaks above the bytes of the training `state`."""
    stored = work.stored_width
    # The equivalence check runs before any state exists. It upcasts one matrix at a time, but keeps a layer's experts.
    equivalence_check = (stored + 4) * max(work.matrix_sizes) + 2 * 4 * work.layer_experts - state
    if not (work.spec.lora.rank and work.device == "cpu"):
        return equivalence_check
    # A tensor's file is mapped while it is copied. The adapters have no gradients or moments yet.
    largest = max(work.spec.structure.sizes.values())
    copies = stored + (work.dtype.itemsize if stored != work.dtype.itemsize else 0)
    return max(equivalence_check, base_bytes(work, 1 if layout.held else layout.shard) + copies * largest - state)


def activation_bytes(work: Workload, layout: ParallelLayout, tokens: int) -> float:
    """Returns the activation bytes of a micro-batch. For a model that takes trees, this excludes the logits."""
    spec, width = work.spec, work.dtype.itemsize
    *layers, outside = (_token_bytes(work, each, tokens) for each in work.saved_activations)
    checkpointed, others = layers[: layout.recomputed], layers[layout.recomputed :]
    saved = outside + len(checkpointed) * spec.hidden * width + sum(others)
    widest = max(max(each.inputs, each.outputs) for each in work.spec.structure.linears.values())
    backward = max(checkpointed, default=0) + _SIDE_COPIES * widest * width
    if work.takes_trees:
        return tokens * (saved + backward)
    # Paths repeat their shared tokens, and are checkpointed only if that more than doubles them. No logits are chunked.
    return tokens * (2 * saved + max(backward, (_LOGIT_COPIES * 4 + width) * spec.vocab_size))


def _token_bytes(work: Workload, saved: SavedActivations, tokens: int) -> float:
    if not work.attends_by_blocks:
        return saved.bytes + saved.attended * work.dtype.itemsize
    return saved.bytes + 4 * (saved.attended + min(saved.heads * work.sample_tokens, MAX_SAVED_WEIGHTS / tokens))
