"""Times rank 0's planning of a save of PLATO-XL on 256 ranks. It needs no GPU, no other rank and no data."""

import math
import pickle
import time

import torch

from megaplato.model.spec import ModelSpec
from megaplato.objectives import objective_of
from megaplato.parallel.layers import Placements, collect_placements
from megaplato.parallel.shards import Shard, shards_of_run
from megaplato.storage.tensors import KINDS, Shards, index_of, plan_file
from megaplato.text.tokenizers.lossless import DEFAULT_SIZE
from megaplato.training.compose import compose_runs

RANKS = 256


def shards_of(parameters: Placements, rank: int, shard: int) -> Shards:
    """Returns a rank's shards. Each parameter is split over the first `shard` ranks, and replicas save nothing."""
    shards: dict[tuple[str, str], Shard] = {}
    if rank >= shard:
        return shards
    for tensors in parameters.values():
        width = math.ceil(sum(math.prod(placement.size) for placement in tensors.values()) / shard)
        for name, piece in shards_of_run(torch.empty(width, device="meta"), rank * width, tensors):
            shards |= {(name, kind): piece for kind in KINDS}
    return shards


def time_save_planning() -> None:
    """Times rank 0's own plan, the unpickling of every rank's, and the index. The network's time is left out."""
    config = compose_runs(["+experiment=plato_xl"]).whole
    spec = ModelSpec.of(config.model, config.data.sample_layout, DEFAULT_SIZE, config.objective)
    with torch.device("meta"):
        parameters = collect_placements(objective_of(spec).network())
    for shard in 8, RANKS:
        own = shards_of(parameters, 0, shard)
        others = [pickle.dumps(plan_file(shards_of(parameters, rank, shard))) for rank in range(1, RANKS)]
        started = time.perf_counter()
        plans = [pickle.loads(message) for message in (pickle.dumps(plan_file(own)), *others)]
        index = index_of(plans)
        seconds = time.perf_counter() - started
        pieces = sum(len(plan.pieces) for plan in plans)
        files = sum(plan.length > 0 for plan in plans)
        print(
            f"Planning a save of PLATO-XL on {RANKS} ranks, shard {shard}: {seconds:.3f} s, {pieces:,} pieces in "
            f"{files} files, an index of {len(index):,} bytes",
            flush=True,
        )
