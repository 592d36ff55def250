"""Patches for `jobs.Job`: each runs inside every rank, to watch it or to plant a fault."""

import json
import os
import re
import signal
import time
import weakref
from functools import cache

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jobs import wait_until
from megaplato.data.sample_set import SampleSet
from megaplato.engine.engine import Engine
from megaplato.engine.watchdog.reports import is_saving
from megaplato.training.trainer import Trainer


def after(monkeypatch, owner, name, action):
    """Calls `action` with the same arguments after each call of a method."""
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        result = original(*args, **kwargs)
        action(*args, **kwargs)
        return result

    monkeypatch.setattr(owner, name, wrapped)


def all_of(patches, monkeypatch, rank):
    for patch in patches:
        patch(monkeypatch, rank)


def report_gathered_share(monkeypatch, rank):
    """Prints the largest share of the rank's weights that was in memory whole, at any of ZeRO-3's fetches.

    It watches the memory itself, which a view or a saved tensor would keep alive after ZeRO has let it go.
    """
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    parameters, storages, shares = [], weakref.WeakSet(), []
    after(monkeypatch, Engine, "__init__", lambda engine, *_: parameters.extend(engine.model.parameters()))

    def look(*_, **__):
        storages.update(p.untyped_storage() for p in parameters)
        shares.append(sum(map(len, storages)) / sum(p.ds_numel * p.itemsize for p in parameters))

    after(monkeypatch, PartitionedParameterCoordinator, "fetch_sub_module", look)
    after(monkeypatch, Trainer, "run", lambda _: os.write(1, f"gathered {max(shares):.3f}\n".encode()))


def gathered_shares(run):
    return [float(share) for share in re.findall(r"gathered (\d\S+)", run.output)]


class _Collectives(TorchDispatchMode):
    """Counts what reaches torch's dispatcher, whichever Python function it came through."""

    def __init__(self, axes):
        super().__init__()
        self.axes = axes
        self.totals = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            kinds = {"allreduce_": "all_reduce", "_allgather_base_": "all_gather", "recv_": "receive"}
            name = operator.overloadpacket.__name__
            kind = kinds.get(name, name.strip("_").removesuffix("_base"))
            group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
            whole = max(each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor))
            if group.size() > 1:
                key = f"{self.axes.get(group, 'world')} {kind}"
                count, size = self.totals.get(key, (0, 0))
                self.totals[key] = count + 1, size + whole
        return operator(*args, **kwargs or {})


def report_collectives(monkeypatch, rank):
    """After each step, rank 0 prints its fetches, and the count and bytes of its collectives by group and kind."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    train, fetches = Engine.train, []
    after(monkeypatch, PartitionedParameterCoordinator, "fetch_sub_module", lambda *_, **__: fetches.append(1))

    def counted(engine, step, *rest):
        fetches.clear()
        with _Collectives(engine.grid.axes()) as counter:
            update = train(engine, step, *rest)
        found = {"micro_batches": len(step.batches), "fetches": len(fetches), "collectives": counter.totals}
        os.write(1, f"counted {json.dumps(found)}\n".encode())
        return update

    if rank == 0:
        monkeypatch.setattr(Engine, "train", counted)


def counted_steps(run):
    return [json.loads(found) for found in re.findall(r"counted (.*)", run.output)]


def check_copies_agree(monkeypatch, rank):
    """After each step, whatever two ranks both hold must be equal bit for bit."""

    def check(engine, *_):
        shards = engine.shards(with_replicas=True).items()
        mine = {(key, shard.placement, shard.start): shard.values.numpy().tobytes() for key, shard in shards}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        shared = [(key, other) for i, other in enumerate(everyone) if i != rank for key in mine.keys() & other.keys()]
        assert shared and not [key[0] for key, other in shared if mine[key] != other[key]]

    after(monkeypatch, Engine, "train", check)


def watch_first_layer(monkeypatch, hook):
    """Calls `hook(step, output)` after each forward pass of the rank's first layer."""
    run = Trainer.run

    def watched(trainer):
        layer = next(iter(trainer.engine.model.blocks.values()))
        with layer.register_forward_hook(lambda _layer, _inputs, output: hook(trainer.progress.step, output)):
            return run(trainer)

    monkeypatch.setattr(Trainer, "run", watched)


def poison_gradient(steps, monkeypatch, rank):
    """On the last rank alone, one gradient is NaN in the given steps."""

    def poison(step, output):
        if step in steps and output.requires_grad and rank == dist.get_world_size() - 1:
            output.register_hook(lambda gradient: gradient * torch.nan)

    watch_first_layer(monkeypatch, poison)


def signal_last_rank(number, step, monkeypatch, rank):
    def send(trainer, _):
        if trainer.progress.step == step and rank == dist.get_world_size() - 1:
            os.kill(os.getpid(), number)

    after(monkeypatch, Trainer, "_train", send)


def stop_after_step_4(monkeypatch, rank):
    signal_last_rank(signal.SIGTERM, 4, monkeypatch, rank)


def allow_fp16(monkeypatch, rank):
    """A CPU can compute in fp16, slowly. That is enough to test loss scaling."""
    import deepspeed

    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True)
    monkeypatch.setattr("megaplato.training.run.choose_dtype", lambda *_: torch.float16)


def poison_samples(positions, monkeypatch, rank):
    """In the training samples at these positions, the vocabulary's last token takes the place of all others."""
    samples = SampleSet.samples

    def poisoned(chosen):
        rare = chosen.corpus.tokenizer.size - 1
        return [
            sample._replace(tokens=[rare] * len(sample.tokens))
            if chosen.split == "train" and at in positions
            else sample
            for sample, at in zip(samples(chosen), chosen.positions.tolist(), strict=True)
        ]

    monkeypatch.setattr(SampleSet, "samples", poisoned)


def corrupt_update(position, monkeypatch, rank):
    """The update of the step that has this position multiplies all weights by 4."""

    def corrupt(engine, step, *_):
        if step.samples.positions[0] <= position < step.position:
            for (_, kind), shard in engine.shards(with_replicas=True).items():
                shard.values.mul_(4 if kind == "weight" else 1)
            engine.restore(engine.counters())

    after(monkeypatch, Engine, "train", corrupt)


def flip_a_bit(culprit, step, name, monkeypatch, rank):
    """After a step, one rank's last bit of the first number that it has of a weight changes."""

    def flip(trainer, _):
        if rank == culprit and trainer.progress.step == step:
            trainer.engine.shards(with_replicas=True)[name, "weight"].values[:1].view(torch.int32).bitwise_xor_(1)

    after(monkeypatch, Trainer, "_train", flip)


def in_mid_step(culprit, step, action, monkeypatch, rank):
    """One rank calls `action` inside a step's forward pass, once any save has ended and it has reported that."""

    @cache
    def act_once():
        wait_until(lambda: not is_saving())
        time.sleep(2)
        action()

    watch_first_layer(monkeypatch, lambda now, _: act_once() if (now, rank) == (step, culprit) else None)


def signal_self(number):
    os.kill(os.getpid(), number)
