"""Snapshots that are copied from the device while the next step runs."""

import pytest

from tests.gpu.scenarios import script, weights

EACH_STEP = {"NVRES_SNAPSHOT_EVERY": "1"}
FLAGS = ("--nproc-per-node=2", "--max-restarts=2")
PRELUDE = """
from nvres.training.snapshots import copying
from tests.sdk.training.helpers import first_time
"""
ALL_DIE = """
if at.step == 6 and at.place == "{place}" and first_time(at.rank):
    {first}
    os.kill(os.getpid(), signal.SIGKILL)
"""
MEET = "gpu.synchronize(); until(lambda: len(list(Path().glob('once-*'))) == 2, 'the peer')"


def went_on_from(run):
    assert run.wait() == 0
    return {(said["source"], said["step"]) for said in run.said("source")[2:]}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "waiting"])
def test_replicas_outlive_every_rank(nvres_run, undisturbed, fused):
    fault = ALL_DIE.format(place="end", first=MEET)
    run = nvres_run(script(fault, before=PRELUDE, resume={}, fused=fused), *FLAGS, env=EACH_STEP)
    assert went_on_from(run) in ({("memory", 5)}, {("memory", 6)})
    assert weights(run, "finished") == {11: undisturbed(2, fused=fused)[11]}


SLOW_COPY = """
import threading
queue_copies, is_due = copying._queue_copies, threading.Event()

def held_up(pairs):
    if threading.current_thread() is not threading.main_thread() and not Path("once-0").exists():
        is_due.wait(60)
        is_due.clear()
        {then}
    queue_copies(pairs)

copying._queue_copies = held_up
"""


def test_the_copy_runs_beside_the_step_and_the_update_waits_for_it(nvres_run, undisturbed):
    """Each copy begins only once the next step has come to its update."""
    fault = "at.place == 'update' and at.step and is_due.set()" + ALL_DIE.format(
        place="end", first=MEET
    )
    before = PRELUDE + SLOW_COPY.format(then="time.sleep(0.1)")
    run = nvres_run(script(fault, before=before, resume={}, fused=True), *FLAGS, env=EACH_STEP)
    assert went_on_from(run) in ({("memory", 5)}, {("memory", 6)})
    assert weights(run, "finished") == {11: undisturbed(2, fused=True)[11]}


def test_a_write_during_the_copy_spoils_no_snapshot(nvres_run):
    """The first copy comes after such a write. Later ones are waited for at the step's end."""
    writes = """
if at.place == "start":
    at.model[0].weight.data.mul_(0.9)
    gpu.synchronize()
    at.step and is_due.set()
"""
    before = PRELUDE + SLOW_COPY.format(then="copying._queue_copies = queue_copies")
    dies = ALL_DIE.format(place="end", first=MEET)
    runs = []
    for step in (1, 4, 99):
        text = script(writes + dies.replace("== 6", f"== {step}"), before=before, resume={})
        runs.append(nvres_run(text, *FLAGS, env=EACH_STEP))
        runs[-1].wait()
        for path in runs[-1].log.parent.glob("once-*"):
            path.unlink()
    assert went_on_from(runs[0]) == {("fresh", 0)}
    assert went_on_from(runs[1]) in ({("memory", 3)}, {("memory", 4)})
    assert (
        weights(runs[0], "finished") == weights(runs[1], "finished") == weights(runs[2], "finished")
    )


def test_steps_that_were_only_queued_are_in_no_snapshot(nvres_run, undisturbed):
    """Rank 0's device skips the updates that follow its peer's death. Then rank 0 dies too."""
    fault = """
if at(1, 5, "backward"):
    gpu.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    before = (
        PRELUDE
        + """
def die_too():
    first_time("abort") and os.kill(os.getpid(), signal.SIGKILL)

nvres.rank.runtime.get_runtime().before_rerun.append(die_too)
"""
    )
    run = nvres_run(script(fault, before=before, resume={}, fused=True), *FLAGS, env=EACH_STEP)
    assert went_on_from(run) in ({("memory", 4)}, {("memory", 5)})
    assert weights(run, "finished") == {11: undisturbed(2, fused=True)[11]}
