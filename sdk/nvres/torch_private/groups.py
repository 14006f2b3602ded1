"""Reads torch's registry of process groups, from any thread, without importing torch."""

import sys
from typing import Any

from nvres.wire import limits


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


def collective_counts() -> dict[str, int] | None:
    """How many collectives this rank has issued, by group name."""
    if default_group() is None:
        return None
    counts = {}
    for group, name in list(_world().pg_names.items())[: limits.PROCESS_GROUPS]:
        try:
            counts[name[: limits.NAME_CHARS]] = group._get_sequence_number_for_group()
        except RuntimeError:
            continue  # Its back end keeps no count.
    return counts
