"""The deciding thread: it reads, lets control decide, journals, and only then sends."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nvres.wire import codec, limits
from nvres.wire.failover import PinSeen
from nvres.wire.merged import ID_BYTES, Merged
from nvres.wire.nodes import NodeHello
from nvres.wire.processes import namespace
from nvres.wire.restarts import Hello
from nvres_collector.alerts.notifier import Notifier
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Action, Epoch, SaveSnapshot, Send
from nvres_collector.control.status import Conclusions
from nvres_collector.failover.leadership import Leadership
from nvres_collector.journal import Archive
from nvres_collector.server.backup import Backup
from nvres_collector.server.monitor_thread import MonitorThread
from nvres_collector.server.peer_socket import PeerSocket
from nvres_collector.server.receivers import Attempts, UrlReceiver

if TYPE_CHECKING:
    from nvres_collector.metrics import Metrics

_TICK_SECONDS = 0.1
_BATCH = 512
_MANY_CONNECTIONS = 256
_BATCHING_SECONDS = 0.004
_SLOWEST_PACE = 10.0
_HELLOS = (Hello, NodeHello)
_log = logging.getLogger("nvres")
EPOCH = Epoch(namespace("time"), time.time() - time.monotonic())


def clock() -> float:
    """Seconds since the epoch that never jump."""
    return EPOCH.offset + time.monotonic()


def next_pace(pace: float, busy_share: float) -> float:
    """Ask ranks to report less often well before the collector would fall behind."""
    if busy_share > 0.7:
        return min(max(pace, 1.0) * 1.5, _SLOWEST_PACE)
    if busy_share < 0.45:
        return pace / 1.5 if pace > 1.5 else 0.0
    return pace


class Loop:
    def __init__(
        self,
        peer_socket: PeerSocket,
        core: Collector,
        monitor: MonitorThread,
        archive: Archive,
        backup: Backup | None,
        metrics: "Metrics | None",
        leadership: Leadership | None = None,
        notify: Sequence[str] | None = None,
    ) -> None:
        """`notify` holds a standalone collector's own URLs for alerts."""
        self._socket, self._core, self._archive, self._metrics = peer_socket, core, archive, metrics
        self._backup, self._monitor, self._leadership = backup, monitor, leadership
        self._attempts = Attempts()
        secret = peer_socket.keys.text.encode()
        self.notifier = Notifier(core, UrlReceiver, self._attempts, secret, notify)
        self._sought: deque[str] = deque(core.runs, maxlen=limits.JOBS)
        """Runs whose journals were looked for already, so that a dropped run is not read again."""
        self._spent: dict[bytes, int] = defaultdict(int)
        """How many messages each peer has sent in this second. A costly one counts as several."""
        self._tick_at = self._second_at = self._paced_at = clock()
        self._cpu = time.thread_time()
        self._last_batch = 0
        self._has_caught_up = True
        """At some time since the pace was last set, no message was waiting."""
        core.guard = self._guard
        peer_socket.wake_on(monitor.has_results)
        peer_socket.wake_on(self._attempts.wakeup)

    def turn(self) -> None:
        with self._guard():
            self._read()
        with self._guard():
            self._act(self._core.flush())
            self._take_results()
            if (now := clock()) >= self._tick_at or self._attempts.has_one_ended():
                self._tick_at = now + _TICK_SECONDS
                self._update_rates(now)
                pins = self._leadership.tick(now) if self._leadership else []
                if not (self._leadership and self._leadership.is_holding):
                    self._core.tick(now)
                    self.notifier.tick(now)
                self._act(self._core.flush() + pins)
        if self._last_batch < _BATCH:
            self._monitor.reading_is_done.set()

    def finish(self) -> None:
        """Journal what the monitor has yet to conclude, and which alerts did not get out."""
        self._monitor.reading_is_done.set()
        self._monitor.finish()
        with self._guard():
            self._take_results()
            self.notifier.close()
            self._act(self._core.flush())

    def _take_results(self) -> None:
        """Control decides on conclusions first, so that no finding's id is shown unjournalled."""
        if results := self._monitor.take():
            for result in results:
                if isinstance(result, Conclusions):
                    with self._guard():
                        self._core.conclude(result, clock())
                        self.notifier.note_findings(result)
            self._act(self._core.flush() + [r for r in results if not isinstance(r, Conclusions)])

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """Many jobs may depend on this process, so one job's trouble must not end it."""
        try:
            yield
        except Exception:
            self._note_error()

    def _note_error(self) -> None:
        self._core.refusals["internal_error"] += 1
        if self._core.refusals["internal_error"] <= 20:
            _log.exception("internal error; carrying on")

    def _read(self) -> None:
        core, spent, now = self._core, self._spent, 0.0
        if core.connections >= _MANY_CONNECTIONS and self._last_batch < _BATCH // 8:
            time.sleep(_BATCHING_SECONDS)  # Batches cost less CPU than single messages.
        wait, self._last_batch = max(0.0, self._tick_at - clock()), 0
        for peer, frame, may_control in self._socket.receive(wait, _BATCH):
            self._last_batch += 1
            if not now:
                now = clock()
                self._monitor.reading_is_done.clear()
            if spent[peer] >= limits.MESSAGES_PER_SECOND:
                self._throttle(peer)
                continue
            try:
                spent[peer] += self._receive(peer, frame, now, may_control)
            except Exception:  # The rest of the batch is from other processes.
                self._note_error()
                spent[peer] += 1
        self._has_caught_up |= self._last_batch < _BATCH

    def _receive(self, peer: bytes, frame: bytes | Merged, now: float, may_control: bool) -> int:
        """Returns how many messages this one counts as."""
        core = self._core
        if not isinstance(frame, bytes):
            core.receive_merged(peer, frame, now, may_control=may_control)
            return 1
        try:
            packet = self._decode(frame)
        except codec.WireError as error:
            skipped = may_control and core.skip(peer, codec.sequence_of(frame))
            core.refuse(peer, "malformed", str(error), retry=skipped)
            return 10
        if may_control and isinstance(packet.body, _HELLOS):
            self._fetch_run(packet.body)
        elif may_control and type(packet.body) is PinSeen and self._leadership:
            self._leadership.on_pin_seen(packet.body)
        cost = len(frame) // 4096 + core.receive(peer, packet, now, may_control=may_control)
        urls = packet.body.notify if isinstance(packet.body, _HELLOS) else ()
        if urls and may_control and (job := core.job_of(peer)):
            self.notifier.add_urls(job, urls)
        return cost

    def _decode(self, frame: bytes) -> codec.Packet:
        """Only a hello keeps the URLs for alerts that are in it."""
        packet = codec.decode_packet(frame)
        masked = frame if isinstance(packet.body, _HELLOS) else self.notifier.masks.apply(frame)
        return packet if masked == frame else codec.decode_packet(masked)

    def _fetch_run(self, hello: Hello | NodeHello) -> None:
        """Reads a run that start-up skipped, since it was given up or served by another host."""
        if self._core.lacks(hello) and hello.run not in self._sought:
            self._sought.append(hello.run)
            if (found := self._archive.look_up(hello.run)) and found[0].ref.key == hello.job.key:
                self._core.recover(*found)

    def _throttle(self, peer: bytes) -> None:
        told = 2 * limits.MESSAGES_PER_SECOND + limits.RANKS
        if self._spent[peer] < told:
            self._spent[peer] = told
            self._core.refuse(
                peer[:ID_BYTES], "too_fast", "too many messages in one second", retry=True
            )

    def _act(self, actions: list[Action]) -> None:
        self._monitor.give_way_to(actions)
        if self._leadership:
            actions = self._leadership.release(actions)
        actions = self.notifier.release(actions)
        if self._backup:
            with self._guard():
                self._backup.apply(actions)
        self._archive.apply(actions)
        for action in actions:
            try:
                if isinstance(action, Send):
                    self._socket.send(action.peers, action.encoded or codec.encode(action.message))
                elif self._metrics and isinstance(action, SaveSnapshot):
                    self._metrics.publish(action.snapshot)
            except Exception:
                self._note_error()
        self._socket.flush()
        self._monitor.submit(actions)

    def _update_rates(self, now: float) -> None:
        if now - self._second_at >= 1:
            self._second_at = now
            self._spent.clear()
            self._core.refusals["wrong_key"] = self._socket.wrong_keys
            if self._metrics:
                self._metrics.count_refusals(self._core.refusals | +self._monitor.problems)
        if now - self._paced_at >= 5:
            self._set_pace(now)

    def _set_pace(self, now: float) -> None:
        """Analysis has as many steps to score at any pace, so it counts only if it holds us up."""
        cpu = time.thread_time()
        busy = (cpu - self._cpu) / (now - self._paced_at) if self._has_caught_up else 1.0
        # Only many ranks can be the load; a flood from a few must not slow down the rest.
        many = self._core.connections >= _MANY_CONNECTIONS
        self._core.pace = next_pace(self._core.pace, busy if many else 0.0)
        self._paced_at, self._cpu, self._has_caught_up = now, cpu, False
