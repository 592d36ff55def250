"""The shipped script on real Slurm: three nodes, each a host of its own."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from network import BRIDGE, HOSTS

from fixtures import ROOT
from jobs import Run, assert_close, assert_identical, wait_until
from wrapped_models import save_wrapped, wrapped_run

pytestmark = pytest.mark.slurm

BIN = Path(sys.executable).parent
STEPS = 24
XL = "+experiment=plato_xl", "parallel.tp=1", "parallel.pp=2", "model.ffn=64", "model.dropout=0.1"
XL += f"train.steps={STEPS}", f"valid.every={STEPS}", f"checkpoint.every={STEPS}"
CONFIG = """
ClusterName=local
SlurmctldHost=localhost({1})
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=10
KillWait=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/controller.log
SlurmdLogFile={0}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=8000 Gres=gpu:2
NodeName=n[1-3] NodeAddr={2}
PartitionName=low Nodes=n[1-3] Default=YES State=UP
"""
# Slurm wants a device for each GPU. Nothing opens these.
GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"


class Slurm:
    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment | {"SLURM_CONF": str(folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}
        self.environment["PATH"] = f"{BIN}:{os.environ['PATH']}"

    def __call__(self, *command, **variables):
        options = {"env": self.environment | variables, "cwd": self.folder, "timeout": 60, "text": True}
        return subprocess.run([*map(str, command)], stdout=subprocess.PIPE, **options).stdout.strip()

    def submit(self, *overrides, options=("--nodes=2", "--gpus-per-node=2"), **variables):
        return self("sbatch", "--parsable", *options, ROOT / "launchers/pretrain.sbatch", *overrides, **variables)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def end_of(self, job):
        # A requeued job waits out cred_expire. Don't hurry it: a node refuses a job in the second that it was killed.
        wait_until(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"), 240, 0.5)
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, network):
    slurm = Slurm(folder := tmp_path_factory.mktemp("slurm"), network.environment)
    (folder / "slurm.conf").write_text(CONFIG.format(folder, BRIDGE, ",".join(HOSTS.values())))
    (folder / "gres.conf").write_text(GPUS)
    slurm("mungekey", "--create", "--keyfile", folder / "munge.key")
    files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
    munge = ["munged", "--foreground", "--force", *(f"--{name}={folder}/munge.{end}" for name, end in files.items())]
    with ExitStack() as daemons:
        for command in munge, ["slurmctld", "-D", "-c"], *([*network.on(name), "slurmd", "-D"] for name in HOSTS):
            daemon = daemons.enter_context(subprocess.Popen(command, env=slurm.environment, stderr=subprocess.DEVNULL))
            daemons.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%D %t") == "3 idle", 60, 0.5)
        yield slurm
        slurm("scancel", "--user=root", "--signal=KILL", "--full")


@pytest.fixture(scope="module")
def uninterrupted(new_run):
    return new_run().train(*XL, ranks=4)


def test_a_signalled_job_requeues_and_ends_as_if_uninterrupted(slurm, corpus_path, uninterrupted):
    run = Run(corpus_path, slurm.folder / """a run; $(touch x) 'b' "c" *""")
    job = slurm.submit(*run.arguments, *XL, "wandb.mode=offline")
    wait_until(lambda: run.logged_steps() >= 2 or "rror" in slurm.log(job))
    slurm("scancel", "--signal=USR1", job)
    assert slurm.end_of(job) == ("COMPLETED", 1), slurm.log(job)
    assert "tp1 x pp2 x dp2, ZeRO-3" in slurm.log(job) and "Resuming after step" in slurm.log(job)
    assert_identical(run, uninterrupted)
    ids = [path.name.rpartition("-")[2] for path in run.folder.glob("wandb/offline-run-*")]
    assert ids == [json.loads((run.folder / "run.json").read_text())["id"]] * 2 and not (slurm.folder / "x").exists()


def test_lora_on_a_sharded_base_follows_one_process(slurm, tmp_path):
    source, settings = save_wrapped("gemma3", tmp_path / "hf", noise=0.03), ("lora.rank=4", "lora.base=nf4")
    expected, run = wrapped_run(source, tmp_path).train(*settings), wrapped_run(source, tmp_path)
    job = slurm.submit(*run.arguments, *settings, "parallel.shard=2")
    assert slurm.end_of(job) == ("COMPLETED", 0) and "dp4, ZeRO-3, shard 2" in slurm.log(job), slurm.log(job)
    assert_close(run, expected)


@pytest.mark.timeout(600)
def test_a_node_with_a_frozen_rank_is_named_and_avoided(slurm, new_run):
    """The rank freezes before any save, and would freeze again on that node."""
    settings = "parallel.pp=2", "checkpoint.every=99", "valid.every=99", "parallel.timeout=30"
    expected, run = new_run().train(*settings, ranks=2), new_run()
    faulty = f"{sys.executable} {Path(__file__).with_name('faulty.py')}"
    variables = {"MEGAPLATO_CONTAINER": faulty, "MEGAPLATO_SRUN_OPTIONS": "--wait=5", "FAULT": "rank 1 freezes on n2"}
    job = slurm.submit(*run.arguments, *settings, options=["--nodes=2", "--ntasks-per-node=1"], **variables)
    assert slurm.end_of(job) == ("COMPLETED", 1) and slurm.field(job, "NodeList") == "n[1,3]", slurm.log(job)
    assert "Rank 1 on n2 fell silent while training step 3" in slurm.log(job) and "will avoid n2" in slurm.log(job)
    assert_identical(run, expected)


@pytest.fixture
def stand_in(slurm, tmp_path):
    """Submits the script with a shell script as its container, to try its decisions without starting Python."""

    def submit(body, *options, **variables):
        (tmp_path / "task").write_text(body)
        return slurm.submit(options=options or ["--nodes=1"], MEGAPLATO_CONTAINER=f"bash {tmp_path}/task", **variables)

    return submit


WAITS = (
    "trap 'sleep 1; echo 1 >$MEGAPLATO_SAVED_FILE; echo done; exit 75' TERM; echo started; while :; do sleep 0.1; done"
)


@pytest.mark.parametrize(
    ("options", "tasks"),
    [("--ntasks-per-node=3", 6), ("--gpus=2", 2), ("--gres=gpu:2", 4), ("--ntasks=2 --gpus-per-task=1", 2)],
)
def test_a_failure_is_told_once_and_not_requeued(slurm, stand_in, options, tasks):
    body = 'echo "task $RANK$SLURM_PTY_PORT runs $*"; echo "error: no corpus"; exit 1'
    job = stand_in(body, "--nodes=2", *options.split(), RANK="0", SLURM_PTY_PORT="1")
    assert slurm.end_of(job) == ("FAILED", 0) and slurm.log(job).count("task  runs megaplato train") == tasks
    assert slurm.log(job).count("error: no corpus") == 1


@pytest.mark.parametrize("options", ["--gpus=4", "--ntasks=4 --gpus-per-task=1", "--gpus-per-node=2"])
def test_each_task_sees_all_gpus_of_its_node(slurm, stand_in, options):
    """CUDA shows them all if its variable is not set."""
    job = stand_in('echo "task $SLURM_LOCALID sees ${CUDA_VISIBLE_DEVICES-0,1}"', "--nodes=2", *options.split())
    assert slurm.end_of(job) == ("COMPLETED", 0)
    assert sorted(re.findall(r"task (\d) sees 0,1", slurm.log(job))) == ["0", "0", "1", "1"], slurm.log(job)


def test_the_other_ranks_do_not_wait_long_for_a_dead_one(slurm, stand_in):
    body = "((SLURM_PROCID)) || exit 1; sleep 200"
    job = stand_in(body, "--nodes=2", MEGAPLATO_SRUN_OPTIONS="--verbose")
    try:
        wait_until(lambda: "Terminating job in 120s" in slurm.log(job), 60, 0.1)
    finally:
        slurm("scancel", job)


def test_a_crash_is_retried_only_while_the_run_gets_further(slurm, stand_in):
    assert slurm.end_of(stand_in("((SLURM_RESTART_COUNT)) || echo 5 >$MEGAPLATO_SAVED_FILE; exit 1")) == ("FAILED", 1)
    assert slurm.end_of(stand_in('echo "Saved step 5."; exit 1')) == ("FAILED", 0), "the log's words mean nothing"


def test_a_job_that_never_gets_to_a_step_gives_up(slurm, stand_in):
    job = stand_in("exit 75")
    assert slurm.end_of(job) == ("FAILED", 2) and "more --time" in slurm.log(job)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, stand_in):
    job = stand_in(WAITS)
    wait_until(lambda: "started" in slurm.log(job))
    slurm("scancel", job)
    assert slurm.end_of(job) == ("CANCELLED", 0) and "done" in slurm.log(job) and "Requeuing" not in slurm.log(job)


def test_pre_emption_requeues_but_not_for_ever(slurm, stand_in):
    """With a grace time, Slurm sends SIGTERM to the tasks of a job that is still running."""
    job = stand_in(f"((SLURM_RESTART_COUNT)) && exit 75; {WAITS}", MEGAPLATO_MAX_REQUEUES="1")
    wait_until(lambda: "started" in slurm.log(job))
    slurm("scancel", "--signal=TERM", job)
    assert slurm.end_of(job) == ("FAILED", 1) and "reached MEGAPLATO_MAX_REQUEUES" in slurm.log(job)


def test_a_fault_is_retried_a_few_times_and_only_nodes_that_can_be_spared_are_avoided(slurm, stand_in):
    job = stand_in(
        'printf "retry\\navoid $SLURMD_NODENAME\\n" >>$MEGAPLATO_FAULT_FILE; exit 1', "--nodes=1", "--exclude=n1"
    )
    assert slurm.end_of(job) == ("FAILED", 3) and slurm.field(job, "ExcNodeList") == "n1,n2", slurm.log(job)
    assert "cannot avoid n3" in slurm.log(job) and "Four attempts in a row" in slurm.log(job)
    assert not [*slurm.folder.glob(f".megaplato-*-{job}*")]


def test_a_run_that_has_diverged_is_not_requeued_though_it_has_saved(slurm, stand_in):
    job = stand_in("echo 5 >$MEGAPLATO_SAVED_FILE; echo diverged >$MEGAPLATO_FAULT_FILE; exit 1")
    assert slurm.end_of(job) == ("FAILED", 0) and "has diverged" in slurm.log(job)
