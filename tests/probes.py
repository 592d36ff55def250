"""Patches for `jobs.Job`: each runs inside every rank, to watch it or to plant a fault."""

import os
import signal

import torch
import torch.distributed as dist

from megaplato.engine.engine import Engine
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
    """Prints the largest share of the rank's parameters that ZeRO-3 held whole at once."""
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

    parameters, shares = [], [0.0]
    after(monkeypatch, Engine, "__init__", lambda engine, *_: parameters.extend(engine.model.parameters()))

    def look(*_, **__):
        shares.append(sum(p.numel() for p in parameters) / sum(p.ds_numel for p in parameters))

    after(monkeypatch, PartitionedParameterCoordinator, "fetch_sub_module", look)
    after(monkeypatch, Trainer, "run", lambda _: os.write(1, f"gathered {max(shares):.3f}\n".encode()))


def check_copies_agree(monkeypatch, rank):
    """After each step, whatever two ranks both hold must be equal bit for bit."""

    def check(engine, *_):
        shards = engine.shards(copies=True).items()
        mine = {(key, shard.placement, shard.start): shard.values.numpy().tobytes() for key, shard in shards}
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        shared = [(key, other) for i, other in enumerate(everyone) if i != rank for key in mine.keys() & other.keys()]
        assert shared and not [key[0] for key, other in shared if mine[key] != other[key]]

    after(monkeypatch, Engine, "train", check)


def poison_gradient(steps, monkeypatch, rank):
    """On the last rank alone, one gradient is NaN in the given steps."""

    def plant(trainer):
        def poison(gradient):
            return gradient * torch.nan if trainer.progress.step in steps else gradient

        def watch(_module, _inputs, output):
            if output.requires_grad:
                output.register_hook(poison)

        if rank == dist.get_world_size() - 1:
            next(iter(trainer.engine.model.blocks.values())).up.register_forward_hook(watch)
        return run(trainer)

    run = Trainer.run
    monkeypatch.setattr(Trainer, "run", plant)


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
