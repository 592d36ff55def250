"""What a job meets on a cluster, with stand-ins for GPUs, NCCL and shared file systems."""

import errno
import os
import shutil
import socket
import stat
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megaplato import folders
from megaplato.data.corpus import Corpus
from megaplato.engine import job
from megaplato.errors import UserError
from megaplato.storage.run_folder import RunFolder

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")


def test_an_old_driver_is_refused(monkeypatch):
    """NVML counts the GPUs under any driver. Only starting CUDA shows that it is too old."""
    monkeypatch.setattr("deepspeed.get_accelerator", lambda: mock.Mock(device_name=lambda: "cuda"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError("The driver is too old")))
    with pytest.raises(UserError, match=r"DS_ACCELERATOR=cpu.*\nThe driver is too old"):
        job.local_device()


@pytest.mark.parametrize(
    "error",
    [
        dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77, remote process exited or there was a network error"),
        dist.DistBackendError("ncclSystemError: socketProgress: Connection closed by remote peer n2<5000>"),
        dist.DistBackendError("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"),
        dist.DistNetworkError("Broken pipe"),
        dist.DistStoreError("wait timeout after 600000ms, keys: /0"),
    ],
    ids=str,
)
def test_a_lost_peer_is_explained_and_the_librarys_words_are_kept(error):
    wrapper = RuntimeError("[Stage 1] failed to run forward")
    wrapper.__cause__ = error
    for raised in error, wrapper:
        with pytest.raises(UserError, match="Rank 3 lost touch") as caught, job._explained_failures(3, 600):
            raise raised
        assert str(error) in str(caught.value)


def test_other_errors_of_nccl_pass_unchanged():
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"), job._explained_failures(3, 600):
        raise dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77, invalid usage. Duplicate GPU detected")


def test_a_failure_to_meet_is_not_called_a_lost_peer(monkeypatch, tmp_path):
    monkeypatch.setattr("deepspeed.init_distributed", mock.Mock(side_effect=dist.DistNetworkError("EADDRINUSE")))
    with pytest.raises(UserError, match=r"MASTER_PORT is free\.\nEADDRINUSE"):
        job._meet(0, 2, timedelta(seconds=5), str(tmp_path))


def report_tritons_cache(monkeypatch, rank):
    from triton import knobs

    def report(_):
        folder = Path(knobs.cache.dir)
        os.write(1, f"cache {stat.filemode(folder.stat().st_mode)} {folder}\n".encode())
        sys.exit(0)

    for name in "TRITON_CACHE_DIR", "TRITON_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(job, "_share_cores", report)


@on_linux
def test_each_rank_compiles_into_a_folder_of_its_own(new_run):
    output = new_run().train(ranks=2, patch=report_tritons_cache).output
    folders = {line.split(maxsplit=2)[2] for line in output.splitlines() if line.startswith("cache drwx------")}
    assert len(folders) == 2 and not any(Path(folder).exists() for folder in folders), output


@on_linux
@pytest.mark.parametrize("chosen", [{"TRITON_CACHE_DIR": "mine"}, {"TRITON_HOME": "mine"}])
def test_the_users_choice_of_cache_stands(chosen):
    with mock.patch.dict(os.environ, chosen, clear=True), job._private_triton_cache():
        assert os.environ == chosen


@on_linux
def test_no_cache_goes_where_libraries_cannot_be_loaded(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: mock.Mock(f_flag=os.ST_NOEXEC))
    with mock.patch.dict(os.environ, clear=True), job._private_triton_cache():
        assert "TRITON_CACHE_DIR" not in os.environ


@pytest.fixture
def without_flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))


def test_without_flock_another_node_resumes_after_a_crash(without_flock, monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "_LEASE_SECONDS", 0.2)
    with RunFolder(tmp_path / "run").claimed() as first_id:
        crashed = shutil.copytree(tmp_path / "run", tmp_path / "crashed")
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    with RunFolder(crashed).claimed() as second_id:
        assert second_id == first_id


def test_without_flock_a_second_live_job_is_refused(without_flock, monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "_WAIT_SECONDS", 0.1)
    with RunFolder(tmp_path).claimed():
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with pytest.raises(UserError, match="Another job is training"), RunFolder(tmp_path).claimed():
            pass


def test_a_corpus_is_found_though_nfs_remembers_it_as_missing(corpus_path, monkeypatch):
    opened = mock.Mock(wraps=os.scandir)
    is_dir = Path.is_dir

    def is_dir_on_nfs(path):
        is_stale = path == corpus_path and mock.call(path.parent) not in opened.call_args_list
        return is_dir(path) and not is_stale

    monkeypatch.setattr(os, "scandir", opened)
    monkeypatch.setattr(Path, "is_dir", is_dir_on_nfs)
    assert len(Corpus(corpus_path).replies["train"])
