"""Work that all ranks of a job do together. In a process that is alone, it is plain function calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from megaplato.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """All the ranks of a job, as one of them sees them.

    `each` and `first` are collective: every rank must call them, in the same order. Their results must be picklable.
    """

    rank: int = 0
    size: int = 1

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
            dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        result: Any = self.each(lambda: work() if self.is_first else None)[0]
        return result


ALONE = Ranks()
