"""A run's decisions, events and ledger in the job's store, for the collector that comes next.

The journal cannot serve: hosts may share no home, and a host that is lost may hold its lock. Each
collector writes under names of its own, so one that has been replaced overwrites nothing.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import NamedTuple

from msgspec import msgpack

from nvres.wire.failover import Store
from nvres.wire.views import Event
from nvres_collector.control.state import JobState, SaveState, StateEncoder

_PART_BYTES = 512 * 1024
"""etcd refuses large values."""
_KINDS = _WHOLE, _CHANGES, _EVENTS, _FOLDED, _LEDGER = (
    "whole",
    "changes",
    "events",
    "folded",
    "ledger",
)
_MOST_EVENT_ENTRIES = 32


class _Entry(NamedTuple):
    """They sort in the order in which they were decided."""

    claim: int
    term: int
    number: int
    kind: str

    def name(self, part: int, parts: int) -> str:
        return "log/" + "-".join(map(str, (self.kind, *self[:3], part, parts)))


@dataclass
class Batch:
    """What is to be written. Any thread may do that."""

    values: dict[str, bytes] = field(default_factory=dict)
    replaces_before: _Entry | None = None
    """Given if it holds a whole state."""

    @property
    def size(self) -> int:
        return sum(map(len, self.values.values()))

    def add(self, entry: _Entry, body: bytes) -> None:
        packed = zlib.compress(body, 1)
        starts = range(0, len(packed), _PART_BYTES)
        for part, start in enumerate(starts):
            self.values[entry.name(part, len(starts))] = packed[start : start + _PART_BYTES]


class Handover(NamedTuple):
    state: JobState
    events: list[Event]
    ledger: bytes | None


class DecisionLog:
    def __init__(self, store: Store, claim: int) -> None:
        self._store, self._claim = store, claim
        self._encoder, self._number = StateEncoder(), 0

    def prepare(self, save: SaveState | None, events: Sequence[Event], term: int) -> Batch:
        """After a batch that failed, the next must have a whole state and that one's events."""
        batch = Batch()
        if save or events:
            self._number += 1
        if events:
            batch.add(_Entry(self._claim, term, self._number, _EVENTS), msgpack.encode(events))
        if save:
            body, is_whole = self._encoder.encode(save)
            entry = _Entry(self._claim, term, self._number, _WHOLE if is_whole else _CHANGES)
            batch.add(entry, body)
            batch.replaces_before = entry if is_whole else None
        return batch

    def write(self, batch: Batch) -> None:
        for name, value in batch.values.items():
            self._store.put(name, value)

    def write_ledger(self, ledger: bytes) -> None:
        if len(packed := zlib.compress(ledger, 1)) <= _PART_BYTES:
            self._store.put(_Entry(self._claim, 0, 0, _LEDGER).name(0, 1), packed)

    def compact(self, before: _Entry) -> None:
        """Leaves little to read before that whole state, however old the run is."""
        older = {entry: names for entry, names in self._listing().items() if entry < before}
        told = {entry: names for entry, names in older.items() if entry.kind in (_EVENTS, _FOLDED)}
        doomed = [names for entry, names in older.items() if entry.kind in (_WHOLE, _CHANGES)]
        if len(told) > _MOST_EVENT_ENTRIES:
            (batch := Batch()).add(
                before._replace(kind=_FOLDED), msgpack.encode(self._events(told))
            )
            self.write(batch)
            doomed += told.values()
        for name in chain.from_iterable(doomed):
            self._store.delete(name)

    def remove_all(self) -> None:
        for name in self._store.names("log"):
            self._store.delete(f"log/{name}")

    def read(self) -> Handover | None:
        """None if no whole state is there. The last collector may be compacting meanwhile."""
        listing = self._listing()
        while True:
            handover, before, listing = self._read(listing), listing, self._listing()
            if before.keys() <= listing.keys():
                return handover

    def _read(self, listing: dict[_Entry, list[str]]) -> Handover | None:
        if not (whole := self._newest(listing, _WHOLE)):
            return None
        first, body = whole
        later = (e for e in listing if e[:2] == first[:2] and e > first and e.kind == _CHANGES)
        state = JobState.restore([body, *takewhile(bool, (self._body(listing[e]) for e in later))])
        events = [event for event in self._events(listing) if event.number <= state.timeline.events]
        ledger = self._newest(listing, _LEDGER)
        return Handover(state, events, ledger[1] if ledger else None)

    def _newest(self, listing: dict[_Entry, list[str]], kind: str) -> tuple[_Entry, bytes] | None:
        found = ((e, self._body(names)) for e, names in reversed(listing.items()) if e.kind == kind)
        return next((each for each in found if each[1]), None)

    def _events(self, listing: dict[_Entry, list[str]]) -> list[Event]:
        """Of two with one number, the later collector's holds."""
        events: dict[int, Event] = {}
        for entry, names in listing.items():
            if entry.kind in (_EVENTS, _FOLDED) and (body := self._body(names)):
                events |= {each.number: each for each in msgpack.decode(body, type=list[Event])}
        return [events[number] for number in sorted(events)]

    def _listing(self) -> dict[_Entry, list[str]]:
        """Each entry with the names that its parts would have."""
        found: dict[_Entry, list[str]] = defaultdict(list)
        for name in self._store.names("log"):
            kind, *numbers = name.split("-")
            if kind in _KINDS:
                claim, term, number, _, parts = map(int, numbers)
                entry = _Entry(claim, term, number, kind)
                found[entry] = [entry.name(part, parts) for part in range(parts)]
        return dict(sorted(found.items()))

    def _body(self, names: list[str]) -> bytes:
        """Empty if its writer never got to the end, and so gave no order for it."""
        parts = [self._store.get(name) for name in names]
        return b"" if None in parts else zlib.decompress(b"".join(filter(None, parts)))
