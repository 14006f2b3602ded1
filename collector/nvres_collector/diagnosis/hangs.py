"""Follows the waits of a job that stands still to the ranks at their root."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from nvres.wire.hangs import Recording
from nvres.wire.views import Finding
from nvres_collector.diagnosis.hang_words import describe
from nvres_collector.diagnosis.matching import Matching, Wait
from nvres_collector.diagnosis.ranks import Diagnosis, RankState, Reason

_BY_ACTIVITY: dict[str, Reason] = {
    "debugging": "debugger",
    "loading": "loader",
    "exiting": "left",
}


def diagnose(ranks: Sequence[RankState]) -> Diagnosis:
    """The strongest evidence decides. Where it is evenly split, nobody is named."""
    states = {state.rank: state for state in ranks}
    matching = Matching({s.rank: s.recording for s in ranks if s.recording is not None})
    search = _Search(states, matching)
    reason, culprits = (
        search.mismatch()
        or search.roots()
        or search.group_creation()
        or search.aborted()
        or search.circle()
        or ("in_flight", [])
    )
    named = [] if len(culprits) == len(ranks) > 1 else culprits
    return Diagnosis(reason, named, next(iter(culprits), None), states, matching, search.in_circle)


def explain_recordings(recordings: Mapping[int, Recording]) -> tuple[Finding | None, list[int]]:
    """For dumps of any torch job: the hang, if any, and the ranks that have no recording."""
    diagnosis = diagnose(
        [RankState(rank, recording=recordings[rank]) for rank in sorted(recordings)]
    )
    matching = diagnosis.matching
    is_hung = matching.waits or matching.mismatch or matching.overtaken
    finding = replace(describe(diagnosis), id="hang-1") if is_hung else None
    return finding, sorted(matching.members - recordings.keys())


def blames_host(hang: Finding) -> bool:
    """Only what a restart mends may be a host's fault. Earlier journals have no reasons."""
    return hang.reason is None or hang.restart_helps is True


_Found = tuple[Reason, list[RankState]] | None


class _Search:
    def __init__(self, states: dict[int, RankState], matching: Matching) -> None:
        self._states, self._matching = states, matching
        self._in_operation = {rank for wait in matching.waits for rank in wait.ranks}
        self.in_circle: list[Wait] = []

    def mismatch(self) -> _Found:
        sides = self._matching.mismatch
        if not sides:
            return None
        if raised := self._who_raised(rank for side in sides for rank in side.ranks):
            return "raised", raised
        counts = [len(side.ranks) for side in sides]
        # Gloo aborts a rank that is sent more than it expects, so that one's side is the smallest.
        if not sides[0].operation.on_gpu:
            smallest = min(range(len(sides)), key=lambda n: sides[n].operation.elements)
            seen = {rank for side in sides for rank in side.ranks}
            unseen = (state for state in self._states.values() if state.rank not in seen)
            counts[smallest] += sum(state.end == "aborted" for state in unseen)
        return "mismatch", self._odd_ones(sides, counts)

    def roots(self) -> _Found:
        """The ranks that others wait for, and that wait for nobody themselves."""
        waits, states = self._matching.waits, self._states
        # A rank that has died or frozen leaves a collective half done on healthy GPUs.
        if (overtaken := self._matching.overtaken) and all(s.recording for s in states.values()):
            return "in_flight", [states[rank] for rank in sorted(overtaken)]
        free = [state for state in states.values() if self._is_free(state)]
        if not any(self._waits(state) for state in states.values()):
            return self._all_stuck([state for state in free if not state.end] or free)
        # A rank may wait in a way that no recording shows, and then for anyone.
        awaited = {rank for wait in waits for rank in (*wait.missing, *wait.unknown)}
        found = [state for state in free if state.rank in awaited]
        if not found and any(s.waits and s.rank not in self._in_operation for s in states.values()):
            found = [state for state in free if not state.end] or free
        # A rank that has started an operation may be stuck elsewhere before it waits for that.
        found = found or [
            states[rank]
            for rank in sorted(awaited & self._in_operation)
            if states[rank].activity in ("running", "blocked", "polling", *_BY_ACTIVITY)
            and states[rank].waits is False
        ]
        return self._by_activity(found) if found else None

    def group_creation(self) -> _Found:
        states = [state for state in self._states.values() if not state.end or state.standstill]
        creating = [state for state in states if state.activity == "creating_group"]
        if not creating:
            return None
        others = [state for state in states if state.activity != "creating_group"]
        return "never_joined", others if 0 < len(others) < len(creating) else creating

    def aborted(self) -> _Found:
        """The survivors agree on a collective, inside which gloo has aborted the others."""
        dead = [state for state in self._states.values() if state.end == "aborted"]
        numbers = {state.rank for state in dead}
        for wait in self._matching.waits:
            if numbers.intersection(wait.unknown) and not wait.operation.on_gpu:
                lost = Wait(replace(wait.operation, repeats=0), wait.group, sorted(numbers))
                if wait.operation.repeats == 0 and len(dead) > 1:
                    lost.operation = replace(lost.operation, repeats=1)
                return "mismatch", self._odd_ones([wait, lost], [len(wait.ranks), len(dead)])
        return None

    def circle(self) -> _Found:
        """Ranks that wait for each other in different groups, or in sends and receives."""
        waits = self.in_circle = _circular(self._matching.waits)
        if not waits:
            return self._without_recording()
        if raised := self._who_raised(rank for wait in waits for rank in wait.ranks):
            return "raised", raised
        by_call: dict[object, Wait] = {}
        for wait in waits:
            call = wait.operation.name, wait.operation.location
            by_call.setdefault(call, Wait(wait.operation, wait.group, [])).ranks += wait.ranks
        sides = list(by_call.values())
        return "mismatch", self._odd_ones(sides, [len(side.ranks) for side in sides])

    def _without_recording(self) -> _Found:
        """Of dumps. If just one is missing and all else agree, its rank is the one that stopped."""
        unknown = {rank for wait in self._matching.waits for rank in wait.unknown}
        if len(unknown) == 1 and not unknown & self._states.keys():
            return "absent", [RankState(unknown.pop())]
        return ("absent", []) if unknown - self._states.keys() else None

    def _waits(self, state: RankState) -> bool:
        return bool(state.waits) or state.rank in self._in_operation

    def _is_free(self, state: RankState) -> bool:
        is_known = state.waits is not None or state.recording is not None
        return is_known and not self._waits(state)

    def _all_stuck(self, free: list[RankState]) -> _Found:
        if not free:
            return None
        special = [
            s for s in free if s.activity in ("debugging", "loading") or s.is_silent or s.on_device
        ]
        if special := special or self._who_raised(state.rank for state in free):
            return self._by_activity(special)
        # Those that poll most likely do it for one that does not.
        return "all_stuck", [state for state in free if state.activity != "polling"] or free

    def _by_activity(self, found: list[RankState]) -> _Found:
        """The first reason that applies to some of them names just those."""
        by_reason: dict[Reason, list[RankState]] = defaultdict(list)
        raised = {state.rank for state in self._who_raised(state.rank for state in found)}
        is_creating = any(state.activity == "creating_group" for state in self._states.values())
        for state in found:
            reason = _BY_ACTIVITY.get(state.activity or "")
            if state.rank in raised and reason not in ("debugger", "loader"):
                reason = "raised"
            elif state.end:
                reason = "left"
            by_reason[reason or ("never_joined" if is_creating else "absent")].append(state)
        order: tuple[Reason, ...] = ("debugger", "raised", "left", "loader", "never_joined")
        reason = next((each for each in order if each in by_reason), "absent")
        return reason, by_reason[reason]

    def _who_raised(self, ranks: Iterable[int]) -> list[RankState]:
        """An exception that all ranks are handling is part of the script's normal course."""
        common = {state.raised for state in self._states.values()}
        if len(common) == 1 and len(self._states) > 1:
            return []
        return [self._states[rank] for rank in sorted(set(ranks)) if self._states[rank].raised]

    def _odd_ones(self, sides: list[Wait], counts: list[int]) -> list[RankState]:
        """All but the usual side: the largest, or among equals the one that does as it did."""

        def usualness(n: int) -> tuple[int, bool, bool]:
            call = sides[n].operation
            is_new_in_ddp = call.caller == "DDP" and not call.repeats
            return counts[n], call.repeats > 0, not is_new_in_ddp

        best = max(map(usualness, range(len(sides))))
        usual = {n for n in range(len(sides)) if usualness(n) == best}
        if len(usual) == len(sides):
            # Of a loop and what follows it, the loop is the usual course.
            most = max(side.operation.repeats for side in sides)
            usual = {n for n in usual if 4 * sides[n].operation.repeats >= most}
        odd = {rank for n, side in enumerate(sides) if n not in usual for rank in side.ranks}
        return [self._states[rank] for rank in sorted(odd)]


def _circular(waits: list[Wait]) -> list[Wait]:
    """What is left after dropping the waits that lead nowhere, and those that nothing leads to."""
    of_rank: dict[int, list[int]] = defaultdict(list)
    for n, wait in enumerate(waits):
        for rank in wait.ranks:
            of_rank[rank].append(n)
    later = [{m for rank in wait.missing for m in of_rank.get(rank, ())} for wait in waits]
    earlier: list[set[int]] = [set() for _ in waits]
    for n, targets in enumerate(later):
        for m in targets:
            earlier[m].add(n)
    dropped = [n for n in range(len(waits)) if not (later[n] and earlier[n])]
    gone = set(dropped)
    for n in dropped:  # It grows as it is read.
        for neighbours, back in ((later[n], earlier), (earlier[n], later)):
            for m in neighbours - gone:
                back[m].discard(n)
                if not back[m]:
                    gone.add(m)
                    dropped.append(m)
    return [wait for n, wait in enumerate(waits) if n not in gone]
