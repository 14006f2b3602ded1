"""Each host's record over many runs, and whether to leave it out of the next.

As JSON this is a public format: add fields, never change them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nvres.wire.text import counted
from nvres.wire.views import View
from nvres_collector.journal.run_hosts import Incident, RunHosts

_JUDGED_SECONDS = 30 * 86_400
"""A host that is left out has no run in which to clear its name, so incidents expire."""
_CHANCE, _CHANCE_OF_HARDWARE = 0.05, 0.5
"""How many hosts would be struck that often by chance. Faults of hardware leave less doubt."""
_PROOFS = ("failed_preflight", "failed_check")
"""Each is enough by itself. A preflight tests for these, and so clears no other incident."""
_ADDRESS = re.compile(r"[\d.]+|.*:.*")
_SAFE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")

_Seen = tuple[RunHosts, Incident]


class HostStanding(View, frozen=True, kw_only=True):
    host: str
    name: str | None
    """As `--bad` prints it, without its domain. None if a command line could not hold it safely."""
    bad: bool
    why: str | None
    """Why it is bad, or why it is not in spite of its last incident."""
    runs: int
    seconds: float
    last_seen: float
    faults: dict[str, int]
    """By cause, as in the runs' reports."""
    slow_seconds: float
    failed_checks: int
    failed_preflights: int
    evictions: int


@dataclass
class _Tally:
    runs: list[RunHosts] = field(default_factory=list)
    seconds: float = 0
    slow_seconds: float = 0
    faults: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    incidents: list[_Seen] = field(default_factory=list)
    ran_well: tuple[float, str] = (0, "")
    passed: tuple[float, str] = (0, "")
    """When it last did each, and that in words."""

    def cleared(self, incident: Incident) -> tuple[float, str]:
        return max(self.ran_well, self.passed) if incident.kind in _PROOFS else self.ran_well


def standings(runs: Sequence[RunHosts], now: float) -> list[HostStanding]:
    """The bad ones first, and then those with most against them."""
    hosts = {host for run in runs for host in run.seconds}
    full_names = defaultdict(list)
    for host in hosts:
        if _short(host) != host:
            full_names[_short(host)].append(host)
    # A host may give its domain in one run and not in another. Two domains are two hosts.
    aliases = {short: full[0] for short, full in full_names.items() if len(full) == 1}
    records = []
    for host, tally in _tallies(runs, lambda host: aliases.get(host, host)).items():
        name = _short(host) if _short(host) in aliases else host
        bad, why = _judge(tally, now)
        records.append(
            HostStanding(
                host=host,
                name=name if _SAFE_NAME.fullmatch(name) and name != "localhost" else None,
                bad=bad,
                why=why,
                runs=len(tally.runs),
                seconds=tally.seconds,
                last_seen=max(run.updated for run in tally.runs),
                faults=dict(tally.faults),
                slow_seconds=tally.slow_seconds,
                failed_checks=tally.verdicts["failed_check"],
                failed_preflights=tally.verdicts["failed_preflight"],
                evictions=tally.verdicts["evicted"],
            )
        )
    return sorted(
        records,
        key=lambda r: (not r.bad, not r.why, -sum(r.faults.values()), -r.slow_seconds, r.host),
    )


def _short(host: str) -> str:
    return host if _ADDRESS.fullmatch(host) else host.partition(".")[0]


def _tallies(runs: Iterable[RunHosts], name_of: Callable[[str], str]) -> dict[str, _Tally]:
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for run in runs:
        of = {host: tallies[name_of(host)] for host in run.seconds}
        for host, tally in of.items():
            tally.runs.append(run)
            tally.seconds += run.seconds[host]
        for host, causes in run.faults.items():
            of[host].faults.update(causes)
        for host, seconds in run.slow_seconds.items():
            of[host].slow_seconds += seconds
        for verdict, counts in run.counts.items():
            for host, count in counts.items():
                of[host].verdicts[verdict] += count
        for incident in run.incidents:
            of[incident.host].incidents.append((run, incident))
        for host, time in run.passed_preflight.items():
            of[host].passed = max(of[host].passed, (time, "passed preflight"))
        # By its start, since a run that was under way says nothing of a repair.
        ran_well = run.started, f"run well in {run.run}"
        for host in run.ran_well:
            of[host].ran_well = max(of[host].ran_well, ran_well)
    return tallies


def _judge(tally: _Tally, now: float) -> tuple[bool, str | None]:
    """A proof is enough by itself. A fault or a slowdown has to come back in another run."""
    since = now - _JUDGED_SECONDS
    recent = sorted((e for e in tally.incidents if e[1].time > since), key=lambda e: e[1].time)
    if not (open_ := [each for each in recent if each[1].time > tally.cleared(each[1])[0]]):
        return False, f"has since {tally.cleared(recent[-1][1])[1]}" if recent else None
    for run, incident in reversed(open_):
        if incident.kind in _PROOFS:
            return True, f"in {run.run}, {incident.words}"
    runs = [each for each in tally.runs if each.updated > since]
    last_of_kind = {each[1].kind: each for each in open_}.values()
    judged = [(_judge_kind(*each, recent, runs), each[1].time) for each in last_of_kind]
    return max(judged, key=lambda each: (each[0][0], each[1]))[0]


def _judge_kind(
    run: RunHosts, last: Incident, recent: Sequence[_Seen], runs: Sequence[RunHosts]
) -> tuple[bool, str]:
    alike = [each for each in recent if each[1].kind == last.kind]
    what = f"{'was slow' if last.kind == 'slow' else 'had a fault'} in {counted(len(alike), 'run')}"
    if doubt := _doubt(alike, runs):
        return False, f"{what}, {doubt}: {last.words}"
    return True, f"{what}, last in {run.run}: {last.words}"


def _doubt(seen: Sequence[_Seen], runs: Sequence[RunHosts]) -> str | None:
    """The incidents are of one kind, and each is of another run."""
    if len(seen) < 2:
        return "which is too few to tell"
    of_hardware = [run.run for run, incident in seen if incident.place is None]
    by_place = {incident.place: run.run for run, incident in seen if incident.place is not None}
    if len(telling := {*of_hardware, *by_place.values()}) < 2:
        return "always with the same ranks, so it may be the script"
    repeats = {run.run for run, _ in seen} - telling
    shares = [
        sum(each.kind == seen[0][1].kind for each in run.incidents) / len(run.seconds)
        for run in runs
        if run.run not in repeats
    ]
    hosts = max(len(run.seconds) for run in runs)
    # A host that ran alone had no other to be struck instead.
    by_chance = hosts * _chance_of(len(of_hardware), shares) if hosts > 1 else 0
    is_hardware = len(of_hardware) >= 2 and by_chance <= _CHANCE_OF_HARDWARE
    if is_hardware or hosts * _chance_of(len(telling), shares) <= _CHANCE:
        return None
    return "which may be chance"


def _chance_of(count: int, shares: Iterable[float]) -> float:
    """That at least so many of some independent events happen, given the chance of each."""
    at_least = [1.0] + [0.0] * count
    for share in filter(None, shares):
        for n in range(count, 0, -1):
            at_least[n] += share * (at_least[n - 1] - at_least[n])
    return at_least[count]
