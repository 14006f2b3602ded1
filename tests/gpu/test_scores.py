"""Scores and figures follow the device, however far the CPU is ahead of it."""

import time
from itertools import pairwise

import pytest
from pytest import approx

from tests.gpu import ON_STAND_IN
from tests.support.cli import status
from tests.support.waiting import until

RANKS = 3
SECONDS = 0.2
"""Of each step's kernel: long beside the CPU's part, even on a busy machine."""
LOOPS = {"plain": {}, "resume": {"resume": True}, "fused resume": {"resume": True, "fused": True}}
FAULTS = {
    "device": ({"kernel": 0.6 * SECONDS}, "slow_rank", "forward"),
    "cpu": ({"outside": 1.6 * SECONDS}, "slow_rank", None),
    "loader": ({"loader": 1.6 * SECONDS}, "slow_input", "data"),
}


@pytest.fixture
def shares_a_card(gpu_count):
    """Kernels then take turns, and a collective that waits takes its turns from the others."""
    return not ON_STAND_IN and gpu_count < RANKS


class Watched:
    """A job, and every status that it was seen in."""

    def __init__(self, start_job, **settings):
        script = f"""
            from tests.gpu.paced_job import in_bursts, run
            run(in_bursts, seconds={SECONDS}, **{settings!r})
        """
        self.job, self.seen = start_job(script, RANKS), []

    def until(self, condition):
        def poll():
            assert all(rank.code is None for rank in self.job.ranks), self.job.output
            time.sleep(0.2)
            if now := status():
                self.seen.append(now)
            return now and condition(now) and now

        return until(poll, lambda: f"a status, after {self.seen[-1:]}", 60)

    def bursts(self):
        return [said for said in self.job.said("finished") if said["process"] == 0]

    def pace(self):
        """Seconds a step, after the first burst."""
        first, *_, last = self.bursts()
        return (last["at"] - first["at"]) / (last["finished"] - first["finished"])

    def findings(self):
        return [finding for each in self.seen for finding in each["findings"]]

    def named(self):
        return {rank for finding in self.findings() for rank in finding["ranks"]}


@pytest.mark.parametrize(
    ("loop", "fault"),
    [(loop, fault) for loop in ("plain", "resume") for fault in FAULTS] + [("fused resume", "cpu")],
)
def test_the_slow_rank_is_named_at_its_true_cost_and_those_that_wait_never_are(
    start_job, shares_a_card, loop, fault
):
    delay, kind, section = FAULTS[fault]
    watched = Watched(start_job, **LOOPS[loop], **delay)

    def found(now):
        return [f for f in now["findings"] if (f["kind"], f["section"]) == (kind, section)]

    now = watched.until(lambda now: found(now) and len(watched.bursts()) >= 2)
    assert watched.named() == {1}
    assert {rank["clock"] for rank in now["ranks"]} == {"gpu"}
    assert now["step_seconds"] == approx(watched.pace(), rel=0.25)
    if not shares_a_card:
        assert found(now)[0]["cost"] == approx(1 - SECONDS / watched.pace(), abs=0.15)


@pytest.mark.parametrize("loop", ["plain", "resume"])
def test_a_healthy_job_has_no_finding_and_the_devices_step_time_and_goodput(
    start_job, shares_a_card, loop
):
    watched = Watched(start_job, **LOOPS[loop])
    watched.until(lambda now: len(watched.bursts()) >= 2 and now["goodput"])
    first = len(watched.seen)
    now = watched.until(lambda now: len(watched.bursts()) >= 5)
    steady, pace = watched.seen[first:], watched.pace()
    assert [each["step_seconds"] for each in steady] == approx([pace] * len(steady), rel=0.2)
    goodputs = [each["goodput"] for each in steady]
    assert all(later > earlier - 0.02 for earlier, later in pairwise(goodputs)), goodputs
    last = watched.bursts()[-2]  # The newest may not have reached the collector yet.
    # The job may have begun to train before its collector was up.
    trained = min(1, last["finished"] * pace / (last["at"] - now["started"]))
    assert now["goodput"] == approx(trained, abs=0.15)
    assert watched.named() == set()
    if shares_a_card:
        pytest.skip("the rest held, but ranks that share a card may really have uneven work")
    assert watched.findings() == []


def test_a_slow_cpu_that_still_keeps_ahead_of_its_device_costs_nothing_and_is_not_named(start_job):
    watched = Watched(start_job, outside=SECONDS / 3)
    now = watched.until(lambda now: len(watched.bursts()) >= 3)
    assert now["scored"] == RANKS
    assert watched.named() == set()


@pytest.mark.parametrize("loop", ["plain", "fused resume"])
def test_telemetry_never_waits_for_the_device(start_job, loop):
    script = f"""
        from itertools import islice
        from tests.gpu import ON_STAND_IN
        from tests.gpu.device import gpu, hang
        from tests.gpu.paced_job import run
        from tests.support.jobs import idle, say

        def behind_a_long_kernel(losses):
            list(islice(losses, 4))  # DDP itself waits in its first steps.
            gpu.synchronize()
            hang()
            ended = gpu.Event()
            ended.record()
            if not ON_STAND_IN:
                gpu.set_sync_debug_mode("error")
            say(steps=len(list(islice(losses, 3))), ahead=not ended.query())
            idle()

        run(behind_a_long_kernel, seconds=0, **{LOOPS[loop]!r})
    """
    job = start_job(script, 2)
    job.until(lambda: len(job.said("ahead")) == 2, 40)
    assert [(said["steps"], said["ahead"]) for said in job.said("ahead")] == [(3, True)] * 2
    assert "GPU timing is off" not in job.output


def test_a_restart_lasts_until_the_device_has_finished_a_step(start_job):
    script = """
        from tests.gpu.paced_job import in_bursts, run

        runs = []

        def fail_once(losses):
            runs.append(losses)
            if len(runs) == 1:
                next(losses).item()
                raise ValueError("a fault")
            in_bursts(losses)

        run(fail_once, wrapped=True, seconds=0.5, first_kernel=1.5)
    """
    job = start_job(script, 2)

    def first_steps():
        return [each["phases"].get("first_step") for each in status().get("restarts", ())]

    job.until(lambda: any(first_steps()), 60)
    assert first_steps()[0] >= 2
