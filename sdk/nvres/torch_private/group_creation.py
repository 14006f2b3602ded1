"""Makes `init_process_group` safe to repeat and to interrupt, while a Wrapper runs.

Any init method leads to the generation's own store. A store that the application passes is used
through a second connection, so that cutting that one frees a wait and harms nothing else.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from nvres import descriptors
from nvres.aside import Aside
from nvres.torch_private import gloo
from nvres.torch_private.groups import innermost_store
from nvres.wire.address import Address

_CONNECT_SECONDS = 30
_RELEASE_SECONDS = 5
_STORE_ARGUMENT = 4
_connections: set[tuple[int, int]] = set()
_groups: list[Any] = []


def release_groups() -> None:
    """Call once the function's DDP wrappers are gone.

    If a wrapper drops the last reference to a gloo group, it joins gloo's threads while holding
    the GIL, which they may be waiting for. Dropping a Python reference releases the GIL.
    """
    # Aside, because gloo's thread may be in an operation that nothing wakes before its timeout.
    old, _groups[:] = _groups.copy(), []
    releaser = threading.Thread(target=old.clear, name="nvres-release", daemon=True)
    releaser.start()
    releaser.join(_RELEASE_SECONDS)


def cut_store_connections() -> None:
    for descriptor, inode in list(_connections):
        descriptors.shut_down(descriptor, inode, socket.SHUT_RDWR)


@contextmanager
def redirected(
    store: Address, rank: int, size: int, prefix: str, on_hosting: Callable[[], None]
) -> Iterator[None]:
    """`on_hosting` is called if the application's store turns out to live in this process."""
    _connections.clear()
    new_group: Callable[..., Any] = c10d._new_process_group_helper
    build_gloo = dist.ProcessGroupGloo.__init__
    created = 0

    def rendezvous(url: str, own_rank: int = -1, own_size: int = -1, **_: Any) -> Iterator[Any]:
        if (own_rank, own_size) not in ((rank, size), (-1, -1), (rank, -1), (-1, size)):
            raise ValueError(
                f"init_process_group got rank {own_rank} of {own_size}, but this is now rank "
                f"{rank} of {size}; read RANK and WORLD_SIZE inside the wrapped function"
            )
        yield _connect(store), rank, size

    def new_process_group(*arguments: Any, **options: Any) -> Any:
        nonlocal created
        if c10d._world.default_pg is not None:
            return _keep(new_group(*arguments, **options))
        given = arguments[_STORE_ARGUMENT]
        inner = innermost_store(given)
        if isinstance(inner, dist.TCPStore) and inner.port != store.port:
            if descriptors.listens_on(inner.port):
                on_hosting()
            given = _own_connection(Address(inner.host, inner.port), given.clone)
        created += 1
        fresh = dist.PrefixStore(f"{prefix}/{created}", given)
        rest = arguments[_STORE_ARGUMENT + 1 :]
        return _keep(new_group(*arguments[:_STORE_ARGUMENT], fresh, *rest, **options))

    def build_gloo_aside(*arguments: Any, **options: Any) -> None:
        # A peer that dies after publishing its address blocks this, even beyond its timeout.
        def build() -> None:
            gloo.mark_this_thread()
            build_gloo(*arguments, **options)

        Aside(build, "nvres-connect").result()

    with ExitStack() as stack:
        stack.enter_context(patch.object(c10d, "rendezvous", rendezvous))
        stack.enter_context(patch.object(c10d, "_new_process_group_helper", new_process_group))
        stack.enter_context(patch.object(dist.ProcessGroupGloo, "__init__", build_gloo_aside))
        yield


def _keep(created: Any) -> Any:
    _groups[:] = [*(group for group in _groups if group in c10d._world.pg_map), created[0]]
    return created


def _connect(store: Address) -> dist.Store:
    patience = timedelta(seconds=_CONNECT_SECONDS)
    return _own_connection(
        store,
        lambda: dist.TCPStore(store.host, store.port, timeout=patience, wait_for_workers=False),
    )


def _own_connection(store: Address, connect: Callable[[], dist.Store]) -> dist.Store:
    # TCPStore would retry a dead host until its timeout, and fill the log meanwhile.
    try:
        socket.create_connection((store.host, store.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise dist.DistNetworkError(f"cannot reach the store at {store}: {error}") from None
    before = descriptors.connections_to(store.port)
    connection = Aside(connect, "nvres-connect").result()
    _connections.update(descriptors.connections_to(store.port) - before)
    return connection
