"""Decides when snapshots are taken and copied, which must be kept, and whether they fit.

Before each snapshot the ranks exchange a `Row`. Every rank works the same plan out from those, so
nothing here communicates. A snapshot is of use only if all ranks have theirs of that step, so a
rank overwrites none until all are known to have a newer one.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from nvres.wire.snapshots import Label
from nvres.wire.text import name_ranks

PARTS = 2
"""Of the weights, each of which ranks may hold alike: the plain tensors, and the DTensors."""
NONE = -1
_TIME_SHARE = 0.015
"""Of the 2% that is promised, the rest is for what a rank's clock can't see."""
_WITHIN_BUDGET = "snapshots may take 2% of the time; NVRES_SNAPSHOT_EVERY=1 takes one in each step"
_COPIES_KEPT = 2
_BUFFERS = (4, 3)
"""With copies. Besides two that take turns, one is being sent and one goes with the last copy."""
_BUFFERS_WITHOUT_COPIES = 2
_MICROSECONDS_WHILE_OFF, _MICROSECONDS_AFTER_FAILURE = 10e6, 1e6
"""Until the ranks look again."""


class Trouble(IntEnum):
    NONE = 0
    EMPTIED = 1
    """The rank has given its buffers up."""
    NO_MEMORY = 2
    NO_AGENT = 3
    ERROR = 4
    NON_FINITE = 5


_FAILURES = {
    Trouble.NO_MEMORY: "{} could get no memory for a snapshot",
    Trouble.NO_AGENT: "no agent holds the snapshots of {}",
    Trouble.ERROR: "the state of {} can't be put in a snapshot",
    Trouble.NON_FINITE: "the state of {} holds NaN or infinity, so no snapshot of it is taken",
}


class Row(NamedTuple):
    """One rank's news. Times are in microseconds, and 0 while they are unknown."""

    step: int
    """That of the snapshot that is next."""
    taken: int = NONE
    """The step of its last snapshot, if that is complete and its agent holds it."""
    trouble: int = Trouble.NONE
    replicated_digest: int = 0
    sharded_digest: int = 0
    """Of the last snapshot's parts. 0 if no other rank is alike."""
    replicated_bytes: int = 0
    sharded_bytes: int = 0
    other_bytes: int = 0
    room: int = 0
    port: int = 0
    """These two are its agent's."""
    is_sending: int = False
    sent: int = NONE
    sent_during: int = 0
    """The step of the last snapshot that it has copied, and the step in which that ended."""
    step_time: int = 0
    cost: int = 0
    copy_cost: int = 0
    """What a snapshot and its copy take from training."""
    background_time: int = 0

    @property
    def digests(self) -> tuple[int, int]:
        return self.replicated_digest, self.sharded_digest


class Share(NamedTuple):
    """A rank's share in storing a part of the weights."""

    number: int = 0
    among: int = 1
    """How many ranks of its node hold that part alike."""
    is_elsewhere: bool = False
    """A rank on another host does too, so it needs no copy."""

    @property
    def is_alone(self) -> bool:
        return self.among == 1 and not self.is_elsewhere


@dataclass(frozen=True)
class Plan:
    keep: frozenset[Label]
    takes: bool = False
    sends: bool = False
    buffers: int = 0
    """How many a rank may have, if it takes a snapshot."""
    shares: tuple[Share, ...] = ()
    growth: float = 1
    """By what factor the state may have grown since the rows, and still fit."""
    drops: Literal["copies", "all"] | None = None
    """What no longer fits."""


class Start(NamedTuple):
    """What earlier generations have left of the state that training goes on from."""

    complete: Label | None = None
    copied: Label | None = None
    every: int = 1
    is_intact: bool = False
    """They serve this world as they are, so there is no hurry for a new one."""


def copy_targets(hosts: Sequence[str]) -> list[int | None]:
    """For each rank, a rank on the next host, whose agent holds its copies."""
    ranks = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host].append(rank)
    ring, targets = list(ranks.values()), dict[int, int]()
    for here, there in zip(ring, ring[1:] + ring[:1], strict=True):
        targets |= {rank: there[n % len(there)] for n, rank in enumerate(here) if here != there}
    return [targets.get(rank) for rank in range(len(hosts))]


@dataclass
class Schedule:
    generation: int
    rank: int
    nodes: Sequence[str]
    hosts: Sequence[str]
    fixed_every: int | None
    memory_share: float

    def __post_init__(self) -> None:
        self.targets = copy_targets(self.hosts)
        self.is_on = self.fixed_every != 0
        self.is_keeping_up = True
        """False once a snapshot has failed on some rank, and until one is complete on all."""
        self.is_measured = self.fixed_every is not None
        self.why, self.why_for_host = _WITHIN_BUDGET, ""
        """Why a fault costs more than a step, and why a lost host costs more than that."""
        self.host_cost: int | None = None
        """The most steps that a lost host could have cost between the last two copies."""
        self._alike: list[list[int]] = []
        self._sending: Label | None = None
        self._last = Plan(frozenset())
        self._copy_due = 0
        self._wanted_at: int | None = None

    def begin(self, step: int, start: Start) -> None:
        self.complete, self.copied = start.complete, start.copied
        """The newest snapshot that all ranks have, and the newest that all have copied."""
        self.every = self.longest_gap = self.fixed_every or start.every
        intact = start.complete if start.is_intact else None
        self.due = max(step + 1, intact.step + self.every if intact else 0)

    def decide(self, rows: Sequence[Row]) -> Plan:
        self._note_taken(rows)
        self._note_sent(rows)
        self._alike = [_alike([row.digests[part] for row in rows]) for part in range(PARTS)]
        self._last = self._plan(max(row.step for row in rows), rows)
        return self._last

    def _plan(self, step: int, rows: Sequence[Row]) -> Plan:
        for trouble, words in _FAILURES.items():
            if ranks := [rank for rank, row in enumerate(rows) if row.trouble == trouble]:
                self.is_keeping_up, self.why = False, words.format(name_ranks(ranks))
                self.due = step + _steps(_MICROSECONDS_AFTER_FAILURE, rows)
                return Plan(self._needed())
        shares = [self._shares(alike) for alike in self._alike]
        buffers, growth = self._fit(rows, shares)
        can_copy, self.is_on = buffers in _BUFFERS, buffers > 0
        drops: Literal["copies"] | None = None
        if not can_copy:
            drops = "copies" if self.copied or self._sending else None
            self.copied = self._sending = self.host_cost = None
        if not buffers:
            self.complete, self.due = None, step + _steps(_MICROSECONDS_WHILE_OFF, rows)
            return Plan(frozenset(), drops="all")
        takes, copy_every = len(keep := self._needed()) < buffers, self._pace(rows, can_copy)
        # A snapshot may have to wait for an update, or for a buffer that is being sent.
        self._wanted_at = self._wanted_at or min(self.due, step)
        if takes:
            self.longest_gap, self._wanted_at = self.every + step - self._wanted_at, None
            if self.longest_gap > 2 * self.every - 1 and self.is_keeping_up:
                self.why = "a snapshot waits while gradients accumulate or the last is being sent"
        may_send = takes and can_copy and not any(row.is_sending for row in rows)
        if sends := may_send and step >= self._copy_due:
            self._copy_due = step + copy_every
        self.due = step + self.every
        own = tuple(each[self.rank] for each in shares)
        return Plan(keep, takes, sends, buffers, own, growth, drops)

    def _needed(self) -> frozenset[Label]:
        return frozenset(filter(None, (self.complete, self.copied, self._sending)))

    def _note_taken(self, rows: Sequence[Row]) -> None:
        if emptied := [rank for rank, row in enumerate(rows) if row.trouble == Trouble.EMPTIED]:
            self.complete = self.copied = self._sending = None
        # A rank that has ceased to be like the others can't do with what they stored for it.
        is_alike = all(
            first == rank or 0 != rows[rank].digests[part] == rows[first].digests[part]
            for part, alike in enumerate(self._alike)
            for rank, first in enumerate(alike)
        )
        if is_alike and {row.taken for row in rows} == {rows[0].taken} - {NONE}:
            self.complete = Label(self.generation, rows[0].taken)
            self._sending = self.complete if self._last.sends else self._sending
            self.is_keeping_up = True
        elif self._last.takes:
            self.is_keeping_up = False
            self.why = (
                f"memory ran short, so the snapshots of {name_ranks(emptied)} were given up"
                if emptied
                else "the ranks did not all take a snapshot at the same step"
            )

    def _note_sent(self, rows: Sequence[Row]) -> None:
        if (label := self._sending) and not any(row.is_sending for row in rows):
            self._sending, self.why_for_host = None, ""
            if failed := [rank for rank, row in enumerate(rows) if row.sent != label.step]:
                self.host_cost = None
                self.why_for_host = f"{name_ranks(failed)} could not copy to another host"
            else:
                last = max(row.sent_during for row in rows)
                self.host_cost = max(1, last - (self.copied or label).step)
                self.copied = label

    def _shares(self, alike: list[int]) -> list[Share]:
        on_node = Counter(zip(alike, self.nodes, strict=True))
        hosts = Counter(first for first, _ in set(zip(alike, self.hosts, strict=True)))
        before: Counter[tuple[int, str]] = Counter()
        shares = []
        for key in zip(alike, self.nodes, strict=True):
            shares.append(Share(before[key], on_node[key], hosts[key[0]] > 1))
            before[key] += 1
        return shares

    def _fit(self, rows: Sequence[Row], shares: list[list[Share]]) -> tuple[int, float]:
        """How many buffers each rank can have, and by what factor those could be larger."""
        own, copies = defaultdict[str, float](float), defaultdict[str, float](float)
        budget: dict[str, float] = {}
        for rank, (row, host) in enumerate(zip(rows, self.hosts, strict=True)):
            sizes = (row.replicated_bytes, row.sharded_bytes, row.other_bytes)
            for size, share in zip(sizes, (*(each[rank] for each in shares), Share()), strict=True):
                own[host] += size / share.among
                if (target := self.targets[rank]) is not None and not share.is_elsewhere:
                    copies[self.hosts[target]] += size / share.among
            budget[host] = min(budget.get(host, math.inf), self.memory_share * row.room)
        for buffers in (*(_BUFFERS if copies else ()), _BUFFERS_WITHOUT_COPIES):
            kept = _COPIES_KEPT if buffers in _BUFFERS else 0
            need = {host: max(1, buffers * own[host] + kept * copies[host]) for host in own}
            tightest = min(need, key=lambda host: budget[host] / need[host])
            if (growth := budget[tightest] / need[tightest]) >= 1:
                return buffers, growth
            shortage = (
                f"need {_in_words(need[tightest])} on rank {self.hosts.index(tightest)}'s host, "
                f"and may take {_in_words(budget[tightest])}, which is "
                f"{100 * self.memory_share:g}% of its spare memory; see NVRES_SNAPSHOT_MEMORY"
            )
            if buffers == _BUFFERS[-1]:
                self.why_for_host = f"snapshots with copies on other hosts {shortage}"
        self.why, self.why_for_host = f"snapshots {shortage}", ""
        return 0, 1

    def _pace(self, rows: Sequence[Row], can_copy: bool) -> int:
        """Sets the steps between snapshots, and returns the fewest between copies."""
        cost, copy_cost = max(row.cost for row in rows), max(row.copy_cost for row in rows)
        share = _TIME_SHARE / (2 if can_copy and copy_cost else 1)
        background, why = max(row.background_time for row in rows), _WITHIN_BUDGET
        if self.fixed_every:
            why, copy_cost = f"NVRES_SNAPSHOT_EVERY is {self.fixed_every}", 0
        elif cost:
            self.every, self.is_measured = _steps(max(cost / share, background), rows), True
            why = (
                f"a snapshot takes {cost / 1000:,.1f} ms, and {_WITHIN_BUDGET}"
                if cost / share >= background
                else f"a snapshot takes {background / 1e6:.3g} s, which is longer than a step"
            )
        self.why = why if self.is_keeping_up else self.why
        return _steps(copy_cost / share, rows)


def _alike(digests: list[int]) -> list[int]:
    """For each rank, the first one that has the same digest."""
    firsts: dict[int, int] = {}
    return [firsts.setdefault(each, rank) if each else rank for rank, each in enumerate(digests)]


def _steps(microseconds: float, rows: Sequence[Row]) -> int:
    step_time = statistics.median(row.step_time for row in rows)
    return max(1, math.ceil(microseconds / step_time)) if step_time else 1


def _in_words(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"
