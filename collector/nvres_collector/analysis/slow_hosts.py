"""Works out what replacing slow hosts would win, and what they have cost so far.

A step waits for the rank that takes longest. So a new host wins only the time by which the slow
one is behind all that stay, which may be nothing if another is slow too, or a stage is heavier.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from nvres.wire.text import counted, duration, listing, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import INPUT, LIKE_STAGES, OWN_PAST, RECENT, UNTIMED
from nvres_collector.analysis.evidence import Evidence, explain_culprit, name, percent
from nvres_collector.analysis.measurements import STEADY, WARM_UP, Culprit
from nvres_collector.analysis.stages import busy_seconds
from nvres_collector.analysis.statistics import usual, zeroed
from nvres_collector.control.status import EvictionTerms, JobStatus, SlowHosts, Stragglers

_LEAST_SHARE = 0.02
"""A smaller gain could not be told from noise afterwards."""
_MOST_HOSTS = 8
_MOST_CULPRITS = 256
_SECONDS_REMEMBERED = 600.0
"""A host that is slow again within this time has its earlier cost counted too."""
_WITHOUT_PEERS = (OWN_PAST, LIKE_STAGES)


@dataclass
class _SlowRank:
    rank: int
    node: str
    host: str
    seconds: float
    """What it takes in each step, not counting its waits."""
    by_host: float = 0
    """The part of that which another host should save."""


class SlowHostTracker:
    """Of one run. A collector that takes over counts the cost from 0, and so only acts later."""

    def __init__(self) -> None:
        self._costs: dict[frozenset[str], tuple[float, float]] = {}
        """For each set of nodes, the seconds that it has cost, and when it last did."""
        self._looked_at: float | None = None

    @np.errstate(all="ignore")  # Unknown is NaN throughout.
    def judge(
        self, status: JobStatus, evidence: Evidence, findings: Sequence[Finding]
    ) -> tuple[Stragglers | None, tuple[Finding, ...]]:
        """Returns what control needs to know, and the findings with what eviction would win."""
        measured, terms = evidence.measurements, status.eviction
        findings = [_excused(each, terms.profiled) for each in findings]
        step = measured.window.step_seconds() if measured.knows_steps else None
        elapsed, self._looked_at = status.time - (self._looked_at or status.time), status.time
        if status.state != "running" or not step:
            self._looked_at = None
            return None, tuple(findings)
        named = {rank for each in findings if each.kind == "slow_rank" for rank in each.ranks}
        slow = _slow_ranks(evidence, named.difference(terms.slow_anywhere)) if named else []
        _discount(slow, terms.profiled)
        # The step that a finding's cost is a share of, so that the two agree.
        slowed = (measured.slowed_step(measured.culprits[0]) if slow else None) or step
        choices = self._add_costs(_gains(slow, evidence), slowed, elapsed, status.time)
        to_replace = {each.rank: each for each in slow if each.by_host}
        has_spare = terms.is_on and not terms.obstacle
        if slow and not has_spare and len({each.host for each in evidence.ranks}) == 1:
            to_replace = {}  # The job has no other host to go on with.
        advised = tuple(_advised(each, to_replace, choices, terms, step) for each in findings)
        if (samples := measured.window.samples) <= WARM_UP:
            return None, advised
        culprits = frozenset(measured.profile.ranks[c.column].rank for c in measured.culprits)
        is_settled = samples >= WARM_UP + RECENT
        return Stragglers(status.generation, step, is_settled, culprits, choices), advised

    def _add_costs(
        self,
        gains: Iterator[tuple[dict[str, tuple[int, ...]], float]],
        step: float,
        elapsed: float,
        now: float,
    ) -> tuple[SlowHosts, ...]:
        costs = {key: it for key, it in self._costs.items() if now - it[1] < _SECONDS_REMEMBERED}
        choices: list[SlowHosts] = []
        for ranks, seconds in gains:
            share = min(seconds / step, 0.99)
            if share >= _LEAST_SHARE + (choices[-1].share if choices else 0):
                lost = costs.get(frozenset(ranks), (0.0, now))[0] + share * elapsed
                costs[frozenset(ranks)] = lost, now
                choices.append(SlowHosts(ranks, share, lost))
        self._costs = costs
        return tuple(choices)


def _slow_ranks(evidence: Evidence, suspects: Collection[int]) -> list[_SlowRank]:
    """All culprits. Only the `suspects` among them may be slow because of their hosts."""
    measured, profile = evidence.measurements, evidence.measurements.profile
    own = zeroed(usual(busy_seconds(profile))) + profile.total("input", profile.own)
    theirs = zeroed(profile.peers.others(own))
    nodes = {each.rank: each.node or each.host for each in evidence.ranks if not each.out}
    slow: dict[int, _SlowRank] = {}
    for place, culprit in enumerate(measured.culprits):
        column, scored = culprit.column, profile.ranks[culprit.column]
        if column not in slow:
            # Its own figure may still hold samples from before it became slow.
            is_alone = culprit.aspect in _WITHOUT_PEERS
            healthy = float(own[column] - culprit.excess if is_alone else theirs[column])
            slow[column] = _SlowRank(scored.rank, nodes.get(scored.rank, ""), scored.host, healthy)
        slow[column].seconds += culprit.excess
        is_suspect = place < _MOST_CULPRITS and scored.rank in suspects and slow[column].node
        if is_suspect and _may_be_the_host(culprit, evidence):
            slow[column].by_host = culprit.excess
    return list(slow.values())


def _discount(slow: Sequence[_SlowRank], profiled: Collection[int]) -> None:
    """A profiled rank's host has slowed it no more than it has a rank that was not profiled."""
    most: dict[str, float] = defaultdict(float)
    for each in slow:
        if each.rank not in profiled:
            most[each.node] = max(most[each.node], each.by_host)
    for each in slow:
        each.by_host = min(each.by_host, most[each.node])


def _excused(finding: Finding, profiled: frozenset[int]) -> Finding:
    if finding.kind != "slow_rank" or not profiled.issuperset(finding.ranks):
        return finding
    words = "Profiling may leave a process slower until it is replaced, so no host is blamed."
    return replace(finding, suspect="profiler", advice=f"{finding.advice} {words}")


def _may_be_the_host(culprit: Culprit, evidence: Evidence) -> bool:
    """It must be steadily slower at the very work that its peers do."""
    if culprit.aspect in (INPUT, UNTIMED) or culprit.slow_share() < STEADY:
        return False
    cause = explain_culprit(culprit, evidence.measurements.profile, evidence.gpus)
    # A stage of one rank may just have more to do, unless its GPU or its host shows otherwise.
    return cause.blames_host if cause else culprit.aspect not in _WITHOUT_PEERS


def _gains(
    slow: list[_SlowRank], evidence: Evidence
) -> Iterator[tuple[dict[str, tuple[int, ...]], float]]:
    """The seconds a step that replacing the slowest node wins, then the two slowest, and so on."""
    by_node: dict[str, list[int]] = defaultdict(list)
    for each in sorted(slow, key=lambda each: -each.seconds):
        if each.by_host:
            by_node[each.node].append(each.rank)
    if not by_node:
        return
    measured, profile = evidence.measurements, evidence.measurements.profile
    loading = zeroed(profile.window.sections[:, profile.places("input")]).sum(1)
    others = (zeroed(busy_seconds(profile)) + loading)[:, ~measured.is_culprit]
    rest = float(usual(others.max(1, initial=0)))

    def longest(without: Collection[str]) -> float:
        return max(rest, *(each.seconds - each.by_host * (each.node in without) for each in slow))

    before, replaced = longest(()), {}
    for node, ranks in list(by_node.items())[:_MOST_HOSTS]:
        replaced[node] = tuple(sorted(ranks))
        yield dict(replaced), before - longest(replaced)


def _advised(
    finding: Finding,
    to_replace: dict[int, _SlowRank],
    choices: Sequence[SlowHosts],
    terms: EvictionTerms,
    step: float,
) -> Finding:
    if finding.kind != "slow_rank" or finding.suspect == "profiler":
        return finding
    if set(finding.ranks) <= set(terms.slow_anywhere):
        whose = f"the data and the work of {name_ranks(finding.ranks)}"
        return replace(finding, advice=f"Another host was no faster, so look at {whose}.")
    nodes = {to_replace[rank].node for rank in finding.ranks if rank in to_replace}
    if not nodes:
        return finding
    choice = next((each for each in choices if nodes <= each.ranks.keys()), None)
    if choice is None:
        words = "Evicting its host would win next to nothing, since other ranks take as long."
    else:
        hosts = [name(to_replace[ranks[0]].host) for ranks in choice.ranks.values()]
        words = (
            f"Evicting {listing(sorted(hosts))} would win back {percent(choice.share)} of each "
            f"step{_price(terms, choice.share, step)}. {_next_step(terms)}"
        )
    return replace(finding, advice=f"{finding.advice} {words}")


def _price(terms: EvictionTerms, share: float, step: float) -> str:
    if (cost := terms.cost(step)) is None or terms.restart_seconds is None:
        return ""
    price = f", for a restart of about {duration(terms.restart_seconds)}"
    if terms.steps_again is None:
        return f"{price} and the steps since the last checkpoint"
    if terms.steps_again:
        price += f" and up to {counted(terms.steps_again, 'step')} done again"
    return f"{price}, and so pay off within {duration(cost / share)}"


def _next_step(terms: EvictionTerms) -> str:
    if not terms.is_on:
        needs = "a spare node" + " and nvres.Resume" * (terms.steps_again is None)
        return f"With {needs}, nvres-run --evict-stragglers does that."
    if terms.obstacle:
        return f"--evict-stragglers cannot do that, since {terms.obstacle}."
    return "--evict-stragglers does that once the slowness has cost as much as the restart."
