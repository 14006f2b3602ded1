"""Starts a collector on the runs that earlier ones have left, from the newest copy of each."""

from contextlib import suppress
from dataclasses import dataclass

from nvres.wire.background import BackgroundCall
from nvres.wire.failover import Claim, Store, StoreError
from nvres.wire.views import Event
from nvres_collector.control.collector import Collector
from nvres_collector.control.job import RECENT_EVENTS
from nvres_collector.control.state import JobState, SaveEvent
from nvres_collector.failover.log import DecisionLog, Handover
from nvres_collector.journal import Archive
from nvres_collector.server.backup import Backup

_STORE_SECONDS = 2.0
"""For a collector that has a copy of its own, and can do without the store."""


class Superseded(Exception):
    """The job has a later collector."""


@dataclass(frozen=True)
class Claimed:
    """The claim under which a job's own collector runs."""

    job_key: str
    number: int
    store: Store
    address: str

    def read_log(self) -> Handover | None:
        if Claim.newest(self.store) != Claim(self.number, self.address if self.number > 1 else ""):
            raise Superseded
        return DecisionLog(self.store, self.number).read()


def recover(
    core: Collector, archive: Archive, backup: Backup | None, claimed: Claimed | None, host: str
) -> Handover | None:
    """Returns what was taken from the job's store, if this host had nothing as new."""
    found: dict[str, tuple[JobState, list[Event]]]
    journalled_here = () if claimed and claimed.number > 1 else archive.recover()
    found = {state.run: (state, events) for state, events in journalled_here}
    for state in backup.read() if backup else ():
        journalled, events = found.get(state.run) or archive.look_up(state.run) or (state, [])
        is_newest = state.serials.newest >= journalled.serials.newest
        found[state.run] = state if is_newest else journalled, events
    own = [state for state, _ in found.values() if claimed and state.ref.key == claimed.job_key]
    handover = _read_log(claimed, has_own=bool(own)) if claimed else None
    if handover and any(state.serials.newest >= handover.state.serials.newest for state in own):
        handover = None
    if claimed and handover:
        found.pop(run := handover.state.run, None)
        archive.apply([SaveEvent(run, event) for event in handover.events])
        moved_to = host if claimed.number > 1 else ""
        core.recover(handover.state, handover.events[-RECENT_EVENTS:], moved_to)
    for state, events in found.values():
        core.recover(state, events)
    return handover


def _read_log(claimed: Claimed, *, has_own: bool) -> Handover | None:
    """A successor that cannot read the log fails, and its agent starts it again."""
    if claimed.number > 1 and not has_own:
        return claimed.read_log()
    with suppress(StoreError, TimeoutError):
        return BackgroundCall(claimed.read_log, "store").result(_STORE_SECONDS)
    return None
