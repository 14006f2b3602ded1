"""A TCP address, as users write it and as sockets need it."""

import ipaddress
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from nvres.wire.errors import NvresError, UsageError

_FORM = re.compile(r"(?:tcp://)?(?:\[([0-9a-fA-F:.]+)\]|([\w.\-]+|\*)):([0-9]{1,5})", re.ASCII)
_RETRY_SECONDS = 0.2
_T = TypeVar("_T")


class Unresolved(NvresError):
    """A name has no address now. The name server may be busy, or a pod may be yet to start."""


def until_resolved(attempt: Callable[[], _T], seconds: float) -> _T:
    """Repeat `attempt` while it raises `Unresolved`, for at most this long."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except Unresolved:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, source: str = "the address") -> "Address":
        match = _FORM.fullmatch(text.strip())
        if not match or int(match[3]) > 65535:
            raise UsageError(
                f"{source} {text!r} is not HOST:PORT; write it like node07:7411 or [::1]:7411"
            )
        return cls((match[1] or match[2]).replace("*", "0.0.0.0"), int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> "Address":
        """This address with a numeric host. IPv4 is preferred."""
        if self.is_numeric:
            return self
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            is_malformed = isinstance(error, UnicodeError)
            raise (NvresError if is_malformed else Unresolved)(
                f"the host name {self.host!r} does not resolve; check it, or use an IP address"
            ) from None
        best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(best[4][0]), self.port)

    @property
    def is_numeric(self) -> bool:
        try:
            ipaddress.ip_address(self.host)
        except ValueError:
            return False
        return True

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        """This goes by spelling, since a host's name may resolve to loopback on that host alone."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def listen(self) -> socket.socket:
        """A listening socket. Only one process can have it, so it also serves as a lock."""
        numeric = self.resolved()
        return socket.create_server(
            (numeric.host, self.port),
            family=numeric.family,
            backlog=8192,
            dualstack_ipv6=numeric.host == "::" and socket.has_dualstack_ipv6(),
        )


@contextmanager
def reserved_port() -> Iterator[int]:
    """Holds a port for a server that is yet to start, such as rank 0's store.

    It is bound but not listening, so the kernel gives it to nobody else. The server can bind it
    all the same, because both sockets allow their address's reuse.
    """
    both = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if both else socket.AF_INET) as held:
        if both:
            held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        held.bind(("", 0))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield held.getsockname()[1]
