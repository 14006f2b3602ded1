"""Real ranks, the collector that they start, and the real dashboard: see the slow rank, restart."""

from nvres_tui.live_jobs import pick_job, survey
from nvres_tui.sources.live import LiveSource, operator_name
from tests.support.dashboard import viewing

SCRIPT = """
import os, time
from pathlib import Path

import torch
import torch.distributed as dist

import nvres
from nvres import inprocess
from tests.support.jobs import say

checkpoint = Path(f"checkpoint{os.environ['RANK']}")


@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    dist.init_process_group("gloo")
    step = torch.tensor(int(checkpoint.read_text()) if checkpoint.exists() else 0)
    dist.all_reduce(step, dist.ReduceOp.MIN)
    say(began=call.iteration, step=int(step), pid=os.getpid())
    done = torch.zeros(1)
    while not done:
        with nvres.section("forward"):
            time.sleep(0.3 if dist.get_rank() == 2 else 0.05)
        with nvres.section("sync", kind="wait"):
            done = torch.tensor([float(Path("done").exists())])
            dist.all_reduce(done)
        step += 1
        nvres.step(number=int(step), loss=1 / int(step))
        with call.atomic():
            checkpoint.write_text(str(int(step)))
    dist.destroy_process_group()


train()
"""


async def test_the_slow_rank_is_shown_and_r_then_y_restarts_the_job(start_job):
    job = start_job(SCRIPT, env={"NVRES_JOB": "llama"})
    job.until(lambda: len(job.said("began")) == 4 and survey().jobs)

    async with viewing(LiveSource(pick_job()), (120, 30)) as viewer:
        await viewer.sees("llama RUNNING ranks 4/4", "SLOW")
        await viewer.on_rank(2)
        assert "forward" in viewer.cursor
        await viewer.press("enter", "s")
        await viewer.sees("train.py:", "typical peer")

        await viewer.press("escape", "R")
        await viewer.sees("llama generation 0 · 4 ranks", "Ranks 0-3 will be interrupted")
        await viewer.press("y")
        await viewer.sees("Restarted in the same processes", "generation 1", "Training again")
        await viewer.press("escape")
        await viewer.sees("restarts 1", "resumed", f"asked by {operator_name()}")

        (job.folder / "done").touch()
        await viewer.sees("FINISHED")

    assert job.wait() == [0] * 4
    again = [facts for facts in job.said("began") if facts["began"] == 1]
    assert [facts["pid"] for facts in again] == [rank.pid for rank in job.ranks]
    assert all(facts["step"] > 0 for facts in again)
