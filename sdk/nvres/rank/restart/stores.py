"""The fresh store that the active rank 0 hosts for each generation."""

import socket
from collections import deque

import torch.distributed as dist

from nvres.wire.address import Address
from nvres.wire.restarts import StoreAddress
from nvres.wire.sockets import Endpoint

_hosted: deque[dist.TCPStore] = deque(maxlen=2)
"""Slower ranks may still use the previous store. The last outlives the call, as its group may."""


def host_store(collector: Endpoint) -> StoreAddress:
    own, (listener, address) = _own_address(collector), open_port(collector)
    server = dist.TCPStore(
        own,
        address.port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    _hosted.append(server)
    return address


def open_port(collector: Endpoint) -> tuple[socket.socket, StoreAddress]:
    """Listens on a port that the other ranks can reach."""
    bound, told = hosts_for_port(collector)
    listener = Address(bound, 0).listen()
    return listener, StoreAddress(told, listener.getsockname()[1])


def hosts_for_port(collector: Endpoint) -> tuple[str, str]:
    """The address to listen on, and the host to give other ranks in a `StoreAddress`."""
    own = _own_address(collector)
    anywhere = "::" if ":" in own else "0.0.0.0"
    told = own
    if own == collector.numeric.host or Address(own, 0).is_loopback:
        # Only the first collector's host may be known to each node by another name.
        told = collector.address.host if collector.first_host else ""
    return own if collector.address.is_loopback else anywhere, told


def _own_address(collector: Endpoint) -> str:
    target = collector.numeric  # A restart asks no name server.
    with socket.socket(target.family, socket.SOCK_DGRAM) as route:
        route.connect((target.host, target.port))  # Sends nothing; it only picks the interface.
        return str(route.getsockname()[0])


def locate_store(store: StoreAddress, collector: Endpoint) -> Address:
    return Address(store.host or collector.first_host or collector.numeric.host, store.port)
