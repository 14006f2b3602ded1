"""What a run's timeline adds to its findings: the preflight's verdicts, and evictions' results."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nvres.wire.views import PREFLIGHT_FAILURES, Event, Finding
from nvres_collector.analysis.ledger import Episode

_PREFLIGHT_REASONS = {
    "failed_preflight": "failed",
    "left_out_by_preflight": "left out",
    "doubted_by_preflight": "warning",
}


def with_host_events(episodes: Sequence[Episode], events: Sequence[Event]) -> Iterator[Episode]:
    """`events` are those that name hosts."""
    told: Sequence[str] = ()
    for episode in episodes:
        if episode.finding.kind == "preflight":  # The job could not start without these hosts.
            told = PREFLIGHT_FAILURES
            yield replace(episode, hosts=_hosts([e for e in events if e.verdict in told]))
        else:
            yield _after_eviction(episode, events)
    for verdict, reason in _PREFLIGHT_REASONS.items():
        if verdict not in told and (alike := [e for e in events if e.verdict == verdict]):
            first = alike[0]
            finding = Finding(
                kind="preflight",
                reason=reason,
                summary=first.text,
                advice=first.detail,
                evidence=tuple(event.text for event in alike[1:]),
                id=f"{verdict}-{first.number}",
            )
            yield Episode(finding, _hosts(alike), first.time, alike[-1].time)


def _after_eviction(episode: Episode, events: Sequence[Event]) -> Episode:
    """A slow rank's advice was written before its host was evicted."""
    finding = episode.finding
    if finding.kind != "slow_rank":
        return episode
    later = [
        event
        for event in events
        if event.kind == "member" and event.time >= episode.first_seen
        if not set(event.hosts).isdisjoint(episode.hosts)
    ]
    evictions = (e for e in later if e.verdict == "evicted" and set(e.ranks) & set(finding.ranks))
    if (eviction := next(evictions, None)) is None:
        return episode
    result = next(
        (e for e in later if e.number > eviction.number and e.hosts == eviction.hosts), None
    )
    outcome = f"Result: {result.text}." if result else "Whether that helped has not been checked."
    step = "Have the host looked at."
    if result and result.verdict == "given_back":
        step = "Look at the rank's own work, with `nvres profile`."
    advice = f"{', '.join(eviction.hosts)} was evicted. {outcome} {step}"
    return replace(episode, finding=replace(finding, advice=advice, restart_helps=None))


def _hosts(events: Sequence[Event]) -> tuple[str, ...]:
    return tuple(sorted({host for event in events for host in event.hosts}))
