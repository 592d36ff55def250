"""Compares the replicas of each shard of weights and Adam moments across ranks. They must agree bit for bit."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from megaplato.engine.engine import ShardKey
from megaplato.errors import UserError
from megaplato.parallel.hosts import Host, named


class ReplicaMismatchError(UserError):
    """The replicas of a shard differ. Every rank raises it together."""

    def __init__(self, text: str, ranks: list[int]) -> None:
        super().__init__(text)
        self.ranks = ranks  # at least one of these is at fault


def compare_replicas(checksums: Sequence[Mapping[ShardKey, int]], hosts: Sequence[Host], step: int) -> None:
    """Raises a MismatchError if any replicas differ. Both sequences are indexed by rank."""
    holders: dict[ShardKey, dict[int, int]] = defaultdict(dict)
    for rank, own in enumerate(checksums):
        for holding, checksum in own.items():
            holders[holding][rank] = checksum
    differing = {holding: found for holding, found in holders.items() if len({*found.values()}) > 1}
    if not differing:
        return
    # The shard with the most replicas shows best which rank is the outlier.
    holding, found = max(differing.items(), key=lambda item: len(item[1]))
    usual, count = Counter(found.values()).most_common(1)[0]
    what = "tied " * holding.kind.tied + ("weights" if holding.state == "weight" else "optimiser state")
    if count > len(found) / 2:
        ranks = [rank for rank, checksum in found.items() if checksum != usual]
        others = named(found.keys() - ranks, hosts, capital=False)
        difference = f"{named(ranks, hosts)} had other {what} than {others}"
    else:
        ranks = [*found]
        difference = f"{named(ranks, hosts)} did not agree on their {what}"
    raise ReplicaMismatchError(
        f"{difference} at step {step}, so that step is not saved. A GPU or its memory may be faulty. Run the same "
        "command to go on from the newest checkpoint.",
        ranks,
    )
