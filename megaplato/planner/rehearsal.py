"""Implements `plan --rehearse`: it counts what one rank of the real engine does in a step, and estimates the time."""

import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from megaplato.config import GB, Config
from megaplato.data.mixture import Mixture, stored_folders
from megaplato.engine.rehearsal.events import Collective, Event, HostWork, Kernel, Recording, Sync
from megaplato.errors import UserError
from megaplato.parallel.grid import ParallelLayout
from megaplato.planner.measuring import measure_samples
from megaplato.planner.replay import kind_of, replay
from megaplato.planner.speed import Cluster, bubble
from megaplato.planner.workload import Workload

_FORWARD, _BACKWARD = "attention.forward", "attention.backward_keys"
_PLACEHOLDER_MESSAGES = 10_000
_PLACEHOLDER_VOCABULARY = 2000


@contextmanager
def _corpus(config: Config) -> Iterator[Mixture]:
    """Yields the run's corpus if it exists, or else some of the built-in chats, since only sample lengths matter."""
    if stored_folders(config.data.path):
        yield Mixture.open(config.data.path)
        return
    from megaplato.ingest.chitchat import read_chitchat
    from megaplato.ingest.preparing.prepare import prepare

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "corpus")
        prepare({"train": islice(read_chitchat(), _PLACEHOLDER_MESSAGES)}, folder, _PLACEHOLDER_VOCABULARY)
        yield Mixture.open(str(folder))


def rehearse(work: Workload, layout: ParallelLayout, cluster: Cluster) -> dict[str, Any]:
    """Returns the "rehearsal" part of `plan --rehearse --json`. The process must not have used DeepSpeed yet."""
    if work.spec.wrapped:
        raise UserError("A model that transformers builds, as under LoRA, cannot be rehearsed. Leave out --rehearse.")
    os.environ["DS_ACCELERATOR"] = "cpu"  # so that the rehearsal uses no GPU
    from megaplato.engine.rehearsal.step import record_step

    with _corpus(work.config) as corpus:
        samples = measure_samples(work.config, corpus)
        if not samples.size("train"):
            raise UserError(
                f"There is no sample to rehearse objective.name={work.config.objective.name} on. Give a data.path "
                "that it can train on, or leave out --rehearse."
            )
        recording = record_step(work.config, work.spec, layout, work.dtype, samples, cluster.per_node)

    seconds = replay(recording.events, cluster.gpu)
    # One rank's events do not show how long it waits for the others to fill and drain a pipeline.
    seconds["bubble"] = bubble(work, layout) * replay(recording.events[recording.micro_batches], cluster.gpu)["step"]
    step_seconds = seconds.pop("step") + seconds["bubble"]
    return {
        "corpus": "data.path" if stored_folders(work.config.data.path) else "built-in chats",
        **_counts(recording),
        "step_seconds": round(step_seconds, 4),
        "mfu": round(recording.flops / step_seconds / cluster.gpu.peak, 4),
        "seconds": {kind: round(value, 4) for kind, value in seconds.items()},
    }


def _counts(recording: Recording) -> dict[str, Any]:
    events, inside = recording.events, recording.events[recording.micro_batches]
    collectives = [event for event in events if isinstance(event, Collective) and event.ranks > 1]
    copied = sum(event.size for event in inside if isinstance(event, Kernel) and kind_of(event) == "copies")
    syncs = sum(isinstance(event, Sync) for event in inside)
    return {
        "micro_batches": recording.micro_batch_count,
        "tokens": recording.tokens,
        "peak_memory_gb": round(recording.peak_bytes / GB, 2),
        "collectives": _by_group(collectives),
        "between_nodes_gb": round(sum(each.size for each in collectives if each.in_node < each.ranks) / GB, 3),
        "operators": dict(Counter(kind_of(event) for event in events if isinstance(event, Kernel))),
        "fetches": events.count(HostWork("fetch")),
        "copied_bytes_a_parameter": round(copied / recording.parameters / recording.micro_batch_count, 2),
        "syncs": {"in_micro_batches": syncs, "in_the_update": sum(isinstance(event, Sync) for event in events) - syncs},
        "a_layer": {
            "fetches": _a_layer(inside, lambda span: span.count(HostWork("fetch"))),
            "pointwise": _a_layer(inside, _pointwise_kernels),
            "python_calls": _a_layer(recording.counted_calls, _python_calls),
        },
    }


def _by_group(collectives: Sequence[Collective]) -> list[dict[str, Any]]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for each in collectives:
        first = {"group": each.group, "kind": each.kind, "ranks": each.ranks, "in_node": each.in_node}
        row = rows.setdefault((each.group, each.kind), first | {"count": 0, "bytes": 0})
        row["count"] += 1
        row["bytes"] += each.size
    return sorted(rows.values(), key=lambda row: -row["bytes"])


def _pointwise_kernels(span: Sequence[Event]) -> int:
    return sum(isinstance(event, Kernel) and kind_of(event) == "pointwise" for event in span[1:])


def _python_calls(span: Sequence[Any]) -> int:
    return span[-1].calls - span[0].calls


def _a_layer(events: Sequence[Event], measure: Callable[[Sequence[Event]], int]) -> int | None:
    """Applies `measure` to a typical layer's forward and backward pass. Returns None if the rank has too few layers.

    Each layer launches attention once in each direction. So the events from one such launch to the next of its kind,
    both included, amount to one layer.
    """
    total = 0
    # Spans that cross from one pass to another are dropped: any with an embedding, and forward ones with a backward.
    for name, foreign in (_FORWARD, ("embedding", _BACKWARD)), (_BACKWARD, ("embedding",)):
        launches = [at for at, event in enumerate(events) if _is_launch(event, [name])]
        spans = [events[start : stop + 1] for start, stop in pairwise(launches)]
        spans = [span for span in spans if not any(_is_launch(event, foreign) for event in span)]
        if not spans:
            return None
        total += statistics.median_low(map(measure, spans))
    return total


def _is_launch(event: Event, names: Sequence[str]) -> bool:
    return isinstance(event, Kernel) and event.name in names
