"""Reads torch's registry of process groups, from any thread, without importing torch."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nvres.wire import limits

_uncounted: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def default_group() -> Any:
    """None until there is one."""
    return getattr(_world(), "default_pg", None)


def default_store_address() -> tuple[str, int] | None:
    """Where the default group's store is served, if over TCP."""
    entry = _world().pg_map.get(default_group()) if _world() else None
    store = innermost_store(entry[1]) if entry else None
    return (store.host, store.port) if store is not None and hasattr(store, "port") else None


def innermost_store(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def names() -> dict[Any, str]:
    """Of all registered groups."""
    return dict(getattr(_world(), "pg_names", {}))


def count_of(group: Any) -> int | None:
    """How many collectives this rank has issued in it. None if its back end keeps no count."""
    try:
        return int(group._get_sequence_number_for_group()) - _uncounted.get(group, 0)
    except RuntimeError:
        return None


@contextmanager
def uncounted(group: Any) -> Iterator[None]:
    """Gloo counts sends and receives too, after which ranks' counts could not be compared."""
    before = count_of(group) or 0
    yield
    _uncounted[group] = _uncounted.get(group, 0) + (count_of(group) or 0) - before


def collective_counts() -> dict[str, int] | None:
    """By group name."""
    if default_group() is None:
        return None
    listed = list(names().items())[: limits.PROCESS_GROUPS]
    counts = {name[: limits.NAME_CHARS]: count_of(group) for group, name in listed}
    return {name: count for name, count in counts.items() if count is not None}
