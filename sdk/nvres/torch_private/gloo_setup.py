"""Makes a gloo group beside a job that runs on NCCL, or says why its hosts cannot have one.

The ranks first meet in the store, so that the time allowed for connecting starts when the last
has come. A failure counts only once every rank has shown, after it, that it is alive and not
restarting. Gloo's own timeout is left alone, since it also governs the group's operations.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nvres.torch_private.fallback import Feature, patched
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError

HOST_CHECK = Feature(
    "checking gloo between hosts", instead="Hosts that cannot connect wait for torch's timeout"
)
VARIABLE = "GLOO_SOCKET_IFNAME"
FIX = f"set {VARIABLE} on every host to an interface that the others can reach, such as eth0"
_CONNECT_SECONDS, _MORE_FOR_EACH_RANK = 30.0, 0.1
_SECOND_LOOK_SECONDS = 10.0
_MOST_POLL_SECONDS = 0.2


def interface_problem() -> str | None:
    """Says why gloo cannot even start on this host, if it cannot."""
    for name in filter(None, os.environ.get(VARIABLE, "").split(",")):
        try:
            dist.ProcessGroupGloo.create_device(interface=name)
        except RuntimeError:
            return f"{VARIABLE} names {name}, which is no interface with an address"
    return None


def own_address() -> tuple[str, bool]:
    """Describes where gloo listens, and says whether that is loopback."""
    if names := os.environ.get(VARIABLE):
        return f"{VARIABLE} is {names}", "lo" in names.split(",")
    host = socket.gethostname()
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            # Gloo takes the first that it can bind.
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                is_loopback = ipaddress.ip_address(address[0]).is_loopback
                return f"the name {host} resolves to {address[0]}", is_loopback
    return f"the name {host} resolves to no address of this host, so gloo uses loopback", True


def new_group(is_aborting: Callable[[], bool]) -> Any:
    """Makes a gloo group of all ranks. If they cannot connect, all raise the same error."""
    with HOST_CHECK.guard():
        barrier = _StoreBarrier(is_aborting)
    if not HOST_CHECK.is_on:
        return dist.new_group(backend="gloo")
    if problem := barrier.wait(interface_problem(), dist.default_pg_timeout.total_seconds()):
        raise barrier.give_up(problem)
    build = dist.ProcessGroupGloo.__init__

    def build_in_time(*arguments: Any, **options: Any) -> None:
        attempt = BackgroundCall(partial(build, *arguments, **options), "connect")
        seconds = _CONNECT_SECONDS + _MORE_FOR_EACH_RANK * barrier.size
        # Looking twice allows for a rank that was only frozen, and shows that all are still alive.
        for patience in (seconds, _SECOND_LOOK_SECONDS):
            problem = barrier.wait(_connection_problem(attempt, patience), 2 * seconds)
            if problem is None:
                return
        raise barrier.give_up(str(problem))

    with patched(dist.ProcessGroupGloo, "__init__", build_in_time):
        return dist.new_group(backend="gloo")


def _connection_problem(attempt: BackgroundCall[None], seconds: float) -> str | None:
    try:
        if attempt.wait(seconds):
            return attempt.result()
        what = "it is still not connected to all the others"
    except RuntimeError as error:
        what = str(error).strip().partition("\n")[0].replace("; ", ", ")
    address, is_loopback = own_address()
    if is_loopback:
        return f"{address}, which other hosts cannot reach"
    return f"{address}, and {what}"


class _StoreBarrier:
    """A barrier in the default group's store, at which each rank may name a problem."""

    def __init__(self, is_aborting: Callable[[], bool]) -> None:
        self._store = dist.PrefixStore("nvres/gloo", c10d._get_default_store())
        self._is_aborting = is_aborting
        self._rank, self.size = dist.get_rank(), dist.get_world_size()

    def wait(self, problem: str | None, seconds: float) -> str | None:
        """Returns one rank's problem, if any. Raises as a collective would if one is missing."""
        if self._is_aborting():
            raise dist.DistNetworkError("a restart began while a gloo group was being made")
        # One counter serves all calls, since no rank comes to the next before this one is full.
        number = self._store.add("answers", 0) // self.size
        key = f"problem/{number}"
        if problem:
            self._store.set(key, f"on rank {self._rank} ({socket.gethostname()}), {problem}")
        self._store.add("answers", 1)
        began = time.monotonic()
        # Polled, because a wait in the store would hold off signals.
        while missing := max(0, (number + 1) * self.size - self._store.add("answers", 0)):
            if (waited := time.monotonic() - began) > seconds:
                raise dist.DistStoreError(
                    f"{missing} of {self.size} ranks did not join a gloo group in {seconds:.0f} s"
                )
            time.sleep(min(0.001 + waited / 10, _MOST_POLL_SECONDS))
        return self._store.get(key).decode() if self._store.check([key]) else None

    def give_up(self, problem: str) -> NvresError:
        # The store may end with this process, and the others have yet to read the problem.
        with suppress(dist.DistError):
            self.wait(None, _SECOND_LOOK_SECONDS)
        return NvresError(f"nvres needs gloo between all ranks, but {problem}; {FIX}")
