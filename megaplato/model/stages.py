"""Cuts the layers into pipeline stages of even cost."""

from itertools import accumulate, pairwise

from megaplato.model.spec import ModelSpec

# The share of a dialogue's tokens that are response: 20% in DailyDialog, more where contexts are short.
RESPONSE_SHARE = 0.25


def split_layers(spec: ModelSpec, pp: int, chunks: int) -> list[range]:
    """The layers of each of the pp x chunks stages. Stage i runs on pipeline rank i % pp."""
    layer = spec.hidden * (4 * spec.hidden + 2 * spec.ffn)
    head = RESPONSE_SHARE * spec.hidden * (spec.hidden + spec.vocab_size)
    trimmed = (1 - RESPONSE_SHARE) * (layer - 2 * spec.hidden**2)  # keys and values are still made for every row
    counts, costs = [1] * (pp * chunks), [float(layer)] * (pp * chunks)
    costs[-1] += head - trimmed
    for _ in range(spec.layers - len(counts)):
        # Ties go to the later stage, which holds fewer micro-batches' activations at once.
        stage = min(range(len(counts)), key=lambda i: (sum(costs[i % pp :: pp]), costs[i], -i))
        counts[stage] += 1
        costs[stage] += layer
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
