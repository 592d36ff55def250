"""Work that all ranks of a job do together. In a process that is alone, it is plain function calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch.distributed as dist

from megaplato.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Runs functions across all the ranks of a job, and shares their results or errors.

    `each`, `first` and `own` are collective: every rank must call them, in the same order. The results of the first two
    must be picklable.
    """

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def connect(cls, timeout: timedelta) -> Self:
        """Connects all ranks of the job in a process group of their own. Every rank must call it at the same point.

        They talk over gloo. Objects sent over NCCL would leave buffers to every peer on the GPU.
        """
        size = dist.get_world_size()
        return cls(dist.get_rank(), size, dist.new_group(backend="gloo", timeout=timeout) if size > 1 else None)

    def disconnect(self) -> None:
        """Closes the connections, of which each rank has one to every other."""
        if self.group is not None:
            dist.destroy_process_group(self.group)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and gives each the list of all the results, in the order of the ranks.

        If it raises a UserError or an OSError on any rank, every rank raises that error, so that none is left waiting.
        """
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = [outcome] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, outcome, group=self.group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives every rank its result or its error."""
        result: Any = self.each(lambda: work() if self.is_first else None)[0]
        return result

    def own(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank and shares any error, as `each` does, but returns only this rank's result."""
        results = []
        self.each(lambda: results.append(work()))
        return results[0]

    def share(self, items: Sequence[T]) -> list[T]:
        """Returns this rank's share of `items`, which all ranks have.

        If the items are few, they go to ranks that are far apart, and so to many nodes.
        """
        stride = max(1, self.size // max(1, len(items)))
        return [item for index, item in enumerate(items) if index * stride % self.size == self.rank]


ALONE = Ranks()
