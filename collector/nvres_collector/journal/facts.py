"""What is known of a run besides its timings, and how that differs from another run.

As JSON this is a public format: add fields, never change them.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import field

from nvres.wire.views import RunState, View
from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.versions import HostsByVersion, Versions
from nvres_collector.journal.reader import Journal
from nvres_collector.journal.report import TimeSpent, final_totals, time_spent


class RunFacts(View, frozen=True, kw_only=True):
    """A CSV file has only a name and a size."""

    name: str
    """The run's id, or the file's name."""
    world_size: int
    steps: int | None = None
    """How many were compared."""
    state: RunState | None = None
    goodput: float | None = None
    time_spent: TimeSpent | None = None
    restart_count: int | None = None
    hosts: tuple[str, ...] | None = None
    """Those that had ranks at its end, or lost them as it failed."""
    versions: dict[str, HostsByVersion] = field(default_factory=dict)
    """With "gpu" for the GPUs' model."""


class VersionChange(View, frozen=True, kw_only=True):
    name: str
    first: tuple[str, ...]
    second: tuple[str, ...]
    """Several if the run's ranks differ, and none if it is unknown."""
    verdict: Literal["changed", "same", "unknown"]


def facts_of(journal: Journal) -> tuple[RunFacts, dict[int, str]]:
    """With the host of each rank."""
    last, ledger, _ = final_totals(journal)
    versions = Versions(journal.decisions().versions)
    versions.attach(ChangeLog())
    for view in last.ranks:
        if view.gpu and view.gpu.name:
            versions.note(view.host, [("gpu", view.gpu.name)])
    hosts = {view.rank: view.host for view in last.ranks if view.rank is not None}
    lost = {view.host for view in last.ranks if view.state == "lost" and last.state == "failed"}
    facts = RunFacts(
        name=last.run,
        world_size=last.world_size,
        state=last.state,
        goodput=ledger.goodput(),
        time_spent=time_spent(ledger, max(ledger.seen - last.started, 0)),
        restart_count=last.restart_count,
        hosts=tuple(sorted({*hosts.values(), *lost})) or None,
        versions=versions.by_name,
    )
    return facts, hosts


def version_changes(first: RunFacts, second: RunFacts) -> Iterator[VersionChange]:
    for name in dict.fromkeys(("nvres", "python", "torch", *first.versions, *second.versions)):
        before, after = (tuple(sorted(run.versions.get(name, ()))) for run in (first, second))
        if before and after:
            verdict: Literal["changed", "same"] = "same" if before == after else "changed"
            yield VersionChange(name=name, first=before, second=after, verdict=verdict)
        else:
            yield VersionChange(name=name, first=before, second=after, verdict="unknown")
