"""Jobs under a real Slurm, started the way that the docs say."""

import os
import signal
import subprocess

import pytest

from tests.cluster.slurm import Slurm
from tests.launchers import rounds
from tests.sdk.launch.scripts import WRAPPED, stepped
from tests.support.cli import status
from tests.support.commands import JOBS
from tests.support.jobs import processes_of
from tests.support.launchers import Launcher
from tests.support.ports import free_port
from tests.support.zygote import ROOT

WITHOUT_LAUNCHER = """
import os, time
from pathlib import Path
import torch, torch.distributed as dist
import nvres

nvres.watch()
rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer, finish = torch.optim.SGD(model.parameters()), torch.zeros(1)
while not finish:
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
    dist.broadcast(finish.fill_(Path("finish").exists()), 0)
del model
dist.destroy_process_group()
"""
WITH_HANDLERS = """
import os, signal, sys, time
from tests.support.jobs import idle, say

def save(*_):
    say(got="TERM")
    time.sleep(2)
    say(saved=True)
    sys.exit(0)

signal.signal(signal.SIGUSR1, lambda *_: say(got="USR1"))
signal.signal(signal.SIGTERM, save)
say(started=True)
idle()
"""


# Each private Slurm numbers its jobs from 1, and a job's port follows from its number.
pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def slurm():
    cluster = Slurm()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


class Submitted(Launcher):
    """A command whose exit code is the job's."""

    def __init__(self, slurm, folder, script, command, **env):
        (folder / "train.py").write_text(script)
        log = folder / "job.log"
        with log.open("a") as output:
            environment = slurm.environment(TMPDIR=str(folder), **env)
            self._process = subprocess.Popen(
                command, env=environment, cwd=folder, stdout=output, stderr=output
            )
        super().__init__(self._process.pid, log)

    @property
    def code(self):
        return self._process.poll()


def sbatch(slurm, folder, script):
    options = ["--wait", "--nodes=1", "--output=job.log", "--open-mode=append"]
    command = ["sbatch", *options, ROOT / "examples/slurm.sbatch", "train.py"]
    return Submitted(slurm, folder, script, command, WORKERS="2")


def test_srun_python(slurm, tmp_path, home):
    command = ["srun", "--ntasks=2", "--job-name=bare", "python", "train.py"]
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = Submitted(slurm, tmp_path, WITHOUT_LAUNCHER, command, **master)
    job.until(lambda: [bool(rank["step"]) for rank in status().get("ranks", ())] == [True, True])
    assert (status()["job"], status()["world_size"]) == ("bare", 2)
    (tmp_path / "finish").touch()
    assert job.wait() == 0
    job.until(lambda: not processes_of(home))
    assert status()["state"] == "finished"


def test_srun_nvres_run_replaces_a_killed_rank(slurm, tmp_path, home):
    job = sbatch(slurm, tmp_path, WRAPPED)
    before = stepped(job, 0, 2)
    os.kill(before[1]["pid"], signal.SIGKILL)
    assert stepped(job, 1, 2)[0]["pid"] == before[0]["pid"]
    (tmp_path / "finish").touch()
    assert job.wait() == 0
    job.until(lambda: not processes_of(home))
    ended = status()
    assert (ended["job"], ended["state"]) == ("train", "finished")
    assert [restart["how"] for restart in ended["restarts"]] == ["replaced"]


def test_slurms_signals_reach_each_worker_once(slurm, tmp_path, home):
    job = sbatch(slurm, tmp_path, WITH_HANDLERS)
    job.until(lambda: len(job.said("started")) == 2)
    number = slurm.run("squeue", "-h", "-t", "running", "-o", "%i").strip()
    slurm.run("scancel", "--signal=USR1", number)
    job.until(lambda: len(job.said("got")) >= 2)
    slurm.run("scancel", number)
    job.wait()
    job.until(lambda: not processes_of(home))
    assert [facts["got"] for facts in job.said("got")] == ["USR1", "USR1", "TERM", "TERM"]
    assert len(job.said("saved")) == len(job.said("started")) == 2
    assert status()["state"] == "failed" and not status()["restarts"]


def test_nvres_exec_runs_srun_again(slurm, command):
    inside = ("nvres", "exec", "--max-restarts=1", "--", "srun", "python", JOBS / "plain.py")
    env = {"SLURM_CONF": slurm.environment()["SLURM_CONF"]}
    rounds.goes_through_all(command("salloc", "--ntasks=2", "--overcommit", *inside, env=env))
