"""Puts into words the hang that control has detected."""

from collections.abc import Iterator

from nvres.wire.text import name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence


def detect(evidence: Evidence) -> Iterator[Finding]:
    if (hang := evidence.hang) is None:
        return
    by_initial_rank = {rank.initial_rank: rank for rank in evidence.ranks}
    stuck = [by_initial_rank[initial_rank] for initial_rank in hang.culprits]
    first, ranks = stuck[0], tuple(sorted(rank.label for rank in stuck))
    lines = [f"the job has stood still for {hang.seconds:.0f} s"]
    if any(rank.pulse and rank.pulse.device == "waiting" for rank in stuck):
        lines.append("no GPU is known to be short of the collective, so none is singled out")
    elif hang.is_behind:
        lines.append(f"rank {first.label} never reached the collective that others are in")
    if first.stack:
        lines.append(first.stack)

    subject = name_ranks(ranks) if len(ranks) == 1 else f"each of {name_ranks(ranks)}"
    waiting = len(hang.waiting)
    others = {0: "", 1: "; 1 rank waits"}.get(waiting, f"; {waiting} ranks wait")
    yield Finding(
        kind="hang",
        ranks=ranks,
        section=first.pulse.section if first.pulse else None,
        cost=1.0,
        summary=f"{subject} is {hang.where}{others}",
        advice="See `nvres stacks`, then restart; leave out the rank if it hangs again.",
        evidence=tuple(lines),
        restart_helps=True,
    )
