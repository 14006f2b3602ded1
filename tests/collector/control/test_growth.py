"""Control's work grows no faster than the job, even if it decides after every single message."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest

from nvres.inprocess import Compose
from nvres.inprocess.rank_assignment import FilterCountGroupedByKey, ShiftRanks
from nvres_collector import control
from tests.simulation.job import Job
from tests.simulation.world import World

CONTROL = str(Path(control.__file__).parent)
EACH, FEW_HOSTS, GROWTH = 2, 24, 4
WHOLE_HOSTS = FilterCountGroupedByKey(lambda state: state.initial_rank // EACH, lambda n: n == EACH)


@contextmanager
def counting(world):
    """Counts the lines that control runs, by function, and the bytes that it sends."""
    work, carry = Counter(), world._carry

    def on_line(frame, event, _):
        work[frame.f_code.co_qualname if sys.version_info >= (3, 11) else frame.f_code.co_name] += 1
        return on_line

    def count_and_carry(deliver, peer, message):
        if deliver != world._arrive:
            work["bytes sent"] += len(msgspec.msgpack.encode(message))
        carry(deliver, peer, message)

    world._carry, tracer = count_and_carry, sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if CONTROL in frame.f_code.co_filename else None)
    try:
        yield work
    finally:
        sys.settrace(tracer)
        world._carry = carry


def await_generation(job, generation):
    for _ in range(60):
        job.world.run(0.5)
        if job.is_stepping(generation):
            return
    raise AssertionError(f"generation {generation} never runs")


def start(job):
    await_generation(job, 0)


def one_raises(job):
    job.ranks[0].raise_()
    await_generation(job, 1)


def all_raise(job):
    for rank in job.ranks:
        rank.raise_()
    await_generation(job, 1)


def half_die(job):
    for rank in job.ranks[len(job.ranks) // 2 :: EACH]:
        rank.exit(-9)
    await_generation(job, 1)


def hosts_are_lost(job):
    for node in job.nodes[-len(job.nodes) // 4 :]:
        node.die()
    await_generation(job, 1)


def one_hangs(job):
    job.ranks[1].hung = True
    await_generation(job, 1)


def end(job):
    job.is_done = True
    job.world.run(3)
    assert job.world.state.has_ended


def work_for(story, hosts, launched, wrapped, assignment):
    world = World(seed=0)
    launcher = {"min_nodes": hosts, "max_nodes": hosts, "max_restarts": 1} if launched else None
    job = Job(world, hosts, EACH, assignment, launcher, wrapped)
    if story is not start:
        start(job)
    began = world.now
    with counting(world) as work:
        story(job)
    return work, world.now - began


@pytest.mark.parametrize(
    ("story", "launched", "wrapped", "assignment"),
    [
        (start, True, True, None),
        (start, False, True, WHOLE_HOSTS),
        (one_raises, True, False, None),
        (all_raise, True, True, None),
        (half_die, True, True, None),
        (half_die, False, True, Compose(ShiftRanks(), WHOLE_HOSTS)),
        (hosts_are_lost, True, True, ShiftRanks()),
        (one_hangs, True, True, None),
        (end, True, True, None),
        (end, False, False, None),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_no_part_of_control_takes_quadratic_work(story, launched, wrapped, assignment):
    small, short = work_for(story, FEW_HOSTS, launched, wrapped, assignment)
    large, long = work_for(story, GROWTH * FEW_HOSTS, launched, wrapped, assignment)
    allowed = 1.5 * GROWTH * max(1, long / short)  # Quadratic work grows by 16.
    noise = 10 * GROWTH * FEW_HOSTS * EACH
    grown = {
        part: (small[part], n) for part, n in large.items() if n > allowed * small[part] + noise
    }
    assert grown == {}
