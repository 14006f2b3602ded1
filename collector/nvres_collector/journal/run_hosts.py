"""What one run says of its hosts. This summary is kept in a small file, which outlasts the journal.

It is a stored format: a field may be added, with a default, and never renamed or removed.
"""

import os
import re
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import DecodeError, Struct

from nvres.wire.discovery import home, private_folder
from nvres.wire.text import clip, duration
from nvres.wire.views import BLAMELESS_CAUSES, Event, Restart, Snapshot
from nvres_collector.analysis.ledger import Episode, Ledger
from nvres_collector.journal import layout
from nvres_collector.journal.layout import JournalError
from nvres_collector.journal.reader import Journal, NothingRecorded, journal_paths
from nvres_collector.journal.report import final_totals

_FOLDER, _SUFFIX = "hosts", ".summary"
_KEPT_SECONDS, _MOST_KEPT = 365 * 86_400, 5_000
_SNAPSHOTS_READ = 8
_WORDS_CHARS = 200
_LONG_RUN_SECONDS = 600
_SLOW_SECONDS = 60
_OF_HARDWARE = re.compile(r"\b(ECC|NVLink|Xid|thermal slowdown|power brake)\b")
"""What no script causes, in the words of a restart or a finding."""
_LOST_HOST = re.compile(
    r"node (.+) is out: its node was silent.*|rank \d+ on (.+): .* within heartbeat_timeout"
)
"""Only the timeline tells this, since a restart may have begun as a hang."""

IncidentKind = Literal["failed_preflight", "failed_check", "evicted", "fault", "slow"]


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


class _Stored(Struct, frozen=True):
    stamp: tuple[tuple[int, int], ...]
    """The sizes and times of the journal's files. While they stay, so does the summary."""
    hosts: RunHosts


def summarise(journal: Journal) -> RunHosts:
    last, ledger, fatal = final_totals(journal)
    places = _Places(_spans(journal, last))
    if last.simulated or (last.job == "demo" and len(places.seconds) <= 1):
        return RunHosts(run=last.run, started=last.started, updated=last.time)
    events = [event for event in journal.events() if event.verdict or event.kind == "member"]
    verdicts = [event for event in events if event.verdict]
    lost = {said[1] or said[2] for event in events if (said := _LOST_HOST.fullmatch(event.text))}
    slowdowns = _slowdowns(ledger, verdicts)
    restarts = (*last.restarts, fatal) if fatal else last.restarts
    found = [
        *_standing(verdicts),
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

    def of(self, host: str, ranks: Sequence[int], words: str) -> int | None:
        return None if _OF_HARDWARE.search(words) else min(self.ranks.get(host) or ranks or [0])


def _counts(verdicts: Iterable[Event]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for event in verdicts:
        if event.verdict == "given_back":
            counts["evicted"] -= Counter(event.hosts)
        elif event.verdict in ("failed_preflight", "failed_check", "evicted"):
            counts[event.verdict].update(event.hosts)
    return {verdict: dict(hosts) for verdict, hosts in counts.items()}


def _standing(verdicts: Iterable[Event]) -> list[Incident]:
    """The verdicts against hosts that no later one took back. Each rank has checks of its own."""
    standing: dict[tuple[str, str], list[Incident]] = defaultdict(list)
    taken_back = {"given_back": "evicted", "passed_check": "failed_check"}
    for event in verdicts:
        for host in event.hosts:
            if event.verdict in ("failed_preflight", "failed_check", "evicted"):
                incident = Incident(event.verdict, host, event.time, clip(event.text, _WORDS_CHARS))
                standing[event.verdict, host].append(incident)
            elif event.verdict in taken_back:
                del standing[taken_back[event.verdict], host][-1:]
    return [incident for each in standing.values() for incident in each[-1:]]


def _faults(
    restarts: Iterable[Restart], world_size: int, places: _Places, lost: Container[str]
) -> Iterator[Incident]:
    for each in restarts:
        is_blamed = each.blames_host and each.cause not in BLAMELESS_CAUSES
        if not (is_blamed and len(each.hosts) == 1 and len(each.ranks) < max(world_size, 2)):
            continue
        [host], words = each.hosts, clip(each.detail or each.cause, _WORDS_CHARS)
        place = None if host in lost else places.of(host, each.ranks, words)
        # A signal may be anyone's, and a failed check may be the script's own.
        is_diagnosed = each.finding is not None and each.finding.reason != "killed"
        if is_diagnosed or each.cause == "hang" or place is None:
            yield Incident("fault", host, each.time, words, place)


def _slowdowns(ledger: Ledger, verdicts: Iterable[Event]) -> list[Episode]:
    """Ranks that were slow on a host that was given back are slow wherever they run."""
    acquitted = {host for each in verdicts if each.verdict == "given_back" for host in each.hosts}
    slow = [each for each in ledger.episodes if each.finding.kind == "slow_rank"]
    ranks = {n for each in slow if acquitted.intersection(each.hosts) for n in each.finding.ranks}
    return [each for each in slow if not ranks.intersection(each.finding.ranks)]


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
            is_whole = len(ranks) == len(places.ranks.get(host, ())) > 1
            place = None if is_whole and len(places.ranks) > 1 else places.of(host, ranks, words)
            yield Incident("slow", host, each.last_seen, words, place)


def _not_of_most(incidents: Sequence[Incident], hosts: int) -> tuple[Incident, ...]:
    """What befalls most hosts of a run has a common cause. Of each kind, a host's last is kept."""
    last = {(each.kind, each.host): each for each in sorted(incidents, key=lambda e: e.time)}
    struck = Counter(kind for kind, _ in last)
    return tuple(each for each in last.values() if struck[each.kind] <= max(hosts / 2, 1))


def remember(journal: Path) -> RunHosts:
    """The summary of a journal in the home. It is stored if the home can be written."""
    stamp, path = _stamp(journal), _folder() / f"{journal.stem}{_SUFFIX}"
    with suppress(JournalError):
        if (stored := _read(path)).stamp == stamp:
            return stored.hosts
    with Journal(journal) as opened:
        hosts = summarise(opened)
    with (
        suppress(OSError, ValueError, OverflowError),
        tempfile.TemporaryDirectory(dir=private_folder(_FOLDER)) as drafts,
    ):
        (draft := Path(drafts, path.name)).write_bytes(layout.pack(_Stored(stamp, hosts)))
        os.utime(draft, (hosts.updated, hosts.updated))  # Its age is its run's.
        draft.replace(path)
    return hosts


def remembered_runs() -> tuple[list[RunHosts], list[JournalError]]:
    """All runs of the home, with a journal or without, and the files that can't be read."""
    runs, problems = {}, []
    journals = {path.stem: path for path in journal_paths()}
    for path in ({path.stem: path for path in _summary_paths()} | journals).values():
        try:
            hosts = remember(path) if path.stem in journals else _read(path).hosts
            runs[hosts.run] = hosts  # A copy of a journal is no further run.
        except NothingRecorded:
            pass
        except JournalError as error:
            problems.append(error)
    return list(runs.values()), problems


def forget_old_runs(now: float) -> None:
    with suppress(OSError):
        dated = sorted(((path.stat().st_mtime, path) for path in _summary_paths()), reverse=True)
        for count, (written, path) in enumerate(dated, 1):
            if count > _MOST_KEPT or now - written > _KEPT_SECONDS:
                path.unlink(missing_ok=True)


def _folder() -> Path:
    return home() / _FOLDER


def _summary_paths() -> list[Path]:
    with suppress(OSError):
        return sorted(_folder().glob(f"*{_SUFFIX}"))
    return []


def _stamp(journal: Path) -> tuple[tuple[int, int], ...]:
    stats = []
    for path in (journal, layout.side_files(journal)[0]):
        with suppress(OSError):
            stats.append(path.stat())
    return tuple((each.st_size, each.st_mtime_ns) for each in stats)


def _read(path: Path) -> _Stored:
    try:
        return layout.unpack(path.read_bytes(), _Stored)
    except OSError as error:
        raise JournalError(f"cannot read {path} ({error.strerror})") from None
    except (DecodeError, zlib.error):
        raise JournalError(f"{path} is damaged; remove it") from None
