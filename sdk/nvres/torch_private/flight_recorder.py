"""Reads torch's flight recorder, and counts the sends and receives that gloo leaves out of it."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from nvres.torch_private import groups, nccl
from nvres.torch_private.dynamo import never_compiled
from nvres.torch_private.fallback import Feature, nothing
from nvres.wire import flight_recorder, limits
from nvres.wire.hangs import Group, Operation, Recording, pack_ranks, unpack_ranks
from nvres.wire.text import clip

READING = Feature(
    "reading the flight recorder", instead="A hang is explained less", needs=groups.READING
)
COUNTING_TRANSFERS = Feature(
    "counting sends and receives", instead="A hang in a pipeline is explained less"
)
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
"""Gloo's and NCCL's. A build without NCCL lacks the second."""

_transfers: dict[tuple[str, str, int], tuple[int, tuple[int, ...]]] = {}
"""By group, "send" or "recv", and the peer's rank in the group: the count and the last shape."""


@READING.or_else(list)
def current_groups() -> list[Group]:
    members = sys.modules["torch.distributed"].get_process_group_ranks
    return [
        Group(clip(name, limits.NAME_CHARS), pack_ranks(members(group)))
        for group, name in groups.names_that_can_hang().items()
    ]


@READING.or_else(nothing)
def read(known: list[Group], since_ns: int) -> Recording | None:
    """It holds the GIL for up to 0.1 s and queries CUDA events, so call it only in a standstill."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if c10d is None:
        return None
    readers = (getattr(c10d, name) for name in _DUMPS if hasattr(c10d, name))
    dumps = [pickle.loads(reader(True, True, False)) for reader in readers]
    parts = [flight_recorder.parse(dump, known, since_ns) for dump in dumps]
    issued = groups.collective_counts() or {}
    if any(issued.values()) and not (_transfers or any(part.operations for part in parts)):
        return None  # The user has turned the recorder off, or it does not know this back end.
    on_gpu = _on_gpu() | {each.group for part in parts[1:] for each in part.operations}
    return replace(flight_recorder.join(parts, on_gpu), transfers=_counted_transfers(known))


def _on_gpu() -> set[str]:
    return {name for group, name in groups.names().items() if nccl.backend_of(group) is not None}


def with_last_unfinished(recording: Recording) -> Recording:
    """For a rank whose collective has raised, after which gloo retires it like any other."""
    operations = recording.operations
    if not operations or any(each.state != "done" or each.on_gpu for each in operations):
        return recording
    return replace(
        recording, operations=(*operations[:-1], replace(operations[-1], state="unfinished"))
    )


def transfer_count() -> int:
    return sum(count for count, _ in list(_transfers.values()))


def forget_transfers() -> None:
    _transfers.clear()


def count_transfers() -> None:
    """`send`, `isend`, `batch_isend_irecv` and their counterparts all end in these two methods."""
    with COUNTING_TRANSFERS.guard():
        kind = sys.modules["torch.distributed"].ProcessGroup
        for name in ("send", "recv"):
            setattr(kind, name, _counting(name, getattr(kind, name)))


def _counting(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    @never_compiled(nor_callees=True)
    def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
        with COUNTING_TRANSFERS.guard():
            if len(args) > 1 and COUNTING_TRANSFERS.is_on:
                key = group.group_name, name, args[1]
                count, _ = _transfers.pop(key, (0, ()))
                _transfers[key] = count + 1, args[0][0].shape
        with groups.uncounted(group):
            return method(group, *args, **kwargs)

    return counted


def _counted_transfers(known: list[Group]) -> tuple[Operation, ...]:
    on_gpu = _on_gpu()
    members = {group.name: list(unpack_ranks(group.members)) for group in known}
    return tuple(
        Operation(
            group, name, count, flight_recorder.clip_shapes([shape]), peer=members[group][peer]
        )
        for (group, name, peer), (count, shape) in list(_transfers.items())[-limits.OPERATIONS :]
        if group not in on_gpu and 0 <= peer < len(members.get(group, ()))
    )
