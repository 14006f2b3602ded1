"""Ranks that work more slowly than their peers, or than they used to."""

import shlex
from collections import Counter, defaultdict
from math import expm1

import numpy as np

from nvres.wire.text import duration, listing, name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import (
    INPUT,
    LIKE_STAGES,
    OUTSIDE,
    OWN_PAST,
    UNTIMED,
    StepProfile,
)
from nvres_collector.analysis.evidence import (
    Evidence,
    Explanation,
    describe_gpu,
    explain_culprit,
    name,
    percent,
    slower,
)
from nvres_collector.analysis.measurements import STEADY, WARM_UP, Culprit, Measurements

_MOST_FINDINGS = 16
"""Culprits beyond so many findings of one kind share one more."""
_NO_RESTART = "A restart in place would not help."
_ADVICE = {
    "input": "Check this rank's share of the data, the storage it reads and its loader's workers.",
    "untimed": "Look for what only this rank does, such as logging; a section round it will show.",
    "host": "Look for other processes on the host and check its cooling.",
    "other": "Look for another process on its GPU or its cores, and for work that only it does.",
}


def detect(evidence: Evidence) -> list[Finding]:
    culprits = [each for each in evidence.measurements.culprits if each.aspect != INPUT]
    return describe_culprits("slow_rank", culprits, evidence)


def describe_culprits(kind: str, culprits: list[Culprit], evidence: Evidence) -> list[Finding]:
    """One finding for each culprit, or for each host on which all ranks are culprits."""
    ranks = evidence.measurements.profile.ranks
    # A `stall` says of a rank that is slow now and then where it pauses, and how often.
    stalling = {rank for each in evidence.previous if each.kind == "stall" for rank in each.ranks}
    culprits = [
        each
        for each in culprits
        if ranks[each.column].rank not in stalling or each.slow_share() >= STEADY
    ]
    if not culprits:
        return []
    ranks_on = Counter(scored.host for scored in ranks)
    by_host: dict[str, list[Culprit]] = defaultdict(list)
    for culprit in culprits:
        by_host[ranks[culprit.column].host].append(culprit)
    cases: list[tuple[list[Culprit], str | None]] = []
    for host, slow in by_host.items():
        if host and len(slow) == ranks_on[host] > 1:
            cases.append((slow, host))
        else:
            cases += [([culprit], None) for culprit in slow]
    if len(cases) > _MOST_FINDINGS:
        # In the order of their ranks, so that a finding keeps its ranks while costs waver.
        cases.sort(key=lambda case: min(ranks[each.column].rank for each in case[0]))
        rest = [culprit for slow, _ in cases[_MOST_FINDINGS:] for culprit in slow]
        cases[_MOST_FINDINGS:] = [(sorted(rest, key=lambda culprit: -culprit.excess), None)]
    return [_finding(kind, slow, host, evidence, len(ranks_on) > 1) for slow, host in cases]


def _finding(
    kind: str, slow: list[Culprit], host: str | None, evidence: Evidence, has_other_hosts: bool
) -> Finding:
    """The first of `slow` is the worst, and speaks for the others."""
    measured, gpus = evidence.measurements, evidence.gpus
    profile, worst = measured.profile, slow[0]
    ranks = sorted(profile.ranks[culprit.column].rank for culprit in slow)
    cause = explain_culprit(worst, profile, gpus)
    place = _section(worst, profile)
    section = None if place is None else profile.names[place]
    lines = _evidence(worst, place, measured)
    scored = profile.ranks[worst.column]
    if (gpu := gpus.get(scored.rank)) and (reading := describe_gpu(gpu)):
        lines.append(f"its GPU: {reading}")
    if len(slow) > 1:
        lines.insert(0, f"the worst is rank {scored.rank}")
    if hosts := sorted({profile.ranks[culprit.column].host for culprit in slow} - {""}):
        lines.append(f"on {listing([name(each) for each in hosts])}")
    survived = measured.restarted and worst.named_for > measured.window.samples > WARM_UP
    if survived:
        lines.append("it was slow before the last restart too")

    advice = _ADVICE.get(worst.aspect.kind) or _ADVICE["host" if host else "other"]
    advice = cause.advice if cause else advice
    if kind == "slow_rank":
        advice += " `nvres profile` shows where it loses the time."
        may_be_host = cause.blames_host if cause else worst.aspect != UNTIMED
        if may_be_host and scored.host and has_other_hosts:
            command = f"nvres restart --exclude-host {shlex.quote(name(scored.host))}"
            advice += f" If its host is at fault, `{command}` goes on without it."
    is_lasting = bool(cause or host or survived or worst.aspect in (INPUT, UNTIMED))
    return Finding(
        kind=kind,
        ranks=tuple(ranks),
        section=section,
        cost=measured.cost(worst),
        summary=_summary(worst, ranks, host, section, cause),
        advice=f"{advice} {_NO_RESTART * is_lasting}".strip(),
        evidence=tuple(lines),
        restart_helps=False if is_lasting else None,
        suspect="hardware" if cause and cause.is_hardware else None,
    )


def _section(culprit: Culprit, profile: StepProfile) -> int | None:
    if culprit.aspect in (UNTIMED, OWN_PAST, LIKE_STAGES) or culprit.aspect.section is not None:
        return culprit.aspect.section
    return profile.worst_section(culprit.column, "input" if culprit.aspect == INPUT else "work")


def _summary(
    worst: Culprit,
    ranks: list[int],
    host: str | None,
    section: str | None,
    cause: Explanation | None,
) -> str:
    who = f"all of {name(host)} ({name_ranks(ranks)})" if host else name_ranks(ranks)
    one, up_to = bool(host) or len(ranks) == 1, "up to " * (len(ranks) > 1)
    if worst.aspect == INPUT:
        what = f"wait{'s' * one} {up_to}{duration(worst.excess)} a step longer for input"
    else:
        what = f"{'is' if one else 'are'} {up_to}{slower(worst.slower)}"
        if worst.aspect == OWN_PAST:
            what += " than it used to be" if worst.slower < 0.995 else " as it used to be"
        elif worst.aspect == LIKE_STAGES:
            what += f" {'than' if worst.slower < 0.995 else 'as'} other stages of the same layers"
        elif worst.aspect == UNTIMED:
            what += ", outside any section"
        elif section is not None and cause is None:
            what += f", mostly in {name(section)}"
    return f"{who} {what}" + (f": {cause.words}" if cause else "")


def _evidence(culprit: Culprit, place: int | None, measured: Measurements) -> list[str]:
    profile, column = measured.profile, culprit.column
    own, theirs = profile.beside_peers(column, culprit.samples)
    scored, peers = profile.ranks[column], int(profile.peers.sizes[column]) - 1
    against = f"{peers} peer{'s' * (peers > 1)}" if peers else "its own past"
    if culprit.aspect == LIKE_STAGES:
        against = f"the slowest other stage with the layers of {name(scored.group)}"
    lines = [
        f"{duration(culprit.excess)} a step lost against {against}"
        + (f" in {name(scored.group)}" if peers and scored.group is not None else "")
        + f", on the {'GPU' if scored.on_gpu else 'CPU'} clock" * measured.knows_clock
        + (", per unit of work" if measured.has_units else "")
        + f", over {np.isfinite(culprit.gaps).sum()} samples"
    ]
    shown = OUTSIDE if culprit.aspect == UNTIMED else place
    if shown is not None and own[shown] > theirs[shown]:
        where = "outside sections" if place is None else name(profile.names[place])
        lines.append(f"{where}: {duration(own[shown])}, and its peers {duration(theirs[shown])}")
    if (share := culprit.slow_share()) < STEADY:
        lines.append(f"it comes and goes: slow on {percent(share)} of the samples")
    waits, their_waits = (float(profile.total("wait", seconds)) for seconds in (own, theirs))
    if their_waits > waits:
        lines.append(f"its peers wait {duration(their_waits)} a step, and it {duration(waits)}")
    if culprit.aspect.kind == "section":
        lines.append("its peers may spend that time waiting for it, inside another section")
    if peers and (lately := expm1(measured.baseline.lately[column])) > max(culprit.slower, 0.1) / 2:
        lines.append(f"against its own past it is {slower(lately)}")
    if np.fmax.reduce(profile.working) > 1.05 * profile.working[column]:
        lines.append("others take longer still, so a fix to this alone may win back less")
    return lines
