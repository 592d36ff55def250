"""Counts the multiply-adds of the network's matmuls.

MFU, the pipeline's split and ZeRO's buffer sizes all come from these formulas.
"""

from megaplato.data.batch import Pass
from megaplato.model.spec import ModelSpec

# A multiply-add is two operations, and the backward pass has two matmuls for each one of the forward pass.
TRAINING_FLOPS_PER_MULTIPLY_ADD = 2 * 3


def layer_cost(spec: ModelSpec, tokens: float, queries: float, visible_pairs: int = 0) -> float:
    """Returns the multiply-adds of one forward pass through one block.

    The block makes keys and values for all `tokens`, and does the rest of its work for `queries` of them.
    `visible_pairs` counts the pairs of a query and a key that the mask allows.
    """
    keys_and_values = 2 * spec.hidden * spec.key_width * tokens
    queries_and_outputs = 2 * spec.hidden * spec.query_width * queries
    feed_forward = spec.hidden * (spec.inner_width + spec.ffn) * queries
    attention = 2 * spec.query_width * visible_pairs
    return keys_and_values + queries_and_outputs + feed_forward + attention


def layer_weights(spec: ModelSpec) -> int:
    """Returns the number of a block's matrix weights that are active for each token."""
    if spec.wrapped:
        return int(spec.structure.token_cost / spec.layers)
    return int(layer_cost(spec, tokens=1, queries=1))


def head_cost(spec: ModelSpec, tokens: float) -> float:
    """Returns the multiply-adds of the logits of `tokens` tokens, scaled by `trained_share`."""
    transform = spec.hidden**2 if spec.traits.head_transform else 0
    return trained_share(spec) * (transform + spec.hidden * spec.vocab_size) * tokens


def trained_share(spec: ModelSpec) -> float:
    """Returns the fraction of training's matmuls that this model needs.

    A frozen matrix has no gradient of its own, and so needs two of the three. Adapters are not counted.
    """
    return 2 / 3 if spec.lora.rank else 1


def pass_cost(spec: ModelSpec, inputs: Pass) -> float:
    """Returns the multiply-adds of one forward pass through all layers.

    The last layer has queries only for the output tokens. Frozen matrices are scaled by `trained_share`.
    """
    if spec.wrapped:  # whose last layer is like the others. Each is counted as attention with no window
        attention = spec.layers * 2 * spec.query_width * inputs.packing.visible_pairs
        return trained_share(spec) * spec.structure.token_cost * inputs.num_tokens + attention
    whole = layer_cost(spec, inputs.num_tokens, inputs.num_tokens, inputs.packing.visible_pairs)
    last = layer_cost(spec, inputs.num_tokens, len(inputs.output_tokens), inputs.output_packing.visible_pairs)
    return (spec.layers - 1) * whole + last
