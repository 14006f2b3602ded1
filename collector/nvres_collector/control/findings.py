"""The findings that hold now, and the timeline's record of their coming and going."""

from nvres.wire.text import name_ranks
from nvres.wire.views import Finding
from nvres_collector.control.job import Job


def refresh(job: Job) -> bool:
    """Whether any came or went."""
    hang = (job.hang.finding,) if job.hang else ()
    now = (*hang, *_unhealthy(job), *job.scores.findings)
    before = {_identity(finding): finding for finding in job.findings}
    for finding in now:
        if before.pop(_identity(finding), None) is None and finding.kind != "unhealthy":
            job.record("finding", finding.summary, finding.ranks, "\n".join(finding.evidence))
    for finding in before.values():
        if finding.kind != "unhealthy" and not job.over:  # Health has events of its own.
            job.record("cleared", f"no longer: {finding.summary}", finding.ranks)
    changed = bool(before) or len(now) != len(job.findings)
    job.findings = now
    return changed


def _identity(finding: Finding) -> object:
    return finding.kind, finding.ranks


def _unhealthy(job: Job) -> list[Finding]:
    failing: dict[tuple[str, str, str | None], list[int]] = {}
    for member in job.live():
        for health in job.presence(member).health.values():
            if health.status == "fail":
                key = health.check, health.detail, health.broken
                failing.setdefault(key, []).append(member.label)
    advice = {
        "hardware": "Restart without this host, and have its hardware looked at.",
        "process": "The rank needs a new process; under nvres-run a restart gives it one.",
        None: "Look at the host. Restart without it if the job suffers.",
    }
    return [
        Finding(
            kind="unhealthy",
            ranks=tuple(sorted(ranks)),
            summary=f"check {check} fails on {name_ranks(ranks)}" + (detail and f": {detail}"),
            advice=advice[broken],
            restart_helps=broken == "process",
        )
        for (check, detail, broken), ranks in list(failing.items())[:32]
    ]
