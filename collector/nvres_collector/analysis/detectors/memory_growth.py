"""Memory that keeps growing, with the time that is left at this rate."""

from collections import defaultdict
from collections.abc import Iterator

from nvres.wire.memory import MemoryGrowth
from nvres.wire.text import counted, duration, name_ranks, plain, size
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence, name

_LEAST_SECONDS = 10.0
"""A cache that fills up grows too, so wait to see whether it levels off."""
_LEAST_SECONDS_AT_END = 4.0
_URGENT_SECONDS = 30.0
_HARMLESS_SECONDS = 7 * 24 * 3600.0


def detect(evidence: Evidence) -> Iterator[Finding]:
    symptoms = evidence.symptoms(MemoryGrowth)
    for of in ("host", "gpu"):
        growing = {r: s for r, s in symptoms.items() if s.of == of and s.grown and s.seconds}
        if growing and (finding := _judge(growing, evidence)):
            yield finding


def _judge(growing: dict[int, MemoryGrowth], evidence: Evidence) -> Finding | None:
    processes = {each.label: each for each in evidence.ranks if each.symptoms}
    left = _seconds_left(growing, {rank: processes[rank].host for rank in growing})
    fastest = max(map(_rate, growing.values()))
    ranks = sorted(rank for rank, each in growing.items() if _rate(each) >= fastest / 4)
    worst = min(ranks, key=lambda rank: (left[rank], -_rate(growing[rank])))
    has_ended = any(processes[rank].out for rank in ranks)
    patience = _LEAST_SECONDS_AT_END if has_ended else _LEAST_SECONDS
    is_lasting = max(growing[rank].seconds for rank in ranks) >= patience
    is_due = is_lasting or left[worst] < _URGENT_SECONDS or evidence.held("memory_growth")
    if not is_due or _HARMLESS_SECONDS < left[worst] < float("inf"):
        return None
    culprits = () if evidence.are_all(ranks) else tuple(ranks)
    named = next((growing[rank] for rank in (worst, *ranks) if growing[rank].holder), None)
    return _finding(culprits, growing[worst], named, left[worst])


def _rate(growth: MemoryGrowth) -> float:
    return growth.grown / max(growth.seconds, 1e-3)


def _seconds_left(growing: dict[int, MemoryGrowth], hosts: dict[int, str]) -> dict[int, float]:
    """The ranks of a host draw on the same memory."""
    pools = {rank: hosts[rank] if each.of == "host" else rank for rank, each in growing.items()}
    rates: dict[object, float] = defaultdict(float)
    for rank, each in growing.items():
        rates[pools[rank]] += _rate(each)
    return {
        rank: float("inf") if each.free is None else each.free / rates[pools[rank]]
        for rank, each in growing.items()
    }


def _finding(
    ranks: tuple[int, ...], growth: MemoryGrowth, named: MemoryGrowth | None, left: float
) -> Finding:
    who = name_ranks(ranks) if ranks else "every rank"
    memory = "host memory" if growth.of == "host" else "GPU memory"
    pace = f"{size(_rate(growth))} a second"
    if growth.steps:
        pace = f"{size(growth.grown / growth.steps)} a step"
    summary = f"the {memory} of {who} grows by {pace}"
    advice = "Look for what is kept from every step, such as outputs, or a loss with its graph."
    if named:
        summary += f", kept in {name(named.holder)}" + (
            f" at {named.location}" if named.location else ""
        )
        advice = "Stop keeping something from every step there, or keep only numbers (.item())."
    evidence = [
        f"it grew by {size(growth.grown)} in {duration(growth.seconds)} "
        f"({counted(growth.steps, 'step')}), to {size(growth.used)}"
    ]
    if growth.free is not None:
        summary += f"; at this rate it runs out in {duration(left)}"
        evidence.append(f"{size(growth.free)} is free")
    return Finding(
        kind="memory_growth",
        ranks=ranks,
        location=named.location if named else None,
        summary=plain(summary),
        advice=f"{advice} A restart only puts the end off.",
        evidence=tuple(evidence),
        restart_helps=False,
    )
