"""Finds the collector, and starts one if that is this process's job."""

import errno
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nvres.log import warn_once
from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.discovery import home, memory_file
from nvres.wire.errors import NvresError
from nvres.wire.failover import StoreSpec
from nvres.wire.keys import job_keys
from nvres.wire.processes import ProcessHandle
from nvres.wire.session import Welcome
from nvres.wire.sockets import Dial

_LEAST_SECONDS_BETWEEN_STARTS = 2.0
_HEAD_START_SECONDS = 1.0
"""The process that holds a dead collector's backup gets this long to start it again first."""
backups: dict[str, int] = {}
"""By job key: the file in which the collectors that this process starts keep their decisions."""


def start_helper(module: str, *arguments: str, keep: Sequence[int]) -> "subprocess.Popen[bytes]":
    """Starts one of our processes as a child that can outlive this one, and shares its stderr.

    It inherits the descriptors in `keep`.
    """
    return _start([sys.executable, "-m", module, *arguments], keep, stdout=subprocess.DEVNULL)


def start_detached_helper(module: str, *arguments: str, keep: Sequence[int]) -> ProcessHandle:
    """Like `start_helper`, but silent and no child: DeepSpeed and Ray end a rank's whole tree."""
    command = ["/bin/sh", "-c", '"$@" >/dev/null & echo $!', "sh", sys.executable, "-m", module]
    shell = _start([*command, *arguments], keep, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with shell:
        assert shell.stdout
        if not (pid := shell.stdout.readline()):
            raise OSError(errno.EAGAIN, f"cannot fork for {module}")
    return ProcessHandle.of(int(pid))


def _start(command: list[str], keep: Sequence[int], **streams: Any) -> "subprocess.Popen[bytes]":
    variables = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "NVRES_KEY": job_keys().text}
    return subprocess.Popen(
        command,
        pass_fds=keep,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        env=os.environ | variables,
        **streams,
    )


@dataclass
class Locator:
    job_key: str
    fixed: Address | None = None
    """Where the user says that the collector is, or is to be."""
    host: str | None = None
    """The name by which others reach this host. Only the process to start the collector has it."""
    single_node: bool = False
    revives: bool = True
    """Start the job's own collector again if it dies on this host."""
    store: StoreSpec | None = None
    """Given if the collector can move. The next two are then for the one at `fixed`."""
    claim: int = 1
    first_host: str = ""
    _collector: ProcessHandle | None = field(default=None, init=False)
    _started_at: float = field(default=-_LEAST_SECONDS_BETWEEN_STARTS, init=False)

    @property
    def is_sure(self) -> bool:
        """An address from a connection file may be an earlier run's, and now someone else's."""
        return self.fixed is not None

    def find(
        self, last: Dial | None = None, welcome: Welcome | None = None, seconds_alone: float = 0
    ) -> Address | None:
        if last and welcome:
            is_due = self.job_key in backups or seconds_alone >= _HEAD_START_SECONDS
            if self.revives and is_due and not welcome.standalone:
                self._start_at(last.address)
            return last.address
        if self.fixed:
            if self.host:
                self._start_at(self.fixed)
            return self.fixed
        found = discovery.look_up(self.job_key)
        if self.host and not (found and self._is_ours(found, last)):
            return self.start()
        return found.address if found and not found.is_stale else None

    def start(self) -> Address | None:
        """Start a collector on a free port."""
        return self._start_at(Address("127.0.0.1" if self.single_node else self.host or "", 0))

    @property
    def has_started_one(self) -> bool:
        return self._collector is not None

    def why_not_found(self) -> str:
        return (
            f"rank 0 has announced no collector under {home()}; where hosts share no home, "
            "set NVRES_COLLECTOR and NVRES_KEY on all ranks"
        )

    @staticmethod
    def _is_ours(found: discovery.ConnectionFile, last: Dial | None) -> bool:
        if found.is_alive is not None:
            return found.is_local and found.is_alive
        has_failed = (
            last and last.address == found.address and (last.is_absent or last.key_is_wrong)
        )
        return found.is_local and not has_failed

    def _start_at(self, address: Address) -> Address | None:
        running = self._collector is not None and self._collector.is_alive
        if running or time.monotonic() - self._started_at < _LEAST_SECONDS_BETWEEN_STARTS:
            return None
        try:
            listener = self.listen(address)
        except OSError as error:
            if address.port:
                return None  # It is another host's address, or somebody listens already.
            raise NvresError(
                f"cannot start a collector on {address.host} ({error.strerror}); "
                "set NVRES_COLLECTOR to an address of rank 0's host"
            ) from None
        address = Address(address.host, listener.getsockname()[1])
        collector = self.start_on(listener, address)
        try:
            with suppress(OSError):  # Without a writable home, ranks still meet at a fixed address.
                discovery.announce(self.job_key, address, collector.pid, self.claim)
        except NvresError as error:
            warn_once("home", f"{error}. Training goes on, without a journal.")
        return address

    def start_on(self, listener: socket.socket, address: Address) -> ProcessHandle:
        """Closes the listener in this process."""
        with listener:
            self._started_at = time.monotonic()
            if self.job_key not in backups:
                backups[self.job_key] = memory_file()
            backup, store = backups[self.job_key], msgspec.json.encode(self.store).decode()
            self._collector = start_detached_helper(
                "nvres_collector",
                f"--descriptor={listener.fileno()}",
                f"--backup={backup}",
                f"--address={address}",
                f"--job={self.job_key}",
                *([f"--store={store}", f"--claim={self.claim}"] if self.store else []),
                *([] if self.fixed else ["--only"]),
                keep=[listener.fileno(), backup],
            )
        return self._collector

    def listen(self, address: Address) -> socket.socket:
        if address.is_numeric or self.single_node or address.is_loopback:
            return address.listen()
        # A host's own name often resolves to loopback there, so listen on all its addresses.
        numeric = address.resolved()
        Address(numeric.host, 0).listen().close()
        return Address("::" if ":" in numeric.host else "0.0.0.0", address.port).listen()
