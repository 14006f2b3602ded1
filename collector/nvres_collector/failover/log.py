"""A run's decisions, events and ledger in the job's store, for the collector that comes next.

The journal cannot serve: hosts may share no home, and a host that is lost may hold its lock. Each
collector writes under names of its own, so one that has been replaced overwrites nothing.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack

from nvres.wire.failover import Store
from nvres.wire.views import Event
from nvres_collector.control.state import JobState, SaveState, StateEncoder

_PART_BYTES = 512 * 1024
"""etcd refuses large values."""
_WHOLE, _CHANGES, _EVENTS, _LEDGER = "whole", "changes", "events", "ledger"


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

    def remove_states(self, before: _Entry) -> None:
        for entry, names in self._listing().items():
            if entry < before and entry.kind in (_WHOLE, _CHANGES):
                for name in names:
                    self._store.delete(name)

    def remove_all(self) -> None:
        for name in self._store.names("log"):
            self._store.delete(f"log/{name}")

    def read(self) -> Handover | None:
        """None if no whole state is there."""
        listing = self._listing()
        bodies = {entry: self._body(names) for entry, names in listing.items()}
        found = {entry: body for entry, body in bodies.items() if body is not None}
        if not (wholes := [entry for entry in found if entry.kind == _WHOLE]):
            return None
        first = wholes[-1]
        later = (entry for entry in found if entry[:2] == first[:2] and entry > first)
        state = JobState.restore(found[e] for e in (first, *later) if e.kind != _EVENTS)
        events = {
            event.number: event
            for entry, body in found.items()
            if entry.kind == _EVENTS
            for event in msgpack.decode(body, type=list[Event])
        }
        ledgers = [body for entry, body in found.items() if entry.kind == _LEDGER]
        told = [events[number] for number in sorted(events) if number <= state.timeline.events]
        return Handover(state, told, ledgers[-1] if ledgers else None)

    def _listing(self) -> dict[_Entry, list[str]]:
        """Each entry with the names that its parts would have."""
        found: dict[_Entry, list[str]] = defaultdict(list)
        for name in self._store.names("log"):
            kind, *numbers = name.split("-")
            if kind in (_WHOLE, _CHANGES, _EVENTS, _LEDGER):
                claim, term, number, _, parts = map(int, numbers)
                entry = _Entry(claim, term, number, kind)
                found[entry] = [entry.name(part, parts) for part in range(parts)]
        return dict(sorted(found.items()))

    def _body(self, names: list[str]) -> bytes | None:
        """None if its writer never got to the end, and so gave no order for it."""
        parts = [self._store.get(name) for name in names]
        return None if None in parts else zlib.decompress(b"".join(filter(None, parts)))
