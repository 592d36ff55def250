"""Saving, loading and the final export on many ranks. Threads stand in for the ranks, so no job is started."""

import json
import math
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures import TOKENIZER, random_model
from megaplato.config import SampleLayout
from megaplato.errors import UserError
from megaplato.parallel.layers import Placement
from megaplato.parallel.ranks import ALONE, Ranks
from megaplato.parallel.shards import Shard
from megaplato.storage import model_folder, tensors
from megaplato.storage.checkpoint import (
    CheckpointState,
    RunProgress,
    checkpoint_model,
    find_damage,
    load_shards,
    write_checkpoint,
)
from megaplato.storage.model_folder import read_model, write_model
from megaplato.storage.run_folder import RunFolder
from megaplato.storage.tensors import KINDS, ShardFileContent, index_of, plan_file
from megaplato.training.finishing import write_final_model

MODEL = random_model(TOKENIZER, SampleLayout())
STATE = CheckpointState(MODEL.spec, "corpus", {}, RunProgress(step=1), {})
WHOLES = {(name, kind): MODEL.read(name) + KINDS.index(kind) for name in MODEL.shapes for kind in KINDS}

_this_thread = threading.local()


def on_ranks(size, work):
    """Runs `work(ranks)` as each rank of a job, and gives the results."""
    barrier, messages = threading.Barrier(size, timeout=60), [None] * size

    def all_gather_object(outcomes, outcome, group):
        messages[_this_thread.rank] = pickle.dumps(outcome)
        barrier.wait()
        outcomes[:] = map(pickle.loads, messages)
        barrier.wait()

    def run(rank):
        _this_thread.rank = rank
        return work(Ranks(rank, size))

    with mock.patch("torch.distributed.all_gather_object", all_gather_object), ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.fixture
def opened(monkeypatch):
    """The rank and the file's name, for each time that a file of shards is opened."""
    found, open_ = [], Path.open

    def noting(path, *args, **kwargs):
        if path.suffix == ".bin":
            found.append((getattr(_this_thread, "rank", 0), path.name))
        return open_(path, *args, **kwargs)

    monkeypatch.setattr(Path, "open", noting)
    return found


def save(run, shards_by_rank, folder_of=lambda rank, folder: folder):
    def work(ranks):
        copy = ShardFileContent()
        copy.take(shards_by_rank[ranks.rank])
        run.checkpoints(ranks).add(
            1, lambda folder: write_checkpoint(folder_of(ranks.rank, folder), STATE, copy, TOKENIZER, ranks)
        )

    on_ranks(len(shards_by_rank), work)
    return run.checkpoints().path(1)


def in_stages(count):
    """The model's shards on `count` ranks, each of which has a run of whole tensors."""
    names = sorted(MODEL.shapes)
    stages = [names[len(names) * rank // count : len(names) * (rank + 1) // count] for rank in range(count)]
    return [{key: Shard.of_whole(whole) for key, whole in WHOLES.items() if key[0] in stage} for stage in stages]


@st.composite
def cuts(draw, whole):
    """A placement, a start and the expected values for each shard, with NaN for padding. Any of them may be empty."""

    def runs(length):
        return pairwise([0, *sorted(draw(st.lists(st.integers(0, length), max_size=2))), length])

    shards, dim = [], draw(st.integers(0, whole.ndim - 1))
    for first, last in runs(whole.shape[dim]):
        box = whole.narrow(dim, first, last - first)
        corner = tuple(first if each == dim else 0 for each in range(whole.ndim))
        placement = Placement(tuple(whole.shape), corner, tuple(box.shape), split=True)
        padded = torch.cat([box.flatten(), torch.full([draw(st.integers(0, 4))], math.nan)])
        shards += [(placement, start, padded[start:stop]) for start, stop in runs(len(padded))]
    return shards


@given(st.data(), st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=2), min_size=1, max_size=3))
def test_what_was_saved_under_any_cut_loads_under_any_other(data, shapes):
    """Each kind of each tensor has values of its own. Reads of a few elements at a time cut the boxes further."""
    wholes = [100.0 * (1 + i) + torch.arange(math.prod(shape)).view(shape) for i, shape in enumerate(shapes)]
    saved = [{} for _ in range(9)]
    for name, whole in enumerate(wholes):
        for rank, (placement, start, values) in enumerate(data.draw(cuts(whole))):
            saved[rank] |= {(str(name), kind): Shard(placement, start, values * n) for n, kind in enumerate(KINDS, 1)}
    with tempfile.TemporaryDirectory() as run, mock.patch.object(tensors, "READ_ELEMENTS", 10), mock.patch("os.fsync"):
        folder = save(RunFolder(Path(run)), [shards for shards in saved if shards])
        for name, whole in enumerate(wholes):
            for placement, start, values in data.draw(cuts(whole)):
                loaded = {(str(name), kind): Shard(placement, start, torch.full_like(values, -1)) for kind in KINDS}
                load_shards(folder, loaded)
                for n, shard in enumerate(loaded.values(), 1):
                    assert torch.equal(shard.values, values.nan_to_num(0) * n)


def test_ranks_that_hold_copies_add_no_piece_no_byte_and_no_open(tmp_path, opened):
    first, second = in_stages(2)
    found = []
    for name, shards in ("few", [first, second]), ("many", [{}, first, {}, {}, {}, {}, second, {}]):
        opened.clear()
        folder = save(RunFolder(tmp_path / name), shards)
        pieces = sum(len(entry["pieces"]) for entry in json.loads((folder / "shards.json").read_bytes()).values())
        found.append((pieces, sorted(path.stat().st_size for path in folder.iterdir())))
    assert found[0] == found[1] and sorted(opened) == [(1, "shards-00001.bin"), (6, "shards-00006.bin")]
    assert on_ranks(3, lambda ranks: find_damage(folder, ranks)) == [None] * 3


def test_a_rank_loads_from_only_the_files_that_overlap_its_shards(tmp_path, opened):
    whole = Shard.of_whole(torch.arange(24.0).view(6, 4))
    thirds = [Shard(whole.placement, start, whole.values[start : start + 8]) for start in (0, 8, 16)]
    folder = save(RunFolder(tmp_path), [{("x", kind): third for kind in KINDS} for third in thirds])
    opened.clear()
    load_shards(folder, {("x", kind): Shard(whole.placement, 9, torch.empty(6)) for kind in KINDS})
    assert opened == [(0, "shards-00001.bin")]


@pytest.mark.parametrize(("has_shards", "has_folder"), [(True, False), (False, False), (True, True)])
def test_a_node_that_does_not_share_the_run_folder_is_refused(tmp_path, has_shards, has_folder):
    run, own_disk = RunFolder(tmp_path / "run"), tmp_path / "own"
    if has_folder:
        own_disk.mkdir()
    with pytest.raises(UserError, match="a file system that all nodes share"):
        save(
            run, in_stages(2) if has_shards else [*in_stages(1), {}], lambda rank, folder: own_disk if rank else folder
        )
    assert not any(run.checkpoints().folder.iterdir())


@pytest.mark.parametrize("lengths", [[3], [4, 4]])
def test_shards_that_miss_or_repeat_a_part_of_a_tensor_make_no_index(lengths):
    placement = Shard.of_whole(torch.empty(4)).placement
    with pytest.raises(ValueError, match="do not cover x exactly once"):
        index_of([plan_file({("x", "weight"): Shard(placement, 0, torch.empty(length))}) for length in lengths])


def test_a_model_is_still_read_once_its_checkpoint_is_deleted(tmp_path):
    model = checkpoint_model(save(RunFolder(tmp_path / "run"), in_stages(3)))
    shutil.rmtree(tmp_path / "run")
    assert all(torch.equal(model.read(name), MODEL.read(name)) for name in MODEL.shapes)


def content_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def finished(tmp_path, monkeypatch):
    """A run with a checkpoint in four files, whose model will have many."""
    monkeypatch.setattr(model_folder, "FILE_BYTES", 20_000)
    run = RunFolder(tmp_path / "run")
    save(run, in_stages(4))
    return run


def finish(run, size, phases=()):
    on_ranks(size, lambda ranks: write_final_model(run, list(phases), ranks))


def test_the_ranks_share_the_export_and_write_what_one_process_does(finished, tmp_path, opened):
    finish(finished, 16)
    files, readers = len([*finished.model.glob("*.safetensors")]), {rank for rank, _ in opened}
    assert 4 < files == len(readers) and len(opened) <= files + 3  # a border between two stages costs one more
    write_model(checkpoint_model(finished.checkpoints().path(1)), tmp_path / "alone")
    assert content_of(finished.model) == content_of(tmp_path / "alone")


@pytest.mark.parametrize("changed", [None, min(MODEL.shapes), max(MODEL.shapes), "head.bias"])
def test_a_change_in_any_ranks_share_sets_the_model_aside(finished, changed):
    write_final_model(finished, [], ALONE)
    expected, model = content_of(finished.model), checkpoint_model(finished.checkpoints().path(1))
    write_model(replace(model, weights=lambda name: model.read(name) + (name == changed)), finished.model)
    finish(finished, 3)
    assert content_of(finished.model) == expected and (finished.path / "earlier-model-1").exists() == bool(changed)


def test_the_ranks_put_a_model_together_from_phases(finished, tmp_path):
    write_model(MODEL, finished.phase("generation").model)
    write_model(random_model(TOKENIZER, SampleLayout(), "coherence"), finished.phase("evaluation").model)
    finish(finished, 3, ["generation", "evaluation"])
    generator, evaluator = (read_model(finished.phase(name).model) for name in ("generation", "evaluation"))
    write_model(replace(generator, evaluator=evaluator), tmp_path / "alone")
    assert content_of(finished.model) == content_of(tmp_path / "alone")


def test_an_export_that_fails_on_one_rank_leaves_no_model(finished):
    (finished.checkpoints().path(1) / "shards-00003.bin").write_bytes(bytes(40))

    def error_of(ranks):
        with pytest.raises(OSError, match="cut short") as caught:
            write_final_model(finished, [], ranks)
        return str(caught.value)

    assert len(set(on_ranks(8, error_of))) == 1 and [path.name for path in finished.path.iterdir()] == ["checkpoints"]
