"""Ranks whose health checks fail. Ranks that fail in the same way share one finding."""

from collections import defaultdict
from collections.abc import Iterator

from nvres.wire.telemetry import Health
from nvres.wire.text import name_ranks
from nvres.wire.views import Finding
from nvres_collector.analysis.evidence import Evidence

_MOST_FINDINGS = 32
_ADVICE = {
    "hardware": "Restart without this host, and have its hardware looked at.",
    "process": "The rank needs a new process; under nvres-run a restart gives it one.",
    None: "Look at the host. Restart without it if the job suffers.",
}


def detect(evidence: Evidence) -> Iterator[Finding]:
    failing: dict[Health, list[int]] = defaultdict(list)
    for rank in evidence.ranks:
        for health in rank.health:
            if health.status == "fail" and rank.out is None:
                failing[health].append(rank.label)
    for health, ranks in list(failing.items())[:_MOST_FINDINGS]:
        detail = f": {health.detail}" if health.detail else ""
        yield Finding(
            kind="unhealthy",
            reason=health.check,
            ranks=tuple(sorted(ranks)),
            summary=f"check {health.check} fails on {name_ranks(ranks)}{detail}",
            advice=_ADVICE[health.broken],
            restart_helps=health.broken == "process",
        )
