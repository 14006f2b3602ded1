"""Matches the ranks' collectives, by group, order, operation and sizes: who waits for whom.

Each operation and each group's member is looked at a few times, so the cost is linear.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from nvres.wire import limits
from nvres.wire.hangs import Group, Operation, Recording, unpack_ranks

_SAME_SIZE = frozenset({"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"})
"""In the others, each rank may give another amount."""
_ROOTED = frozenset({"broadcast", "broadcast_oop", "reduce", "reduce_oop", "gather", "scatter"})
"""Some ranks can finish these before others have begun."""
_FURTHEST_AHEAD = 1000
"""A group's count that is further from its peers' is one of sends and receives."""
_MOST_ROLL_CALLS = 2 * limits.OPERATIONS
"""Who is missing is asked only of a group's earliest open collectives, which hold up the rest."""
_OTHER_END = {"send": "recv", "recv": "send"}

_GroupKey = tuple[str, Hashable]


@dataclass
class Wait:
    """Ranks that are in the same operation."""

    operation: Operation
    group: str
    ranks: list[int]
    missing: list[int] = field(default_factory=list)
    """The members that have not come to it."""
    unknown: list[int] = field(default_factory=list)
    """The members that have no recording."""


class Matching:
    def __init__(self, recordings: Mapping[int, Recording]) -> None:
        self.waits: list[Wait] = []
        self.mismatch: list[Wait] = []
        """The sides of the first collective on which a group's members disagree."""
        self.overtaken: dict[int, Wait] = {}
        """Ranks whose GPU is still in a collective that their peers have finished."""
        self.members: set[int] = set(recordings)
        self._recordings = recordings
        self._groups: dict[_GroupKey, dict[int, Group]] = defaultdict(dict)
        self._calls: dict[tuple[_GroupKey, int], dict[int, Operation]] = defaultdict(dict)
        self._current: dict[int, list[Operation]] = {}
        self._members: dict[_GroupKey, list[int]] = {}
        self._roll_calls: Counter[_GroupKey] = Counter()
        self._index()
        for (key, number), calls in sorted(self._calls.items(), key=lambda item: item[0][1]):
            self._match(key, number, calls)
        for rank in recordings:
            self.waits += self._transfer_waits(rank)

    def _index(self) -> None:
        # Ranks that call `new_group` unequally give different groups one name.
        for rank, recording in self._recordings.items():
            for group in recording.groups:
                self._groups[group.name, group.members][rank] = group
        listed: dict[str, _GroupKey] = {
            name: (name, members) for name, members in self._groups if members
        }
        for name, key in listed.items():
            self._groups[key].update(self._groups.pop((name, ()), {}))
        for rank, recording in self._recordings.items():
            members = {group.name: group.members for group in recording.groups}
            for operation in recording.operations:
                if operation.name not in _OTHER_END:
                    name = operation.group
                    key = listed.get(name, (name, ()))
                    key = (name, members[name]) if members.get(name) else key
                    self._calls[key, operation.number][rank] = operation
            self._current[rank] = _current(recording)
        for key, groups in self._groups.items():
            ranges = next((group.members for group in groups.values() if group.members), ())
            unlisted = self._recordings if key[0] == "0" else groups
            self._members[key] = list(unpack_ranks(ranges) if ranges else unlisted)
            self.members.update(self._members[key])

    def _match(self, key: _GroupKey, number: int, calls: dict[int, Operation]) -> None:
        label = self._label(key)
        sides: dict[Hashable, Wait] = {}
        for rank, call in calls.items():
            size = (call.elements, call.dtype) if call.name in _SAME_SIZE else None
            sides.setdefault((call.name, size), Wait(call, label, [])).ranks.append(rank)
        if len(sides) > 1 and not self.mismatch:
            self.mismatch = list(sides.values())
        unfinished = [rank for rank, call in calls.items() if call.state != "done"]
        if not unfinished:
            return
        inside = {r for r in unfinished if any(each is calls[r] for each in self._current[r])}
        first = calls[unfinished[0]]
        if not (inside or first.on_gpu):
            return
        self._roll_calls[key] += 1
        members = self._members.get(key, ()) if self._roll_calls[key] <= _MOST_ROLL_CALLS else ()
        others = [m for m in members if m not in calls]
        unknown = [member for member in others if member not in self._recordings]
        known = [member for member in others if member in self._recordings]
        absent = [member for member in known if not self._has_passed(member, key, number)]
        finished = len(calls) - len(unfinished) + len(known) - len(absent)
        missing = [*absent, *(rank for rank in unfinished if rank not in inside)]
        # Several ranks may well be left in it by one that died, and so left no recording.
        are_few = len(unfinished) <= (1 if unknown else finished)
        has_all = not absent and self._roll_calls[key] <= _MOST_ROLL_CALLS
        if first.on_gpu and first.name not in _ROOTED and finished and are_few and has_all:
            for rank in unfinished:
                if rank in inside or rank not in self.overtaken:
                    self.overtaken[rank] = Wait(calls[rank], label, [rank])
        for side in sides.values():
            if ranks := [rank for rank in side.ranks if rank in inside]:
                self.waits.append(Wait(calls[ranks[0]], label, ranks, missing, unknown))

    def _has_passed(self, rank: int, key: _GroupKey, number: int) -> bool:
        group = self._groups[key].get(rank)
        last = group.finished if group else None
        return last is not None and number <= last < number + _FURTHEST_AHEAD

    def _label(self, key: _GroupKey) -> str:
        group = next(iter(self._groups.get(key, {}).values()), None)
        description = group.description if group else ""
        return key[0] if description in ("", "undefined") else description

    def _transfer_waits(self, rank: int) -> Iterator[Wait]:
        recording = self._recordings[rank]
        current = [each for each in self._current[rank] if each.peer is not None]
        for transfer in (*current, *recording.transfers):
            if transfer.peer is None:
                continue
            peer, theirs = transfer.peer, self._recordings.get(transfer.peer)
            members = next((g.members for g in recording.groups if g.name == transfer.group), ())
            label = self._label((transfer.group, members))
            if theirs is None:
                if transfer.on_gpu or transfer in recording.transfers[-1:]:
                    yield Wait(transfer, label, [rank], unknown=[peer])
            elif transfer.on_gpu:
                is_met = any(each.peer == rank for each in self._current[peer]) and any(
                    each.state != "done" and _answers(each, transfer, rank)
                    for each in theirs.operations
                )
                yield Wait(transfer, label, [rank], [] if is_met else [peer])
            else:
                counts = (e.number for e in theirs.transfers if _answers(e, transfer, rank))
                if transfer.number > next(counts, 0):
                    yield Wait(transfer, label, [rank], [peer])


def _answers(theirs: Operation, own: Operation, rank: int) -> bool:
    return (theirs.group, theirs.peer, theirs.name) == (own.group, rank, _OTHER_END.get(own.name))


def _current(recording: Recording) -> list[Operation]:
    """A GPU is in its oldest operation, whatever its CPU has queued. Gloo is in one a group."""
    oldest: dict[str | None, Operation] = {}
    for operation in recording.operations:
        if operation.state != "done":
            oldest.setdefault(None if operation.on_gpu else operation.group, operation)
    return [operation for operation in oldest.values() if operation.state != "queued"]
