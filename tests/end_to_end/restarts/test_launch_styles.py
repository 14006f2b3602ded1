"""The Wrapper under torchrun, mp.spawn and Slurm's variables, alone, twice and switched off."""

import os
import subprocess
import sys

from tests.support.jobs import processes_of
from tests.support.ports import free_port
from tests.support.scripts import script
from tests.support.waiting import until
from tests.support.zygote import ROOT


def test_ten_restarts_under_torchrun_with_rank_0_late_and_a_rank_that_parks(tmp_path, home):
    fault = """
        if at.place == "start" and at.rank == 0:
            time.sleep(0.1)
        if at.iteration < 10 and at.is_(at.iteration % 2, at.iteration, step=at.iteration % 3):
            raise ValueError
        if at.is_(1, 10):
            raise inprocess.exception.RestartAbort("this rank has had enough")
    """
    (tmp_path / "train.py").write_text(script(fault))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert '{"result": [11, 0, 1], "me": 0}' in ran.stdout
    assert '{"result": null, "me": 1}' in ran.stdout
    until(lambda: not processes_of(home))


def test_mp_spawn_needs_rank_and_world_size_and_then_restarts(start_job):
    job = start_job(
        """
        import os, torch
        from nvres import inprocess
        from tests.support import rig
        from tests.support.jobs import say

        def fault(at):
            if at.is_(1):
                raise ValueError

        def worker(rank):
            try:
                inprocess.Wrapper()(print)()
            except ValueError as error:
                say(error=str(error))
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            rig.run(fault)

        if __name__ == "__main__":
            for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
                del os.environ[name]
            torch.multiprocessing.spawn(worker, nprocs=2)
        """,
        ranks=1,
    )
    assert job.wait() == [0]
    assert ["RANK and WORLD_SIZE" in facts["error"] for facts in job.said("error")] == [True] * 2
    assert sorted(facts["result"] for facts in job.said("result")) == [[1, 0, 2], [1, 1, 2]]


def test_it_can_be_called_again_and_leaves_nothing_behind(start_job):
    job = start_job(
        f"""
        import logging, signal, sys, threading, nvres
        import torch.distributed as dist
        from nvres import inprocess
        from tests.support.jobs import say

        def traces():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            logs = logging.root.handlers + logging.getLogger("nvres").handlers
            return [thread.name for thread in threading.enumerate()], handlers, logs, sys.excepthook

        @inprocess.Wrapper(store_kwargs={{"port": {free_port()}}})
        def train(handle: "inprocess.CallWrapper | None" = None):
            dist.init_process_group("gloo")
            if handle.iteration == 0 and dist.get_rank() == 1:
                raise ValueError
            dist.barrier()
            nvres.shutdown()
            return handle.iteration

        before = traces()
        iterations = [train(), train()]
        say(left=repr(traces()) if traces() != before else None)
        nvres.init()
        say(iterations=iterations + [train(), train()])
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            train()
        except ValueError as error:
            say(error=str(error))
        """,
        ranks=2,
    )
    assert job.wait() == [0, 0]
    assert [facts["left"] for facts in job.said("left")] == [None, None]
    assert [facts["iterations"] for facts in job.said("iterations")] == [[1] * 4] * 2
    assert ["exists already" in facts["error"] for facts in job.said("error")] == [True] * 2


def test_switched_off_it_just_calls_the_function(start_job, home):
    fault = """
        with at.handle.atomic(), at.handle.disable_hang_protection():
            at.handle.ping()
        if at.is_(0):
            raise ValueError("not caught")
    """
    job = start_job(script(fault), ranks=1, env={"NVRES_DISABLE": "1"})
    assert job.wait() == [1]
    assert "ValueError: not caught" in job.output
    assert not home.exists()
