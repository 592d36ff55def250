"""Splits the layers into pipeline stages of even cost."""

from itertools import accumulate, pairwise

from megaplato.model.cost import head_cost, layer_cost
from megaplato.model.spec import ModelSpec


def response_share(spec: ModelSpec) -> float:
    """Returns an estimate of the fraction of tokens that are output tokens.

    In PLATO's layouts it is 20% in DailyDialog, and more for short contexts. In a thread it may be nearly all of them.
    """
    return 1.0 if spec.style.trains_on_trees else 0.25


def split_layers(spec: ModelSpec, pp: int, chunks: int) -> list[range]:
    """Returns the layers of each of the pp x chunks stages. Stage i runs on pipeline rank i % pp.

    Every stage starts with one layer. Each further layer goes to the cheapest stage of the least loaded rank.
    """
    layer = layer_cost(spec, tokens=1, queries=1)
    counts = [1] * (pp * chunks)
    costs = [layer] * (pp * chunks)
    costs[-1] = layer_cost(spec, tokens=1, queries=response_share(spec)) + head_cost(spec, response_share(spec))
    for _ in range(spec.layers - len(counts)):
        # Ties go to the later stage, which holds fewer micro-batches' activations at once.
        stage = min(range(len(counts)), key=lambda i: (sum(costs[i % pp :: pp]), costs[i], -i))
        counts[stage] += 1
        costs[stage] += layer
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def layers_of_rank(spec: ModelSpec, pp: int, chunks: int, rank: int) -> list[int]:
    """Returns the layers of all stages of one pipeline rank."""
    return [layer for stage in split_layers(spec, pp, chunks)[rank::pp] for layer in stage]
