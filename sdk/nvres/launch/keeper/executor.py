"""Speaks for a launcher that was killed, so that the job need not wait out its silence."""

import threading

from nvres.agent.node_party import NodeParty
from nvres.link.connection import Link
from nvres.link.locator import Locator
from nvres.wire.address import Address
from nvres.wire.codec import FromCollector
from nvres.wire.nodes import Leaving, NodeHello

_PATIENCE_SECONDS = 2.0
_REASON = "nvres-run was killed"


class Executor(NodeParty):
    """It starts a thread, so the keeper must not fork afterwards."""

    def __init__(self, hello: NodeHello, collector: Address) -> None:
        super().__init__(hello, Locator(hello.job.key, collector, revives=False))
        self._welcomed = threading.Event()
        self._link = Link(self)
        self._link.start()
        # A hello with nothing queued is what tells the collector to count events from the start.
        if self._welcomed.wait(_PATIENCE_SECONDS):
            self._link.post(Leaving(_REASON, fault=True))

    def receive(self, message: FromCollector) -> None:
        self._welcomed.set()

    def complain(self, problem: str, lasting: bool) -> None:
        """The collector has its timeouts."""

    def close(self) -> None:
        """When the workers are gone."""
        self._link.post(Leaving(_REASON, fault=True, done=True))
        self._link.close(_PATIENCE_SECONDS if self._link.connected else 0)
