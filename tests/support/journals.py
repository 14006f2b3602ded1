"""Made-up runs, put through the real journal."""

import random

from nvres.wire.address import Address
from nvres.wire.nodes import Outcome
from nvres.wire.session import JobRef
from nvres.wire.telemetry import Step, Timings
from nvres.wire.views import Event, RankView, Snapshot
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.members import Membership
from nvres_collector.control.phases import Lifecycle
from nvres_collector.control.restarts import Restarts
from nvres_collector.control.state import JobState, SaveEvent, SaveSnapshot, SaveState
from nvres_collector.journal import Archive, Journal, layout

ADDRESS = Address("127.0.0.1", 1)
START = 1_700_000_000.0
_SECTIONS = (("data", "input"), ("forward", "work"), ("backward", "work"))


def state(run="llama-1", name="llama", started=START, ended=False, restarts=(), **fields):
    """`fields` are the lifecycle's."""
    if ended:
        fields = {"phase": "ended", "outcome": Outcome(True)} | fields
    return JobState(
        run,
        JobRef(run, name),
        started,
        lifecycle=Lifecycle(**fields),
        members=Membership(4, 4, 4),
        restarts=Restarts(len(restarts), dict(enumerate(restarts, 1))),
    )


def event(number, at=0, text="something", **fields):
    fields = {"generation": 0, "kind": "job"} | fields
    return Event(number=number, time=START + at, text=text, **fields)


def snapshot(at, run="llama-1", ranks=4, **fields):
    """`at` is in seconds from the start. Each host has two ranks."""
    views = tuple(
        RankView(rank=n, initial_rank=n, host=f"n{n // 2}", pid=n, state="active", score=1.0)
        for n in range(ranks)
    )
    usual = {"job": "llama", "state": "running", "generation": 0, "started": START}
    return Snapshot(run=run, time=START + at, world_size=ranks, ranks=views, **usual | fields)


def timings(first, count=1, number=None, slowdown=1.0):
    """Steps of about 0.1 s, from the index `first`."""
    noise = random.Random(first).uniform
    steps = tuple(
        Step(
            first + n,
            (0.01 * noise(0.99, 1.01), 0.03 * slowdown * noise(0.99, 1.01), 0.06),
            wall=0.1,
            number=None if number is None else number + n,
        )
        for n in range(count)
    )
    return Timings(_SECTIONS, steps)


def record(job_state, snapshots=(), events=(), more=()):
    """Returns the path of the closed journal."""
    path, ledger, saves = layout.path_of(job_state.run), Ledger(), []
    if path.exists():
        with Journal(path) as journal:
            ledger = journal.ledger()
    for each in snapshots:
        ledger.add(each)
        saves.append(SaveSnapshot(each, layout.encode(ledger)))
    for first in range(0, max(len(saves), 1), 8):
        archive = Archive(ADDRESS)
        archive.apply([SaveState(job_state), *saves[first : first + 8]])
        if first == 0:
            archive.apply([*(SaveEvent(job_state.run, each) for each in events), *more])
        archive.close()
    return path
