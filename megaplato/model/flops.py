"""The arithmetic that a training step needs."""

from megaplato.data.batch import Batch, Pass
from megaplato.model.spec import ModelSpec
from megaplato_kernels.attention.packing import Packing

_FORWARD_AND_BACKWARD = 2 * 3  # a multiplication and an addition; and two gradients for each product


def training_flops(spec: ModelSpec, batch: Batch) -> int:
    """Of the matrix products, on real tokens only. Recomputation is not counted, as is usual for MFU."""
    rows = len(batch.targets.ids) + len(batch.targets) * spec.objective.has_latent  # a BOW row for each sample
    head = spec.hidden * (spec.vocab_size + spec.hidden * spec.traits.head_transform)
    return _FORWARD_AND_BACKWARD * (sum(_layers(spec, part) for part in batch.passes) + rows * head)


def _layers(spec: ModelSpec, part: Pass) -> int:
    def layer(packing: Packing, queries: int) -> int:
        linears = 2 * spec.hidden * part.tokens + 2 * (spec.hidden + spec.ffn) * queries
        return spec.hidden * (linears + 2 * _visible_pairs(packing))

    return (spec.layers - 1) * layer(part.packing, part.tokens) + layer(part.read_packing, len(part.read_rows))


def _visible_pairs(packing: Packing) -> int:
    pairs = 0
    for span in packing.spans:
        causal = min(span.queries, span.keys - span.prefix)  # the last rows, each of which sees one key more
        pairs += (span.queries - causal) * span.prefix + causal * span.keys - causal * (causal - 1) // 2
    return pairs
