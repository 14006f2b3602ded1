"""Reads torch's registry of process groups, from any thread, without importing torch."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvres.torch_private.fallback import Feature, nothing
from nvres.wire import limits

READING = Feature(
    "reading process groups",
    instead="A hang may name all ranks, and a restart needs new processes (--max-restarts)",
)
COUNTING = Feature("counting collectives", instead="A hang may name all ranks", needs=READING)
IN_PLACE = Feature(
    "restarting in place",
    instead="A restart needs new processes, which nvres-run starts within --max-restarts",
    needs=READING,
)

never_waited_in: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Groups of ours whose collectives hold up no rank."""
_uncounted: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def _c10d() -> Any:
    """Returns torch's module, or None while it is not imported or only half imported."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "init_process_group") else None


def default_group() -> Any:
    return c10d.group.WORLD if (c10d := _c10d()) else None


@READING.or_else(nothing)
def default_store() -> Any:
    entry = c10d._world.pg_map.get(default_group()) if (c10d := _c10d()) else None
    return entry[1] if entry else None


@READING.or_else(nothing)
def default_store_address() -> tuple[str, int] | None:
    """Where the default group's store is served, if over TCP."""
    store = innermost_store(default_store())
    return (store.host, store.port) if store is not None and hasattr(store, "port") else None


def innermost_store(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


@READING.or_else(dict)
def names() -> dict[Any, str]:
    """The name of each registered group."""
    return dict(c10d._world.pg_names) if (c10d := _c10d()) else {}


def names_that_can_hang() -> dict[Any, str]:
    return {group: name for group, name in names().items() if group not in never_waited_in}


@COUNTING.or_else(nothing)
def count_of(group: Any) -> int | None:
    """How many collectives this rank has issued in it. None if its back end keeps no count."""
    try:
        return int(group._get_sequence_number_for_group()) - _uncounted.get(group, 0)
    except RuntimeError:
        return None


@contextmanager
def uncounted(group: Any) -> Iterator[None]:
    """Leaves sends and receives out of the count, which would else differ between ranks."""
    before = count_of(group) or 0
    yield
    _uncounted[group] = _uncounted.get(group, 0) + (count_of(group) or 0) - before


def collective_counts() -> dict[str, int] | None:
    """How many collectives this rank has issued, by group name."""
    if default_group() is None:
        return None
    listed = list(names_that_can_hang().items())[: limits.PROCESS_GROUPS]
    counts = {name[: limits.NAME_CHARS]: count_of(group) for group, name in listed}
    return {name: count for name, count in counts.items() if count is not None}
