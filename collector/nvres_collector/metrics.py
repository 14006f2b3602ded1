"""Prometheus metrics. Import this only when they are asked for.

A scrape reads each job's last snapshot on a thread of its own, so the server does no work for it.
"""

import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args
from wsgiref.simple_server import WSGIRequestHandler

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.text import plain
from nvres.wire.views import Cause, RankState, RunState, Snapshot
from nvres_collector.analysis.detectors import DETECTORS

RANKS_PER_JOB = 32
"""Only the lowest scores get a series of their own."""
REASONS = 16
EXPIRY_SECONDS = 300
_JOB_LABELS = ("training_job", "run")
"""Prometheus keeps the label `job` for itself."""

LabelledValues = Iterable[tuple[tuple[str, ...], float | None]]
Reading = Callable[[Snapshot], LabelledValues]


def _single(value: Callable[[Snapshot], float | None]) -> Reading:
    return lambda snapshot: [((), value(snapshot))]


def _tally(words: Iterable[str], found: Callable[[Snapshot], Iterable[str]]) -> Reading:
    def read(snapshot: Snapshot) -> LabelledValues:
        counts = Counter(found(snapshot))
        return [((word,), counts[word]) for word in words]

    return read


def _costs(snapshot: Snapshot) -> LabelledValues:
    for kind in DETECTORS:
        costs = [each.cost for each in snapshot.findings if each.kind == kind and each.cost]
        yield (kind,), max(costs, default=None)


def _steps_at_risk(snapshot: Snapshot) -> LabelledValues:
    if cost := snapshot.fault_cost:
        yield ("rank",), cost.rank
        yield ("all_ranks",), cost.all_ranks
        yield ("host",), cost.host


def _lowest_scores(snapshot: Snapshot) -> LabelledValues:
    scored = (
        (rank.score, rank.rank, rank.host)
        for rank in snapshot.ranks
        if rank.score is not None and rank.rank is not None
    )
    for score, rank, host in heapq.nsmallest(RANKS_PER_JOB, scored):
        yield (str(rank), plain(host)), score


_GAUGES: dict[str, tuple[str, tuple[str, ...], Reading]] = {
    "nvres_job_state": (
        "1 for the state that the job is in.",
        ("state",),
        _tally(get_args(RunState), lambda job: [job.state]),
    ),
    "nvres_job_generation": ("Each restart adds one.", (), _single(lambda job: job.generation)),
    "nvres_job_world_size": ("Active ranks expected.", (), _single(lambda job: job.world_size)),
    "nvres_job_step": ("The furthest step of any rank.", (), _single(lambda job: job.step)),
    "nvres_job_step_seconds": ("A typical step.", (), _single(lambda job: job.step_seconds)),
    "nvres_job_loss": ("As the job last gave it.", (), _single(lambda job: job.loss)),
    "nvres_job_goodput_ratio": (
        "The share of wall time spent on steps that were kept.",
        (),
        _single(lambda job: job.goodput),
    ),
    "nvres_job_snapshot_timestamp_seconds": (
        "When these figures were taken.",
        (),
        _single(lambda job: job.time),
    ),
    "nvres_ranks": (
        "Ranks in each state.",
        ("state",),
        _tally(get_args(RankState), lambda job: (rank.state for rank in job.ranks)),
    ),
    "nvres_rank_score": (
        f"Peers' working time over this rank's, for the {RANKS_PER_JOB} lowest.",
        ("rank", "host"),
        _lowest_scores,
    ),
    "nvres_findings": (
        "Findings that hold now.",
        ("kind",),
        _tally(DETECTORS, lambda job: (finding.kind for finding in job.findings)),
    ),
    "nvres_finding_cost_ratio": (
        "The share of step time that fixing the costliest finding of a kind would win back.",
        ("kind",),
        _costs,
    ),
    "nvres_fault_cost_steps": (
        "The most completed steps that a fault would lose now.",
        ("fault",),
        _steps_at_risk,
    ),
    "nvres_last_restart_duration_seconds": (
        "How long the last restart took.",
        (),
        _single(lambda job: job.restarts[-1].seconds if job.restarts else None),
    ),
}


@dataclass(frozen=True)
class _Published:
    at: float
    snapshot: Snapshot
    restarts: Counter[str] = field(default_factory=Counter)
    """Counted here, since a snapshot holds only the latest."""
    counted: int = 0
    """The generation of the last restart that was counted."""

    def followed_by(self, at: float, snapshot: Snapshot) -> "_Published":
        # The cause of a restart may change until it is over, and a counter must not go down.
        new = [
            r for r in snapshot.restarts if r.generation > self.counted and r.state != "restarting"
        ]
        restarts = self.restarts + Counter(restart.cause for restart in new)
        return _Published(at, snapshot, restarts, new[-1].generation if new else self.counted)


class _Quiet(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def _serve(address: Address, registry: CollectorRegistry) -> ThreadingWSGIServer:
    """On a socket of ours, so that `[::]` takes both families whatever the host's default."""
    listener = address.listen()
    server = ThreadingWSGIServer((address.host, address.port), _Quiet, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    server.server_name, server.server_port = listener.getsockname()[:2]
    server.setup_environ()
    server.set_app(make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server


class Metrics:
    def __init__(
        self, address: Address, clock: Callable[[], float] = time.monotonic, flag: str = "--metrics"
    ) -> None:
        """Raises `NvresError` if it cannot listen. `flag` is the one that gave the address."""
        self._clock = clock
        self._latest: dict[str, _Published] = {}
        self._refusals: dict[str, int] = {}
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server = _serve(address, registry)
        except OSError as error:
            raise NvresError(
                f"cannot serve metrics on {address} ({error.strerror}); "
                f"give {flag} a free port on an address of this host"
            ) from None
        self.address = Address(address.host, self._server.server_port)

    def publish(self, snapshot: Snapshot) -> None:
        # Prometheus takes the age by its wall clock, whose steps a run's own clock ignores.
        snapshot = replace(snapshot, time=time.time())
        now, latest = self._clock(), self._unexpired()
        last = latest.get(snapshot.run) or _Published(now, snapshot)
        self._latest = latest | {snapshot.run: last.followed_by(now, snapshot)}

    def count_refusals(self, refusals: Mapping[str, int]) -> None:
        """Takes running totals. Reasons after the first few are summed as "other"."""
        totals: Counter[str] = Counter()
        for index, (reason, count) in enumerate(refusals.items()):
            totals[plain(reason)[:64] if index < REASONS else "other"] += count
        self._refusals = totals

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        jobs = [([plain(each.snapshot.job), run], each) for run, each in self._unexpired().items()]
        for name, (meaning, labels, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=[*_JOB_LABELS, *labels])
            for job, published in jobs:
                for values, number in read(published.snapshot):
                    if number is not None:
                        gauge.add_metric([*job, *values], number)
            yield gauge
        restarts = CounterMetricFamily(
            "nvres_restarts_total", "Restarts by cause.", labels=[*_JOB_LABELS, "cause"]
        )
        for job, published in jobs:
            for cause in get_args(Cause):
                restarts.add_metric([*job, cause], published.restarts[cause])
        yield restarts
        lost = CounterMetricFamily(
            "nvres_steps_lost_total", "Completed steps that restarts lost.", labels=_JOB_LABELS
        )
        for job, published in jobs:
            if (steps := published.snapshot.steps_lost) is not None:
                lost.add_metric(job, steps)
        yield lost
        refusals = CounterMetricFamily(
            "nvres_refusals_total", "Connections and messages that were refused.", labels=["reason"]
        )
        for reason, count in self._refusals.items():
            refusals.add_metric([reason], count)
        yield refusals

    def _unexpired(self) -> dict[str, _Published]:
        oldest = self._clock() - EXPIRY_SECONDS
        return {run: entry for run, entry in self._latest.items() if entry.at > oldest}
