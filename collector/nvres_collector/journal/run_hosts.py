"""What one run says of its hosts. `host_store.py` keeps this summary.

It is a stored format: a field may be added, with a default, and never renamed or removed.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from nvres.wire.text import clip, duration
from nvres.wire.views import BLAMELESS_CAUSES, Event, Finding, Restart, Snapshot
from nvres_collector.analysis.ledger import Episode, Ledger
from nvres_collector.journal.reader import Journal
from nvres_collector.journal.report import final_totals

_SNAPSHOTS_READ = 8
_WORDS_CHARS = 200
_LONG_RUN_SECONDS = 600
_SLOW_SECONDS = 60

IncidentKind = Literal["failed_preflight", "failed_check", "fault", "slow"]


class Incident(Struct, frozen=True, omit_defaults=True):
    """Something that may be a host's fault, and that its run did not take back."""

    kind: IncidentKind
    host: str
    time: float
    words: str
    place: int | None = None
    """The host's first rank, if the script may be the cause: it does the same at the same place."""


class RunHosts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    run: str
    started: float
    updated: float
    seconds: dict[str, float] = {}
    """For every host of the run, for how long it had ranks."""
    faults: dict[str, dict[str, int]] = {}
    """As in the run's report."""
    slow_seconds: dict[str, float] = {}
    counts: dict[str, dict[str, int]] = {}
    """By a verdict that is against hosts, and then by host."""
    incidents: tuple[Incident, ...] = ()
    passed_preflight: dict[str, float] = {}
    """When each did."""
    ran_well: tuple[str, ...] = ()


def summarise(journal: Journal) -> RunHosts:
    last, ledger, fatal = final_totals(journal)
    places = _Places(_spans(journal, last))
    if last.simulated or (last.job == "demo" and len(places.seconds) <= 1):
        return RunHosts(run=last.run, started=last.started, updated=last.time)
    verdicts = [event for event in journal.events() if event.verdict]
    lost = {host for each in verdicts if each.verdict == "fell_silent" for host in each.hosts}
    slowdowns = _slowdowns(ledger, verdicts)
    restarts = (*last.restarts, fatal) if fatal else last.restarts
    found = [
        *_of_verdicts(verdicts, slowdowns, places),
        *_faults(restarts, last.world_size, places, lost),
        *_slow(slowdowns, ledger.seen - last.started, places),
    ]
    slow_seconds = _slow_seconds(slowdowns)
    troubled = {*ledger.faults, *slow_seconds, *(each.host for each in found)}
    judged = (host for event in verdicts for host in event.hosts)
    seconds = dict.fromkeys((*troubled, *judged), 0.0) | places.seconds
    is_finished = last.state == "finished" and ledger.has_trained
    return RunHosts(
        run=last.run,
        started=last.started,
        updated=last.time,
        seconds=seconds,
        faults=ledger.faults,
        slow_seconds=slow_seconds,
        counts=_counts(verdicts),
        incidents=_not_of_most(found, len(seconds)),
        passed_preflight={
            host: each.time
            for each in verdicts
            if each.verdict == "passed_preflight"
            for host in each.hosts
        },
        ran_well=tuple(
            host
            for host in sorted(places.to_the_end - troubled)
            if is_finished or (ledger.has_trained and seconds[host] >= _LONG_RUN_SECONDS)
        ),
    )


def _spans(journal: Journal, last: Snapshot) -> Iterator[tuple[Snapshot, float]]:
    """Hosts come and go only at restarts. Each snapshot has the seconds for which it stands."""
    began = last.started
    for restart in last.restarts[:: len(last.restarts) // _SNAPSHOTS_READ + 1]:
        if before := journal.snapshot(restart.time):
            yield before, max(restart.time - began, 0)
            began = restart.time
    yield last, max(last.time - began, 0)


class _Places:
    """Which hosts had which ranks."""

    def __init__(self, spans: Iterable[tuple[Snapshot, float]]) -> None:
        self.seconds: dict[str, float] = {}
        self.ranks: dict[str, list[int]] = {}
        """Those that it had at first."""
        self.to_the_end: set[str] = set()
        for snapshot, seconds in spans:
            ranks = defaultdict(list)
            for view in snapshot.ranks:
                if view.rank is not None:
                    ranks[view.host].append(view.rank)
                elif view.state == "lost" and view.host not in self.seconds:
                    ranks[view.host].append(view.initial_rank)
            for host in ranks:
                self.seconds[host] = self.seconds.get(host, 0) + seconds
            self.ranks = ranks | self.ranks
            self.to_the_end = {view.host for view in snapshot.ranks if view.rank is not None}

    def of(self, host: str, ranks: Sequence[int]) -> int:
        return min(self.ranks.get(host) or ranks or [0])

    def of_slow(self, host: str, ranks: Sequence[int]) -> int | None:
        """No script slows just the ranks of one host, if that has several."""
        is_whole = len(ranks) == len(self.ranks.get(host, ())) > 1
        return None if is_whole and len(self.ranks) > 1 else self.of(host, ranks)


def _counts(verdicts: Iterable[Event]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for event in verdicts:
        if event.verdict == "given_back":
            counts["evicted"] -= Counter(event.hosts)
        elif event.verdict in ("failed_preflight", "failed_check", "evicted"):
            counts[event.verdict].update(event.hosts)
    return {verdict: dict(hosts) for verdict, hosts in counts.items()}


def _standing(verdicts: Iterable[Event]) -> list[tuple[str, Event]]:
    """The verdicts against hosts that no later one took back. Each rank has checks of its own."""
    standing: dict[tuple[str, str], list[Event]] = defaultdict(list)
    taken_back = {"given_back": "evicted", "passed_check": "failed_check"}
    for event in verdicts:
        for host in event.hosts:
            if event.verdict in ("failed_preflight", "failed_check", "evicted"):
                standing[event.verdict, host].append(event)
            elif event.verdict in taken_back:
                del standing[taken_back[event.verdict], host][-1:]
    return [(host, events[-1]) for (_, host), events in standing.items() if events]


def _of_verdicts(
    verdicts: Iterable[Event], slowdowns: Iterable[Episode], places: _Places
) -> Iterator[Incident]:
    """An eviction shows only slowness: it may be unchecked, or its restart may have cured that."""
    throttled = {each.hosts for each in slowdowns if _is_of_hardware(each.finding)}
    for host, event in _standing(verdicts):
        words = clip(event.text, _WORDS_CHARS)
        if event.verdict in ("failed_preflight", "failed_check"):
            yield Incident(event.verdict, host, event.time, words)
        else:
            place = None if (host,) in throttled else places.of_slow(host, event.ranks)
            yield Incident("slow", host, event.time, words, place)


def _is_of_hardware(finding: Finding | None) -> bool:
    return finding is not None and finding.suspect == "hardware"


def _faults(
    restarts: Iterable[Restart], world_size: int, places: _Places, lost: Container[str]
) -> Iterator[Incident]:
    for each in restarts:
        is_blamed = each.blames_host and each.cause not in BLAMELESS_CAUSES
        if not (is_blamed and len(each.hosts) == 1 and len(each.ranks) < max(world_size, 2)):
            continue
        [host], words = each.hosts, clip(each.detail or each.cause, _WORDS_CHARS)
        is_hardware = host in lost or _is_of_hardware(each.finding)
        place = None if is_hardware else places.of(host, each.ranks)
        # A signal may be anyone's, and a failed check may be the script's own.
        is_diagnosed = each.finding is not None and each.finding.reason != "killed"
        if is_diagnosed or each.cause == "hang" or place is None:
            yield Incident("fault", host, each.time, words, place)


def _slowdowns(ledger: Ledger, verdicts: Iterable[Event]) -> list[Episode]:
    """Ranks that were slow on a host that was given back are slow wherever they run.

    Nor does the time count for which the profiler may be to blame.
    """
    acquitted = {host for each in verdicts if each.verdict == "given_back" for host in each.hosts}
    slow = [each for each in ledger.episodes if each.finding.kind == "slow_rank"]
    ranks = {n for each in slow if acquitted.intersection(each.hosts) for n in each.finding.ranks}
    return [
        replace(each, seconds=each.seconds - each.profiled_seconds)
        for each in slow
        if not ranks.intersection(each.finding.ranks)
    ]


def _slow_seconds(slowdowns: Iterable[Episode]) -> dict[str, float]:
    """Two ranks of a host that are slow at the same time count once."""
    seconds: dict[str, float] = defaultdict(float)
    until: dict[str, float] = defaultdict(float)
    for each in sorted(slowdowns, key=lambda each: each.first_seen):
        for host in each.hosts:
            seconds[host] += min(max(each.last_seen - until[host], 0), each.seconds)
            until[host] = max(until[host], each.last_seen)
    return dict(seconds)


def _slow(slowdowns: Iterable[Episode], run_seconds: float, places: _Places) -> Iterator[Incident]:
    for each in slowdowns:
        if len(each.hosts) == 1 and each.seconds >= min(_SLOW_SECONDS, run_seconds / 2):
            [host], ranks = each.hosts, each.finding.ranks
            words = clip(f"{each.finding.summary}, for {duration(each.seconds)}", _WORDS_CHARS)
            place = None if _is_of_hardware(each.finding) else places.of_slow(host, ranks)
            yield Incident("slow", host, each.last_seen, words, place)


def _not_of_most(incidents: Sequence[Incident], hosts: int) -> tuple[Incident, ...]:
    """What befalls most hosts of a run has a common cause. Of each kind, a host's last is kept."""
    last = {(each.kind, each.host): each for each in sorted(incidents, key=lambda e: e.time)}
    struck = Counter(kind for kind, _ in last)
    return tuple(each for each in last.values() if struck[each.kind] <= max(hosts / 2, 1))
