"""The processes of a job, and their rank numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from nvres.wire.nodes import Worker
from nvres.wire.restarts import (
    Capabilities,
    Numbering,
    Placement,
    Policy,
    RankStatus,
    Roster,
    Starter,
    StoreAddress,
)
from nvres.wire.text import name_ranks
from nvres_collector.control.changes import Location, Part
from nvres_collector.control.index import Index
from nvres_collector.control.nodes import Node

Out = Literal["done", "lost", "excluded"]
Group = Literal[
    "live",
    "out",
    "present",  # It has not exited.
    "ending",  # Its node has been told to end it, and it has yet to exit.
    "not_ending",
    "unnumbered",
    "unplaced",  # It is live, and has no agreed placement.
    "bad_hardware",
    "keeps_progress",
    "saves_on_request",  # This and the one before are for live members only.
    "needs_new_process",
]
_MOST_GAPS_FOR_EACH = 32
"""A roster with more gaps, or with keys, is sent to one rank only."""
_MEMBERS = ("members", "by_initial_rank")


class Member(Struct, frozen=True, omit_defaults=True, gc=False):
    """The process that holds an initial rank."""

    incarnation: int
    initial_rank: int
    host: str
    node: str
    pid: int | None = None
    born: int = 0
    started: float = 0
    rank: int | None = None
    """In the last agreed numbering, which counts spares too."""
    placement: Placement | None = None
    status: RankStatus = RankStatus()
    capabilities: Capabilities = Capabilities()
    seen: int = 0
    """The number of the last of its events that was taken."""
    out: Out | None = None
    """Why it takes no more part. Its process may live on."""
    why: str = ""
    out_at: float = 0
    ending: bool = False
    """Its node has been told to end the process."""
    exited: bool = False
    bad_hardware: bool = False
    worker: Worker | None = None
    """How a launcher was told to start it."""
    starter: str = ""
    """The id of its `Starter`, if it has one."""
    discarded: bool = False
    """It is out because a `Numbering` had no place for it."""

    @property
    def active_rank(self) -> int | None:
        return self.placement.active_rank if self.placement else self.rank

    @property
    def label(self) -> int:
        """The number that people know it by."""
        return self.initial_rank if self.active_rank is None else self.active_rank

    def is_ready(self, generation: int) -> bool:
        return self.status.stage == "ready" and self.status.generation == generation

    def has_returned(self, generation: int) -> bool:
        return self.status.stage == "returned" and self.status.generation == generation


def _groups_of(member: Member) -> tuple[Group, ...]:
    groups: list[Group] = ["out" if member.out else "live"]
    if not member.exited:
        groups.append("present")
    if not (member.ending and member.exited):
        groups.append("ending" if member.ending else "not_ending")
    if member.rank is None:
        groups.append("unnumbered")
    if member.out is None and member.placement is None:
        groups.append("unplaced")
    if member.bad_hardware:
        groups.append("bad_hardware")
    if member.out is None and member.capabilities.keeps_progress:
        groups.append("keeps_progress")
    if member.out is None and member.capabilities.saves_on_request:
        groups.append("saves_on_request")
    if member.capabilities.needs_new_process:
        groups.append("needs_new_process")
    return tuple(groups)


def name_members(members: Iterable[Member]) -> str:
    return name_ranks([member.label for member in members])


class Membership(Part, frozen=True):
    """The processes of a job. A roster lasts only while all who are in it take part."""

    first_world_size: int = 0
    world_size: int = 0
    """Of the last agreed numbering, spares included."""
    active_world_size: int = 0
    by_initial_rank: dict[int, Member] = field(default_factory=dict)
    policy: Policy | None = None
    store: StoreAddress | None = None
    """The active rank 0's, in the last generation that was told to run."""
    roster: Roster | None = None
    roster_generation: int | None = None
    """The generation that the roster was made for. Later ones reuse it while it holds."""
    roster_ranks: dict[int, int] = field(default_factory=dict)
    """By incarnation."""
    assigned_at: float = 0
    excluded_hosts: tuple[str, ...] = ()
    numbering: Numbering | None = None
    """As much as has come of the answer to a roster that is for all."""

    def __iter__(self) -> Iterator[Member]:
        return iter(self.by_initial_rank.values())

    def __len__(self) -> int:
        return len(self.by_initial_rank)

    def get(self, initial_rank: int) -> Member | None:
        return self.by_initial_rank.get(initial_rank)

    @property
    def version(self) -> int:
        """Rises with any change to a member but that of its status, or of its events' number."""
        return self._by_group.version

    def holds(self, member: Member) -> bool:
        """False once another process has its place."""
        return self.by_initial_rank.get(member.initial_rank) is member

    def find(self, node: Node, incarnation: int) -> Member | None:
        return next((m for m in self.on(node) if m.incarnation == incarnation), None)

    def that_are(self, group: Group) -> list[Member]:
        """In the order of their initial ranks."""
        return sorted(self._by_group.get(group), key=attrgetter("initial_rank"))

    def count(self, group: Group) -> int:
        return self._by_group.count(group)

    def live(self) -> list[Member]:
        return [member for member in self if member.out is None]

    def active(self) -> list[Member]:
        return [member for member in self if member.out is None and member.active_rank is not None]

    def on(self, node: Node) -> list[Member]:
        return sorted(self._by_node.get(node.id), key=attrgetter("initial_rank"))

    def are_all_started_by(self, starter: Starter) -> bool:
        return self._by_starter.count(starter.id) == len(self)

    def missing(self) -> int:
        """How many ranks have never said hello."""
        return self.world_size - len(self) + self.count("unnumbered")

    @property
    def may_shrink(self) -> bool:
        return self.policy is not None and self.policy.may_shrink

    @property
    def planner(self) -> int | None:
        """The incarnation that is to number all ranks, until it has."""
        roster, numbered = self.roster, len(self.numbering.ranks) if self.numbering else 0
        if roster is None or not roster.for_all or numbered >= roster.world_size:
            return None
        return next(iter(self.roster_ranks), None)

    def placement_in_numbering(self, rank: int) -> Placement | None:
        """For a rank of the roster, once all have been numbered."""
        if self.numbering is None or (new := self.numbering.ranks[rank]) is None:
            return None
        active = self.numbering.active_world_size
        return Placement(new, len(self.roster_ranks), new if new < active else None, active)

    def is_placed(self, member: Member) -> bool:
        """Whether it has answered the roster."""
        status = member.status
        answered = self.roster is not None and status.roster == self.roster.number
        return answered and status.placement is not None and member.incarnation in self.roster_ranks

    def rank_in_roster(self, member: Member) -> int | None:
        return None if self.roster is None else self.roster_ranks.get(member.incarnation)

    def is_awaited(self, generation: int, member: Member) -> bool:
        """Whether the barrier has yet to hear from it."""
        if member.out is not None:
            return False
        if not member.is_ready(generation):
            return True
        if self.roster_generation != generation:
            return False
        if (planner := self.planner) is not None:
            return member.incarnation == planner
        return self.rank_in_roster(member) is not None and not self.is_placed(member)

    def is_any(self, test: Callable[[Member], bool], candidates: list[Member]) -> bool:
        """Asked after every message, so it looks at all members only when no candidate is left."""
        while candidates and not (test(candidates[-1]) and self.holds(candidates[-1])):
            candidates.pop()
        if not candidates:
            candidates.extend(filter(test, self))
        return bool(candidates)

    def add(self, member: Member) -> None:
        old = self.get(member.initial_rank)
        self._put("by_initial_rank", member.initial_rank, member)
        self._note_moved([old, member] if old else [member])

    def start_over(self, members: list[Member], size: int) -> None:
        """For a new launch of `size` ranks, of which nothing is known but these workers."""
        old = list(self)
        self._change(by_initial_rank={member.initial_rank: member for member in members})
        self._note_moved(old + members)
        self._change(first_world_size=size, world_size=size, active_world_size=size)
        self._change_orders(roster=None, store=None, policy=None)

    def note_process(self, member: Member, pid: int, born: int) -> None:
        # A worker that is a shell script may run Python once more, which numbers its events anew.
        seen = member.seen if member.pid in (None, pid) else 0
        if self._update(member, pid=pid, born=born, seen=seen) and member.worker is None:
            self.changed_nodes.add(member.node)

    def note_seen(self, member: Member, seen: int) -> None:
        self._log.set(member, self._locate(member), {"seen": seen})

    def note_status(self, member: Member, status: RankStatus) -> None:
        self._log.set(member, self._locate(member), {"status": status})
        is_new = status.policy and status.policy != self.policy
        if is_new and member.out is None and status.stage != "outside":
            self._change(policy=status.policy)

    def note_all_seen(self, members: list[Member], seen: Sequence[int]) -> None:
        """This and `note_statuses` are for live members, and journal what they share only once."""
        self._log.set_each(members, "seen", seen)
        alike: dict[int, list[int]] = {}
        for member in members:
            alike.setdefault(member.seen, []).append(member.initial_rank)
        for number, keys in alike.items():
            self._log.journal((*_MEMBERS, tuple(keys)), {"seen": number})

    def note_statuses(
        self, members: list[Member], status: RankStatus, placements: Sequence[Placement | None]
    ) -> None:
        shared = asdict(status)
        del shared["placement"]
        keys = tuple([member.initial_rank for member in members])
        self._log.journal((*_MEMBERS, keys, "status"), shared)
        statuses = []
        for member, placement in zip(members, placements, strict=True):
            if placement != member.status.placement:
                location = (*_MEMBERS, member.initial_rank, "status")
                self._log.journal(location, {"placement": placement})
            statuses.append(replace(status, placement=placement))
        self._log.set_each(members, "status", statuses)
        if status.policy and status.policy != self.policy:
            self._change(policy=status.policy)

    def note_capabilities(self, member: Member, capabilities: Capabilities) -> None:
        self._update(member, capabilities=capabilities)

    def note_bad_hardware(self, member: Member) -> None:
        self._update(member, bad_hardware=True)

    def note_exit(self, member: Member) -> None:
        self._update(member, exited=True)
        self.changed_nodes.add(member.node)

    def note_done(self, member: Member) -> None:
        """For a process whose exit was expected, and so is the cause of nothing."""
        self._update(member, out=member.out or "done")

    def remove(self, member: Member, out: Out, why: str, now: float, *, quietly: bool) -> None:
        self._update(member, out=out, why=why, out_at=now)
        if member.incarnation in self.roster_ranks:
            self._change(roster=None)
        if not quietly:
            self._log.renew_orders()

    def end(self, member: Member) -> None:
        """Has its node end the process."""
        if self._update(member, ending=True):
            self.changed_nodes.add(member.node)
            self._log.renew_orders()

    def renew_order(self, member: Member) -> None:
        self.changed[member.incarnation] = member
        self._log.renew_orders()

    def exclude_hosts(self, hosts: Iterable[str]) -> None:
        self._change(excluded_hosts=tuple(sorted({*self.excluded_hosts, *hosts})))

    def drop_roster(self) -> None:
        self._change_orders(roster=None)

    def propose(self, number: int, generation: int, now: float) -> bool:
        """Makes a roster from the last numbering. False if that has holes or repeats."""
        numbered = [member for member in self if member.rank is not None]
        numbered.sort(key=attrgetter("rank"))
        if [member.rank for member in numbered] != list(range(self.world_size)):
            return False
        in_order = numbered + [member for member in self.live() if member.rank is None]
        gaps = tuple(rank for rank, member in enumerate(in_order) if member.out)
        groups = _key_columns(in_order)
        active = self.active_world_size if self.store else 0
        is_large = bool(groups) or len(gaps) > _MOST_GAPS_FOR_EACH
        roster = Roster(number, len(in_order), active, gaps, groups, for_all=is_large)
        ranks = {m.incarnation: rank for rank, m in enumerate(in_order) if m.out is None}
        self._change_orders(roster=roster, roster_ranks=ranks, roster_generation=generation)
        self._change(assigned_at=now, numbering=None)
        if is_large and (planner := next((m for m in in_order if m.out is None), None)):
            self.renew_order(planner)
        return True

    def note_numbering(self, part: Numbering, now: float) -> None:
        assert self.roster
        if part.ranks:
            before = self.numbering.ranks if self.numbering else ()
            self._change_orders(numbering=replace(part, ranks=before + part.ranks))
        else:
            self._change_orders(roster=replace(self.roster, for_all=False), numbering=None)
        self._change(assigned_at=now)

    def without_place(self) -> list[tuple[Member, int]]:
        """The members that a whole numbering leaves out, with their ranks in the roster."""
        if self.numbering is None or self.planner is not None:
            return []
        new, old = self.numbering.ranks, self.roster_ranks
        numbered = ((m, old[m.incarnation]) for m in self.live() if m.incarnation in old)
        return [(member, rank) for member, rank in numbered if new[rank] is None]

    def note_discarded(self, member: Member) -> None:
        self._update(member, discarded=True)

    def why_not_agreed(self) -> str | None:
        """What is wrong with the placements that the ranks have made of the roster."""
        live = self.live()
        placements = [m.status.placement for m in live if m.status.placement]
        active = sorted(p.active_rank for p in placements if p.active_rank is not None)
        if not active:
            return "rank assignment leaves none of the ranks active; its limits need more of them"
        sizes = {(p.world_size, p.active_world_size) for p in placements}
        numbered = sorted(p.rank for p in placements) == list(range(len(live)))
        if numbered and active == list(range(len(active))) and sizes == {(len(live), len(active))}:
            return None
        return "rank_assignment did not give the ranks consecutive numbers and one world size"

    def agree(self) -> None:
        """Makes the ranks' placements the job's numbering."""
        for member in self:
            placement = None if member.out else member.status.placement
            if placement and placement.active_rank == 0:
                self._change_orders(store=member.status.store)
            elif placement and placement == member.placement:
                continue
            self.place(member, placement)

    def place(self, member: Member, placement: Placement | None) -> None:
        self._update(member, placement=placement, rank=placement.rank if placement else None)
        if placement:
            size, active = placement.world_size, placement.active_world_size
            self._change(world_size=size, active_world_size=active)

    def _update(self, member: Member, **fields: Any) -> bool:
        if is_new := self._log.set(member, self._locate(member), fields):
            self._refile(self._by_group, [member.initial_rank])
            self.changed[member.incarnation] = member
        return is_new

    def _note_moved(self, members: list[Member]) -> None:
        """They have come or gone."""
        for index in (self._by_group, self._by_node, self._by_starter):
            self._refile(index, [member.initial_rank for member in members])
        self.changed_nodes.update(member.node for member in members)

    def _locate(self, member: Member) -> Location | None:
        """A process that was replaced may still be heard, but it is no longer in the state."""
        key = member.initial_rank
        return (*_MEMBERS, key) if self.by_initial_rank.get(key) is member else None

    @cached_property
    def changed(self) -> dict[int, Member]:
        """Those whose order may have changed. Whoever sends the orders empties it."""
        return {}

    @cached_property
    def changed_nodes(self) -> set[str]:
        """The same for nodes, whose orders list their processes."""
        return set()

    @cached_property
    def _by_group(self) -> Index[int, Member]:
        return Index(lambda: self.by_initial_rank, _groups_of)

    @cached_property
    def _by_node(self) -> Index[int, Member]:
        return Index(lambda: self.by_initial_rank, lambda member: (member.node,))

    @cached_property
    def _by_starter(self) -> Index[int, Member]:
        return Index(lambda: self.by_initial_rank, lambda member: (member.starter,))


def _key_columns(members: list[Member]) -> tuple[tuple[int, ...], ...]:
    columns = []
    for column in range(max(len(member.status.keys) for member in members)):
        numbers: dict[tuple[str, ...], int] = {}
        keys = (member.status.keys[column : column + 1] for member in members)
        columns.append(tuple(numbers.setdefault(key, len(numbers)) for key in keys))
    return tuple(columns)
