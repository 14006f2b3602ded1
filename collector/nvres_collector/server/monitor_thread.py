"""Runs the monitor on a thread of its own, so that no decision waits for an analysis."""

import logging
import socket
import threading
import time
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, groupby
from typing import cast

from nvres.wire import codec
from nvres.wire.operator import GetFrame, SnapshotAnswer
from nvres.wire.restarts import Order
from nvres.wire.session import Refused
from nvres_collector.analysis.findings import AnalysisHooks
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.collector import REQUEST_FAILED
from nvres_collector.control.state import Action, Send
from nvres_collector.control.status import (
    DetectorRequest,
    HostTimings,
    JobStatus,
    Observation,
    RankTimings,
    ViewRequest,
)
from nvres_collector.monitor import Monitor, Result

BACKLOG = 1 << 18
"""How much may wait. A status counts once for each of its ranks, a host's timings once for each
`_BYTES_PER_COUNT` begun, and all else once."""
_BYTES_PER_COUNT = 2048
_ORDERS_PER_SECOND = 16_000
"""About how fast the deciding thread sends orders and takes in the answers."""
_LONGEST_PAUSE = 2.0
_SHORTEST_TURN = _SENDING_SECONDS = 0.002
_TICK_SECONDS = 0.1
_CLOSING_SECONDS = 5.0
_MOST_FRAMES = 1024
_MOST_ERRORS_LOGGED = 20
_BEHIND = Refused("the collector's analysis has fallen behind; try again", retry=True)
_log = logging.getLogger("nvres")


class MonitorThread:
    """The deciding thread calls the public methods, of which only `finish` may block."""

    def __init__(self, load_ledger: Callable[[str], Ledger], clock: Callable[[], float]) -> None:
        self.problems: Counter[str] = Counter(analysis_behind=0, analysis_error=0)
        """How many observations were dropped, and how many raised an error."""
        self.has_results, self._signal = socket.socketpair()
        """The first of these is readable when `take` has something to give."""
        self.has_results.setblocking(False)
        self._signal.setblocking(False)
        self._monitor = Monitor(load_ledger, AnalysisHooks(self._guard, self._pause))
        self._clock = clock
        self._paused_until = self._ran_since = 0.0
        self._inbox: deque[tuple[Sequence[Observation], int]] = deque()
        self._frames: deque[ViewRequest] = deque()
        """Someone has pressed a key, so these go first, and between the stages of an analysis."""
        self._results: deque[Result] = deque()
        self._finals: dict[str, JobStatus] = {}
        """By run, the newest final status that waits. Older ones need no analysis."""
        self._submitted = self._finished = 0
        """Each is written by one thread only, so the backlog needs no lock."""
        self.reading_is_done = threading.Event()
        """The deciding thread clears it while messages wait. Each of its calls into ZeroMQ
        frees the GIL, so beside a busy thread it would read only 500 in a second."""
        self.reading_is_done.set()
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="monitor", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._submitted - self._finished

    def give_way_to(self, actions: Iterable[Action]) -> None:
        """Pause while these orders go out and are answered, since the threads share the GIL."""
        sends = (action for action in actions if isinstance(action, Send))
        if orders := sum(len(send.peers) for send in sends if isinstance(send.message, Order)):
            until = time.monotonic() + min(orders / _ORDERS_PER_SECOND, _LONGEST_PAUSE)
            self._paused_until = max(self._paused_until, until)

    def submit(self, actions: Iterable[Action]) -> None:
        """Timings are queued together, since they are many, and can wait for the next tick."""
        for kind, group in groupby(actions, type):
            if kind is RankTimings or kind is HostTimings:
                self._queue_timings(cast(list[RankTimings | HostTimings], list(group)))
            elif issubclass(kind, Observation):
                for observation in cast(Iterator[Observation], group):
                    size, limit = _size_and_limit(observation)
                    if isinstance(observation, ViewRequest) and _goes_first(observation):
                        self._queue_frame(observation)
                    elif self.backlog < limit:
                        if isinstance(observation, JobStatus) and observation.is_final:
                            self._finals[observation.run] = observation
                        self._queue([observation], size)
                    else:
                        self._count_dropped(1)
                        self._refuse(observation, _BEHIND)
                self._wake.set()

    def take(self) -> list[Result]:
        with suppress(BlockingIOError):
            self.has_results.recv(4096)
        return [self._results.popleft() for _ in range(len(self._results))]

    def finish(self) -> None:
        """Wait a little for the backlog, so that the last run's final snapshot can be taken."""
        self._closing.set()
        self._wake.set()
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            _log.warning("analysis did not finish in time: a report may lack the end of its run")

    def close(self) -> None:
        self._closing.set()
        self.has_results.close()
        self._signal.close()

    def _queue(self, observations: Sequence[Observation], size: int) -> None:
        if observations:
            self._submitted += size
            self._inbox.append((observations, size))

    def _queue_timings(self, timings: list[RankTimings | HostTimings]) -> None:
        sizes = (
            1 if isinstance(each, RankTimings) else 1 + each.timings.size // _BYTES_PER_COUNT
            for each in timings
        )
        totals = [0, *accumulate(sizes)]
        kept = bisect_right(totals, max(BACKLOG - self.backlog, 0)) - 1
        self._queue(timings[:kept], totals[kept])
        self._count_dropped(len(timings) - kept)

    def _queue_frame(self, request: ViewRequest) -> None:
        if len(self._frames) < min(_MOST_FRAMES, 1 + 2 * BACKLOG // (1 + request.status.size)):
            self._frames.append(request)
        else:
            self._count_dropped(1)
            self._refuse(request, _BEHIND)

    def _count_dropped(self, count: int) -> None:
        if count and not self.problems["analysis_behind"]:
            _log.warning("analysis has fallen behind: scores and views may have gaps")
        self.problems["analysis_behind"] += count

    def _run(self) -> None:
        while self._inbox or self._frames or not self._closing.is_set():
            if not (self._inbox or self._frames):
                self._wake.wait(_TICK_SECONDS)
                self._wake.clear()
                self._ran_since = time.monotonic()
            if self._frames:
                self._pause()
            for _ in range(len(self._inbox)):
                observations, size = self._inbox.popleft()
                with self._guard():
                    self._apply(observations)
                self._finished += size
            with self._guard():
                self._give(self._monitor.tick(self._clock()))

    def _apply(self, observations: Sequence[Observation]) -> None:
        """Only timings come more than one at a time."""
        first = observations[0]
        if isinstance(first, JobStatus) and first.is_final:
            if self._finals.get(first.run, first) is not first:
                return
            self._finals.pop(first.run, None)
        self._pause()
        self._hand_over(observations)

    def _hand_over(self, observations: Sequence[Observation]) -> None:
        try:
            for result in self._monitor.results(observations, self._clock()):
                if isinstance(result, Send) and isinstance(result.message, SnapshotAnswer):
                    result.encoded = codec.encode_snapshot(result.message, self._pause)
                self._give([result])
        except Exception:
            self._refuse(observations[0], REQUEST_FAILED)
            raise

    def _refuse(self, observation: Observation, refusal: Refused) -> None:
        if isinstance(observation, ViewRequest):
            self._give([Send([observation.peer], refusal)])

    def _pause(self) -> None:
        """Lets a restart and the reading of messages go first, and then the frames that wait."""
        if (seconds := self._paused_until - time.monotonic()) > 0:
            self._closing.wait(seconds)
        self._let_reading_catch_up()
        if self._frames:
            for _ in range(len(self._frames)):
                with self._guard():
                    self._hand_over([self._frames.popleft()])
            self._closing.wait(_SENDING_SECONDS)

    def _let_reading_catch_up(self) -> None:
        """However many messages come, analysis keeps a fifth of the time."""
        if (ran := time.monotonic() - self._ran_since) >= _SHORTEST_TURN:
            self.reading_is_done.wait(min(4 * ran, _LONGEST_PAUSE))
            self._ran_since = time.monotonic()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.problems["analysis_error"] += 1
            if self.problems["analysis_error"] <= _MOST_ERRORS_LOGGED:
                _log.exception("internal error in analysis; carrying on")

    def _give(self, results: list[Result]) -> None:
        if results:
            self._results.extend(results)
            with suppress(OSError):  # A full socket is readable already.
                self._signal.send(b"!")


def _goes_first(asked: ViewRequest) -> bool:
    """Not if its ranks take long to read, nor ahead of the finding about a hang or an end."""
    status = asked.status
    return isinstance(asked.request, GetFrame) and not (
        status.unread or status.hang or status.is_final
    )


def _size_and_limit(observation: Observation) -> tuple[int, int]:
    """Viewers are dropped first. What is said only once, such as a run's end, is dropped last."""
    if isinstance(observation, DetectorRequest):
        return 1, BACKLOG
    if isinstance(observation, ViewRequest):
        return 1 + observation.status.size, BACKLOG // 2
    if isinstance(observation, JobStatus):
        return 1 + observation.size, 2 * BACKLOG if observation.is_final else BACKLOG
    return 1, 2 * BACKLOG
