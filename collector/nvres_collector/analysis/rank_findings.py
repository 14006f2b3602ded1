"""Puts culprits into words."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import expm1

import numpy as np

from nvres.wire.telemetry import GpuReading
from nvres.wire.text import duration, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis import causes
from nvres_collector.analysis.causes import Cause
from nvres_collector.analysis.comparison import HISTORY, INPUT, UNTIMED
from nvres_collector.analysis.culprits import Culprit
from nvres_collector.analysis.judge import WARM_UP, Judge
from nvres_collector.analysis.phrases import listing, name, percent, slower
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.window import OUTSIDE

_MOST_APART = 16
"""Findings of one kind. Further culprits share one more."""
_STEADY = 0.7
_NO_RESTART = "A restart in place would not help."
_ADVICE = {
    "input": "Check this rank's share of the data, the storage it reads and its loader's workers.",
    "untimed": "Look for what only this rank does, such as logging; a section round it will show.",
    "host": "Look for other processes on the host and check its cooling, or go on without it.",
    "other": "Look for another process on its GPU or its cores, and for work that only it does. "
    "If there is none, go on without its host.",
}


def findings(judge: Judge, gpus: Mapping[int, GpuReading]) -> list[Finding]:
    culprits, seats = judge.verdict.blame.culprits, judge.standing.seats
    if not culprits:
        return []
    ranks_on = Counter(seat.host for seat in seats)
    found = []
    for of_input in (False, True):
        by_host: dict[str, list[Culprit]] = defaultdict(list)
        for culprit in culprits:
            if (culprit.aspect == INPUT) == of_input:
                by_host[seats[culprit.column].host].append(culprit)
        cases: list[tuple[list[Culprit], str | None]] = []
        for host, slow in by_host.items():
            if host and len(slow) == ranks_on[host] > 1:
                cases.append((slow, host))
            else:
                cases += [([culprit], None) for culprit in slow]
        if len(cases) > _MOST_APART:
            # In the order of their ranks, so that a finding keeps its ranks while costs waver.
            cases.sort(key=lambda case: min(culprit.column for culprit in case[0]))
            rest = [culprit for slow, _ in cases[_MOST_APART:] for culprit in slow]
            cases[_MOST_APART:] = [(sorted(rest, key=lambda culprit: -culprit.excess), None)]
        found += [_finding(slow, host, judge, gpus) for slow, host in cases]
    return found


def _finding(
    slow: list[Culprit], host: str | None, judge: Judge, gpus: Mapping[int, GpuReading]
) -> Finding:
    """The first of `slow` is the worst, and speaks for the others."""
    standing, worst = judge.standing, slow[0]
    ranks = sorted(standing.seats[culprit.column].rank for culprit in slow)
    cause = causes.of_culprit(worst, standing, gpus)
    place = _section(worst, standing)
    section = None if place is None else standing.names[place]
    evidence = _evidence(worst, place, judge)
    seat = standing.seats[worst.column]
    if (gpu := gpus.get(seat.rank)) and (reading := causes.describe_gpu(gpu)):
        evidence.append(f"its GPU: {reading}")
    if len(slow) > 1:
        evidence.insert(0, f"the worst is rank {seat.rank}")
    if hosts := sorted({standing.seats[culprit.column].host for culprit in slow} - {""}):
        evidence.append(f"on {listing([name(each) for each in hosts])}")
    survived = judge.restarted and worst.named_for > judge.window.samples > WARM_UP
    if survived:
        evidence.append("it was slow before the last restart too")

    advice = _ADVICE.get(worst.aspect.kind) or _ADVICE["host" if host else "other"]
    is_lasting = bool(cause or host or survived or worst.aspect in (INPUT, UNTIMED))
    return Finding(
        kind="slow_input" if worst.aspect == INPUT else "slow_rank",
        ranks=tuple(ranks),
        section=section,
        cost=judge.window.share_of_step(worst.excess),
        summary=_summary(worst, ranks, host, section, cause),
        advice=f"{cause.advice if cause else advice} {_NO_RESTART * is_lasting}".strip(),
        evidence=tuple(evidence),
        restart_helps=False if is_lasting else None,
    )


def _section(culprit: Culprit, standing: Standing) -> int | None:
    if culprit.aspect in (UNTIMED, HISTORY) or culprit.aspect.section is not None:
        return culprit.aspect.section
    return standing.worst_section(culprit.column, "input" if culprit.aspect == INPUT else "work")


def _summary(
    worst: Culprit, ranks: list[int], host: str | None, section: str | None, cause: Cause | None
) -> str:
    who = f"all of {name(host)} ({name_ranks(ranks)})" if host else name_ranks(ranks)
    one, up_to = bool(host) or len(ranks) == 1, "up to " * (len(ranks) > 1)
    if worst.aspect == INPUT:
        what = f"wait{'s' * one} {up_to}{duration(worst.excess)} a step longer for input"
    else:
        what = f"{'is' if one else 'are'} {up_to}{slower(worst.slower)}"
        if worst.aspect == HISTORY:
            what += " than it used to be" if worst.slower < 0.995 else " as it used to be"
        elif worst.aspect == UNTIMED:
            what += ", outside any section"
        elif section is not None and cause is None:
            what += f", mostly in {name(section)}"
    return f"{who} {what}" + (f": {cause.words}" if cause else "")


def _evidence(culprit: Culprit, place: int | None, judge: Judge) -> list[str]:
    standing, column = judge.standing, culprit.column
    own, theirs = standing.own[:, column], standing.theirs[:, column]
    seat, peers = standing.seats[column], int(standing.peers.sizes[column]) - 1
    against = f"{peers} peer{'s' * (peers > 1)}" if peers else "its own past"
    lines = [
        f"{duration(culprit.excess)} a step lost against {against}"
        + (f" in {name(seat.group)}" if peers and seat.group is not None else "")
        + f", on the {'GPU' if seat.on_gpu else 'CPU'} clock" * judge.knows_clock
        + (", per unit of work" if judge.has_units else "")
        + f", over {np.isfinite(culprit.gaps).sum()} samples"
    ]
    shown = OUTSIDE if culprit.aspect == UNTIMED else place
    if shown is not None and own[shown] > theirs[shown]:
        where = "outside sections" if place is None else name(standing.names[place])
        lines.append(f"{where}: {duration(own[shown])}, and its peers {duration(theirs[shown])}")
    if (share := culprit.slow_share()) < _STEADY:
        lines.append(f"it comes and goes: slow on {percent(share)} of the samples")
    waits, their_waits = (float(standing.total("wait", seconds)) for seconds in (own, theirs))
    if their_waits > waits:
        lines.append(f"its peers wait {duration(their_waits)} a step, and it {duration(waits)}")
    if culprit.aspect.kind == "section":
        lines.append("its peers may spend that time waiting for it, inside another section")
    if peers and (lately := expm1(judge.history.lately[column])) > max(culprit.slower, 0.1) / 2:
        lines.append(f"against its own past it is {slower(lately)}")
    if np.fmax.reduce(standing.working) > 1.05 * standing.working[column]:
        lines.append("others take longer still, so a fix to this alone may win back less")
    return lines
