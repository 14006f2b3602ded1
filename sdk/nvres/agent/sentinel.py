"""One small process on each host, for ranks that no `nvres-run` minds.

It reports their exits at once, and ends a frozen rank, which cannot do that for itself.
"""

import argparse
import errno
import os
import select
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from nvres.agent.exits import exit_code_of, open_pidfd
from nvres.agent.node_party import NodeParty
from nvres.link.connection import Link
from nvres.link.locator import Locator, start_helper
from nvres.log import warn_once
from nvres.wire.address import Address
from nvres.wire.codec import FromCollector
from nvres.wire.nodes import Exited, NodeHello, NodeOrder, Watch
from nvres.wire.processes import birth_of, ignore_job_signals
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef

_POLL_SECONDS = 0.2
_LINGER_SECONDS = 10.0
_started: list[object] = []


def ensure_sentinel(hello: Hello, run: str, collector: Address) -> None:
    """Start this host's sentinel for the run, unless another rank has."""
    # The socket is only a lock, which the kernel frees when the sentinel exits.
    try:
        with socket.socket(socket.AF_UNIX) as lock:
            lock.bind(f"\0nvres/{os.getuid()}/{hello.node}/{run}")
            fields = (str(collector), hello.job.key, run, hello.host, hello.node)
            _started[:] = [start_helper(__name__, "--", *fields, keep=[lock.fileno()])]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            warn_once("sentinel", f"no sentinel ({error}), so only timeouts will notice a death")


@dataclass
class _Watched:
    watch: Watch
    pidfd: int | None
    kill_at: float | None = None

    @property
    def alive(self) -> bool:
        return birth_of(self.watch.pid) == self.watch.born

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(OSError):
                os.kill(self.watch.pid, number)


class Sentinel(NodeParty):
    def __init__(self, hello: NodeHello, collector: Address) -> None:
        super().__init__(hello, Locator(hello.job.key, collector, revives=False))
        self._order = NodeOrder(serial=0)
        self._watched: dict[int, _Watched] = {}
        self._reported: set[int] = set()
        self._wakeup = os.eventfd(0)
        self._link = Link(self)

    def receive(self, message: FromCollector) -> None:
        if isinstance(message, NodeOrder):
            self._order = message
            os.eventfd_write(self._wakeup, 1)

    def complain(self, problem: str, lasting: bool) -> None:
        """The ranks tell the user."""

    def run(self) -> None:
        self._link.start()
        needed_at = time.monotonic()
        while self._watched or time.monotonic() - needed_at < _LINGER_SECONDS:
            order = self._order
            self._obey(order)
            self._report_exits()
            if self._watched:
                needed_at = time.monotonic()
            elif order.outcome or (self._reported and not self._link.connected):
                break
            self._wait()
        self._link.close()

    def _obey(self, order: NodeOrder) -> None:
        now = time.monotonic()
        for watch in order.watch:
            if watch.incarnation in self._reported:
                continue
            if watch.incarnation not in self._watched:
                self._watched[watch.incarnation] = _Watched(watch, open_pidfd(watch.pid))
            process = self._watched[watch.incarnation]
            if watch.end and process.kill_at is None:
                process.kill_at = now + order.grace
                process.signal(signal.SIGTERM)
                process.signal(signal.SIGCONT)
            if process.kill_at is not None and now >= process.kill_at:
                process.signal(signal.SIGKILL)

    def _report_exits(self) -> None:
        for incarnation, process in list(self._watched.items()):
            if not process.alive:
                self._link.post(Exited(incarnation, exit_code_of(process.watch.pid, process.pidfd)))
                self._reported.add(incarnation)
                del self._watched[incarnation]
                if process.pidfd is not None:
                    os.close(process.pidfd)

    def _wait(self) -> None:
        pidfds = [p.pidfd for p in self._watched.values() if p.pidfd is not None]
        waiter = select.poll()
        for descriptor in (self._wakeup, *pidfds):
            waiter.register(descriptor, select.POLLIN)
        if self._wakeup in dict(waiter.poll(_POLL_SECONDS * 1000)):
            os.eventfd_read(self._wakeup)


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("collector", "job", "run", "host", "node"):
        parser.add_argument(name)
    given = parser.parse_args()
    ignore_job_signals()
    hello = NodeHello(job=JobRef(given.job, ""), host=given.host, node=given.node, run=given.run)
    Sentinel(hello, Address.parse(given.collector)).run()


if __name__ == "__main__":
    _main()
