"""Lets one process create its process groups again after a restart, and tears down the old ones.

While a Wrapper runs, `init_process_group` is safe to repeat and to interrupt. Any init method leads
to the generation's own store. A store that the application passes is used through a second
connection, so that cutting that one frees a wait and harms nothing else.
"""

import gc
import inspect
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from nvres import descriptors
from nvres.torch_private import gloo, groups
from nvres.torch_private.fallback import expect, expect_attributes, patched
from nvres.wire.address import Address
from nvres.wire.background import BackgroundCall

_CONNECT_SECONDS = 30
_RELEASE_SECONDS = 5
_connections: set[tuple[int, int]] = set()
_groups: list[Any] = []

_REGISTRIES = (
    "pg_map",
    "pg_names",
    "pg_group_ranks",
    "pg_backend_config",
    "pg_to_tag",
    "tags_to_pg",
    "pg_coalesce_state",
)


def release_groups() -> None:
    """Call once the function's DDP wrappers are gone.

    If a wrapper drops the last reference to a gloo group, it joins gloo's threads while holding
    the GIL, which they may be waiting for. Dropping a Python reference releases the GIL.
    """
    old, _groups[:] = _groups.copy(), []
    # Gloo's thread may be in an operation that nothing wakes before its timeout.
    BackgroundCall(old.clear, "release").wait(_RELEASE_SECONDS)


def cut_store_connections() -> None:
    for descriptor, inode in list(_connections):
        descriptors.shut_down(descriptor, inode, socket.SHUT_RDWR)


@contextmanager
def redirected(
    store: Address, rank: int, size: int, prefix: str, on_hosting: Callable[[], None]
) -> Iterator[None]:
    """`on_hosting` is called if the application's store turns out to live in this process."""
    _connections.clear()
    build_gloo = dist.ProcessGroupGloo.__init__
    created = 0

    def rendezvous(url: str, own_rank: int = -1, own_size: int = -1, **_: Any) -> Iterator[Any]:
        if (own_rank, own_size) not in ((rank, size), (-1, -1), (rank, -1), (-1, size)):
            raise ValueError(
                f"init_process_group got rank {own_rank} of {own_size}, but this is now rank "
                f"{rank} of {size}; read RANK and WORLD_SIZE inside the wrapped function"
            )
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        connect = partial(
            dist.TCPStore, store.host, store.port, timeout=timeout, wait_for_workers=False
        )
        yield _own_connection(store, connect), rank, size

    def with_new_prefix(given: Any) -> dist.Store:
        nonlocal created
        inner = groups.innermost_store(given)
        if isinstance(inner, dist.TCPStore) and inner.port != store.port:
            if descriptors.listens_on(inner.port):
                on_hosting()
            given = _own_connection(Address(inner.host, inner.port), given.clone)
        created += 1
        return dist.PrefixStore(f"{prefix}/{created}", given)

    def build_gloo_interruptibly(*arguments: Any, **options: Any) -> None:
        # A peer that dies after publishing its address blocks this, even beyond its timeout.
        def build() -> None:
            gloo.mark_this_thread()
            build_gloo(*arguments, **options)

        BackgroundCall(build, "connect").result()

    with ExitStack() as stack:
        with groups.IN_PLACE.guard():
            expect(c10d.rendezvous, "url", "rank", "world_size")
            stack.enter_context(patched(c10d, "rendezvous", rendezvous))
            helper = _with_store(c10d._new_process_group_helper, with_new_prefix)
            stack.enter_context(patched(c10d, "_new_process_group_helper", helper))
        stack.enter_context(patched(dist.ProcessGroupGloo, "__init__", build_gloo_interruptibly))
        yield


def _with_store(
    new_group: Callable[..., Any], exchange: Callable[[dist.Store], dist.Store]
) -> Callable[..., Any]:
    """Exchanges the default group's store, and keeps all groups for `release_groups`."""
    signature = inspect.signature(new_group)
    if "store" not in signature.parameters:
        raise TypeError(f"{new_group.__name__} takes no store")

    def new_process_group(*arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        if groups.default_group() is None:
            call.arguments["store"] = exchange(call.arguments["store"])
        created = new_group(*call.args, **call.kwargs)
        _groups[:] = [*(groups.names() or _groups), created]
        return created

    return new_process_group


def _own_connection(store: Address, connect: Callable[[], dist.Store]) -> dist.Store:
    # TCPStore would retry a dead host until its timeout, and fill the log meanwhile.
    try:
        socket.create_connection((store.host, store.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise dist.DistNetworkError(f"cannot reach the store at {store}: {error}") from None
    before = descriptors.connections_to(store.port)
    connection = BackgroundCall(connect, "connect").result()
    _connections.update(descriptors.connections_to(store.port) - before)
    return connection


def is_possible() -> bool:
    """Finds out now, and not at the first fault, whether torch has what a restart in place uses."""
    with groups.READING.guard():
        expect_attributes(c10d._world, "pg_map", "pg_names")
        expect_attributes(c10d.ProcessGroup, "_get_backend")
    with groups.IN_PLACE.guard():
        expect_attributes(c10d._world, "group_count", *_REGISTRIES)
        expect_attributes(c10d, "_update_default_pg", "_unregister_all_process_groups")
        expect_attributes(c10d, "ProcessGroup.shutdown", "PrefixStore.underlying_store")
        expect(DistributedDataParallel._remove_autograd_hooks, "self")
    return groups.IN_PLACE.is_on


@groups.IN_PLACE.guard()
def forget_groups() -> None:
    """Clears what torch remembers of groups, however far their creation or use had got.

    Their communicators must have been aborted.
    """
    with suppress(Exception):  # It refuses if creation or an earlier destruction was cut short.
        c10d.destroy_process_group()
    c10d._update_default_pg(None)
    for name in _REGISTRIES:
        getattr(c10d._world, name).clear()
    c10d._unregister_all_process_groups()
    c10d._world.group_count = 0
    forget_shardings()


@groups.IN_PLACE.guard()
def forget_shardings() -> None:
    """Meshes of different generations compare equal, so cached shardings would outlive theirs."""
    if tensors := sys.modules.get("torch.distributed.tensor"):
        tensors.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        if torch.__version__ >= "2.10.0a0":
            torch._C._clear_DTensor_sharding_propagator_cache()


@groups.IN_PLACE.guard()
def detach_surviving_wrappers() -> None:
    """A DDP wrapper that is still referenced would go on reducing over its old group."""
    for thing in gc.get_objects():
        if issubclass(type(thing), DistributedDataParallel):
            with suppress(AttributeError):  # Its constructor was interrupted.
                thing._remove_autograd_hooks()
