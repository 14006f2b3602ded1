"""Finds the collector, and starts one where that falls to this process."""

import ipaddress
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.dial import Dial
from nvres.wire.errors import NvresError
from nvres.wire.home import home
from nvres.wire.session import Welcome

_LEAST_SECONDS_BETWEEN_STARTS = 2.0


def start_helper(module: str, *arguments: str, keep: socket.socket) -> "subprocess.Popen[bytes]":
    """Start one of our processes so that it outlives this one and holds none of its output."""
    return subprocess.Popen(
        [sys.executable, "-m", module, "--descriptor", str(keep.fileno()), *arguments],
        pass_fds=[keep.fileno()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


@dataclass
class Locator:
    job_key: str
    fixed: Address | None = None
    """Where the user says that the collector is, or is to be."""
    host: str | None = None
    """Given to the one process that starts the collector: by which name others reach it."""
    single_node: bool = False
    revives: bool = True
    """Start the job's own collector again if it dies on this host."""
    _collector: "subprocess.Popen[bytes] | None" = field(default=None, init=False)
    _started_at: float = field(default=-_LEAST_SECONDS_BETWEEN_STARTS, init=False)

    @property
    def is_sure(self) -> bool:
        """An address from a connection file may be an earlier run's, and now someone else's."""
        return self.fixed is not None

    def find(self, last: Dial | None = None, welcome: Welcome | None = None) -> Address | None:
        if last and welcome:
            if self.revives and not welcome.standalone:
                self._start_at(last.address)
            return last.address
        if self.fixed:
            if self.host:
                self._start_at(self.fixed)
            return self.fixed
        found = discovery.look_up(self.job_key)
        if self.host and not (found and self._is_ours(found)):
            return self.start()
        return found.address if found and not found.is_stale else None

    def start(self) -> Address | None:
        """Start a collector on a free port."""
        return self._start_at(Address("127.0.0.1" if self.single_node else self.host or "", 0))

    def why_not_found(self) -> str:
        return (
            f"rank 0 has announced no collector under {home()}; where hosts share no home, "
            "set NVRES_COLLECTOR and NVRES_KEY on all ranks"
        )

    @staticmethod
    def _is_ours(found: discovery.ConnectionFile) -> bool:
        return found.is_local and not found.is_stale

    def _start_at(self, address: Address) -> Address | None:
        running = self._collector is not None and self._collector.poll() is None
        if running or time.monotonic() - self._started_at < _LEAST_SECONDS_BETWEEN_STARTS:
            return None
        try:
            listener = self._listen(address)
        except OSError as error:
            if address.port:
                return None  # It is another host's address, or somebody listens already.
            raise NvresError(
                f"cannot start a collector on {address.host} ({error.strerror}); "
                "set NVRES_COLLECTOR to an address of rank 0's host"
            ) from None
        with listener:
            address = Address(address.host, listener.getsockname()[1])
            only = [] if self.fixed else ["--only"]
            arguments = [f"--address={address}", f"--job={self.job_key}", *only]
            self._started_at = time.monotonic()
            self._collector = start_helper("nvres_collector", *arguments, keep=listener)
        with suppress(OSError):  # Without a writable home, ranks still meet at a fixed address.
            discovery.announce(self.job_key, address, self._collector.pid)
        return address

    def _listen(self, address: Address) -> socket.socket:
        with suppress(ValueError):
            ipaddress.ip_address(address.host)
            return address.listen()
        if self.single_node or address.is_loopback:
            return address.listen()
        # A host's own name often resolves to loopback there, so listen on all its addresses.
        numeric = address.resolved()
        Address(numeric.host, 0).listen().close()
        return Address("::" if ":" in numeric.host else "0.0.0.0", address.port).listen()
