"""A whole run in figures. As JSON this is a public format: add fields, never change them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from nvres.wire.views import ENDED_STATES, Finding, Restart, RunState, Snapshot, View
from nvres_collector.analysis.ledger import ENDINGS, STRAGGLERS, Episode, Ledger, is_slowdown
from nvres_collector.journal.host_events import with_host_events
from nvres_collector.journal.layout import JournalError
from nvres_collector.journal.reader import Journal

_SHORT_RUN_SECONDS = 60
_SECONDS_TO_CLEAR = 3.0
_SMALL_FILE_BYTES = 16 * 1024 * 1024


class TimeSpent(View, frozen=True, kw_only=True):
    """In seconds. The parts add up to `total`."""

    total: float
    training: float
    startup: float
    stragglers: float
    other_slowdowns: float
    hangs: float
    restarts: float
    repeated_steps: float | None
    """Unknown for a job that restarted and does not number its steps."""
    stalls: float = 0
    """The pauses that `stall` findings explain."""


class RunFinding(Finding, frozen=True, kw_only=True):
    hosts: tuple[str, ...] = ()
    first_seen: float | None = None
    last_seen: float | None = None
    seconds: float | None = None
    """For how long it held."""


class HostRecord(View, frozen=True, kw_only=True):
    host: str
    faults: dict[str, int]
    """By cause."""
    slow_seconds: float
    failed_health_check: bool
    faults_in_other_runs: int


class RunReport(View, frozen=True, kw_only=True):
    schema: int = 1
    job: str
    run: str
    state: RunState
    live: bool
    simulated: bool
    started: float
    generation: int
    world_size: int
    step: int | None
    outcome: str | None
    time_spent: TimeSpent
    goodput: float | None
    """As in the run's last status."""
    paused_seconds: float | None
    """The part of `time_spent.training` in which no step ran, as for an evaluation."""
    repeated_steps: int | None
    findings: tuple[RunFinding, ...]
    restart_count: int
    restarts: tuple[Restart, ...]
    """The last 200."""
    hosts: tuple[HostRecord, ...]
    """Those that failed or were slow, the worst first."""
    scored: int
    notes: tuple[str, ...]


def report_on(journal: Journal, others: Iterable[Path], is_live: bool) -> RunReport:
    """`others` are further journals, searched for faults on the same hosts."""
    last, ledger, _ = final_totals(journal)
    if last.time - last.started < _SHORT_RUN_SECONDS:
        _score_again(journal, last, ledger)
    about_hosts = [event for event in journal.events() if event.hosts]
    episodes = with_host_events(_worth_telling(ledger, last), about_hosts)
    return RunReport(
        job=last.job,
        run=last.run,
        state=last.state,
        live=is_live and last.state not in ENDED_STATES,
        simulated=last.simulated,
        started=last.started,
        generation=last.generation,
        world_size=last.world_size,
        step=last.step,
        outcome=last.outcome or None,
        time_spent=time_spent(ledger, max(ledger.seen - last.started, 0)),
        goodput=ledger.goodput(),
        paused_seconds=ledger.pauses(),
        repeated_steps=ledger.repeats.steps if ledger.knows_repeats else None,
        findings=tuple(map(_run_finding, episodes)),
        restart_count=last.restart_count,
        restarts=last.restarts,
        hosts=_hosts(ledger, others),
        scored=ledger.scored,
        notes=ledger.notes,
    )


def time_spent(ledger: Ledger, total: float) -> TimeSpent:
    booked = sum(ledger.seconds.values()) + ledger.stalls.seconds
    total = max(total, booked)
    rest = total - booked
    repeated = min(ledger.repeats.seconds, rest)
    return TimeSpent(
        total=total,
        training=rest - repeated,
        startup=ledger.seconds.get("startup", 0.0),
        stragglers=ledger.seconds.get("stragglers", 0.0),
        other_slowdowns=ledger.seconds.get("other_slowdowns", 0.0),
        hangs=ledger.seconds.get("hangs", 0.0),
        restarts=ledger.seconds.get("restarts", 0.0),
        repeated_steps=repeated if ledger.knows_repeats else None,
        stalls=ledger.stalls.seconds,
    )


def final_totals(journal: Journal) -> tuple[Snapshot, Ledger, Restart | None]:
    """The last snapshot, the ledger up to it, and the fault that ended the run if one did."""
    last, ledger, state = journal.last_snapshot(), journal.ledger(), journal.decisions()
    ledger.add(last)
    fatal = state.recovery.record if state.recovery and last.state == "failed" else None
    if fatal and fatal.generation > ledger.settled:
        ledger.blame(fatal, last.world_size)
    return last, ledger, fatal


def _score_again(journal: Journal, last: Snapshot, ledger: Ledger) -> None:
    """A run can be over before the live scorer has made up its mind."""
    has_slowdown = any(is_slowdown(each.finding) for each in ledger.episodes)
    if has_slowdown or journal.path.stat().st_size > _SMALL_FILE_BYTES:
        return
    from nvres_collector.analysis.scorer import score_recording

    hosts = {view.rank: view.host for view in last.ranks if view.rank is not None}
    scores = score_recording(journal.batches(), hosts)
    training = max(ledger.seen - last.started - sum(ledger.seconds.values()), 0)
    ledger.add_slowdowns(scores.findings, training)
    for finding in scores.findings:
        named = tuple(sorted({hosts[rank] for rank in finding.ranks if rank in hosts}))
        ledger.episodes.append(Episode(finding, named, last.started, ledger.seen, training))
    ledger.scored = sum(rank.score is not None for rank in scores.ranks.values())
    ledger.notes = scores.notes


def _worth_telling(ledger: Ledger, last: Snapshot) -> list[Episode]:
    """What ended the job comes first. Some findings turn out to be mistaken, by passing."""
    noticed = (each.time + (each.phases.detect or 0) for each in last.restarts)
    ends = (ledger.seen, *noticed)
    stalls = {each.finding.location for each in ledger.episodes if each.finding.kind == "stall"}

    def was_mistaken(episode: Episode) -> bool:
        """Memory that levelled off was a cache, and a hang on a stall's line was that stall."""
        kind, line = episode.finding.kind, episode.finding.location
        has_passed = all(abs(end - episode.last_seen) > _SECONDS_TO_CLEAR for end in ends)
        is_stall = kind == "hang" and line is not None and line in stalls
        return has_passed and (kind == "memory_growth" or is_stall)

    def has_ended_job(episode: Episode) -> bool:
        is_last = last.state == "failed" and episode.last_seen == ledger.seen
        return is_last and episode.finding.kind in ENDINGS

    kept = (each for each in ledger.episodes if not was_mistaken(each))
    return sorted(kept, key=has_ended_job, reverse=True)


def _run_finding(episode: Episode) -> RunFinding:
    return RunFinding(
        **asdict(episode.finding),
        hosts=episode.hosts,
        first_seen=episode.first_seen,
        last_seen=episode.last_seen,
        seconds=episode.seconds,
    )


def _hosts(ledger: Ledger, others: Iterable[Path]) -> tuple[HostRecord, ...]:
    held: dict[tuple[str, str, tuple[int, ...]], float] = defaultdict(float)
    """By host, kind and ranks, since a finding that comes back has a new episode."""
    for episode in ledger.episodes:
        for host in episode.hosts:
            held[host, episode.finding.kind, episode.finding.ranks] += episode.seconds
    unhealthy = {host for host, kind, _ in held if kind == "unhealthy"}
    slow: dict[str, float] = {}
    for (host, kind, _), seconds in held.items():
        if kind in STRAGGLERS:
            slow[host] = max(slow.get(host, 0), seconds)
    suspects = sorted({*ledger.faults, *slow, *unhealthy})
    elsewhere = Counter(_faulty_hosts(others)) if suspects else Counter()
    records = (
        HostRecord(
            host=host,
            faults=ledger.faults.get(host, {}),
            slow_seconds=slow.get(host, 0.0),
            failed_health_check=host in unhealthy,
            faults_in_other_runs=elsewhere[host],
        )
        for host in suspects
    )
    return tuple(sorted(records, key=lambda r: (-sum(r.faults.values()), -r.slow_seconds)))


def _faulty_hosts(paths: Iterable[Path]) -> Iterator[str]:
    """Each host once for each of its faults."""
    for path in paths:
        with suppress(JournalError), Journal(path) as journal:
            failed = journal.record().state == "failed"
            ledger = final_totals(journal)[1] if failed else journal.ledger()
            for host, causes in ledger.faults.items():
                yield from [host] * sum(causes.values())
