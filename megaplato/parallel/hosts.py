"""The machines that a job's ranks run on, and how a message names ranks."""

import os
import socket
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Self


class Host(NamedTuple):
    name: str
    node: str | None = None  # Slurm's name for it

    @classmethod
    def here(cls) -> Self:
        return cls(socket.gethostname(), os.environ.get("SLURMD_NODENAME"))

    def __str__(self) -> str:
        return self.name if self.node in (None, self.name) else f"{self.name} (node {self.node})"


def named(ranks: Iterable[int], hosts: Sequence[Host] = (), *, capital: bool = True) -> str:
    """Returns a phrase such as "Ranks 0-3, 6 on ada and rank 9 on bob". Without `hosts`, it names none."""
    phrases = []
    for host, own in groupby(sorted(ranks), lambda rank: hosts[rank] if hosts else None):
        runs = [[rank for _, rank in run] for _, run in groupby(enumerate(own), lambda pair: pair[1] - pair[0])]
        numbers = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        phrases.append(f"{'rank' if numbers.isdigit() else 'ranks'} {numbers}" + (f" on {host}" if host else ""))
    phrase = " and ".join(phrases)
    return "R" + phrase[1:] if capital else phrase
