"""Turns a dump of torch's flight recorder into a `Recording`, in a live rank or from a file."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.base import Count
from nvres.wire.hangs import Group, Operation, Ranges, Recording, pack_ranks, unpack_ranks
from nvres.wire.locations import Location, location, own_line
from nvres.wire.text import clip

OWN_GROUP = "nvres_snapshots"
"""The description of a group in which no rank waits for long, so it has no part in a hang."""
_DONE_KEPT = 3
"""For each group. Gloo lets some ranks finish a collective whose sizes differ."""
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_CALLERS = {
    "/torch/distributed/pipelining/": "the pipeline",
    "/torch/distributed/checkpoint/": "the checkpoint",
    "/torch/distributed/fsdp/": "FSDP",
    "/torch/distributed/tensor/": "DTensor",
    "/torch/nn/parallel/": "DDP",
    "/torch/distributed/algorithms/ddp_comm_hooks/": "DDP",
    "/torch/nn/modules/_functions.py": "SyncBatchNorm",
}
"""By the innermost frame that is in one of these."""


class _Frame(Struct, gc=False):
    filename: str
    line: int
    name: str


class _Entry(Struct, gc=False):
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: Count
    p2p_seq_id: Count = 0
    pg_id: int = -1
    input_sizes: tuple[tuple[Count, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    state: str = "scheduled"
    retired: bool = False
    is_p2p: bool = False
    time_created_ns: int = 0
    frames: tuple[_Frame, ...] = ()
    """The innermost comes first."""


class _Config(Struct):
    desc: str = ""
    ranks: str | tuple[int, ...] = ()


class _Status(Struct):
    last_enqueued_collective: int = -1
    last_started_collective: int = -1


class _Dump(Struct):
    version: str
    entries: tuple[_Entry, ...] = ()
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


def parse(dump: object, groups: Sequence[Group] = (), since_ns: int = 0) -> Recording:
    """Raises ValueError for what is no dump.

    A live rank knows its `groups` better than the dump, and since when they have existed.
    """
    try:
        read = msgspec.convert(dump, _Dump, strict=False)  # In JSON some numbers are text.
        known = {group.name: group for group in groups or _groups(read)}
    except (TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None
    # A group that is made again has its old name, and a new id.
    ids = {entry.process_group[0]: entry.pg_id for entry in read.entries}
    entries = [
        entry
        for entry in read.entries
        if entry.pg_id == ids[entry.process_group[0]] and entry.time_created_ns >= since_ns
        if entry.process_group[1] != OWN_GROUP
    ]
    done = _done(entries)
    finished = {} if groups else _issued_by_status(read, ids)
    finished |= {e.process_group[0]: e.collective_seq_id for e in entries}
    for entry, is_done in zip(reversed(entries), reversed(done), strict=True):
        if not (is_done or entry.is_p2p):
            finished[entry.process_group[0]] = max(entry.collective_seq_id - 1, 0)
    descriptions = dict(entry.process_group for entry in entries)
    for name in descriptions.keys() - known.keys():
        known[name] = Group(name)
    return Recording(
        tuple(
            Group(
                clip(name, limits.NAME_CHARS),
                group.members,
                clip(descriptions.get(name, group.description), limits.NAME_CHARS),
                finished.get(name),
            )
            for name, group in known.items()
        )[: limits.OPERATIONS],
        _operations(entries, done, known, read.pg_status),
    )


def join(parts: Sequence[Recording], on_gpu: set[str]) -> Recording:
    """A live rank's recordings: gloo's, and then NCCL's if it has one.

    Both may serve one group, each with numbers of its own, so gloo's side gets another name.
    """

    def name(group: str) -> str:
        return clip(f"{group} (cpu)", limits.NAME_CHARS) if group in on_gpu else group

    groups, operations = [], []
    for gloo in parts[:1]:
        used = {each.group for each in gloo.operations}
        listed = (g for g in gloo.groups if g.name in used or g.name not in on_gpu)
        groups += [replace(group, name=name(group.name)) for group in listed]
        operations += [replace(each, group=name(each.group)) for each in gloo.operations]
    for nccl in parts[1:]:
        groups += [group for group in nccl.groups if group.name in on_gpu]
        operations += nccl.operations
    if len(operations) > limits.OPERATIONS:
        operations.sort(key=lambda each: each.state != "done")
    return Recording(tuple(groups[: limits.OPERATIONS]), tuple(operations[-limits.OPERATIONS :]))


def _groups(dump: _Dump) -> list[Group]:
    """Gloo's dumps have one without a name or members."""
    return [
        Group(name, _members(config.ranks), config.desc)
        for name, config in dump.pg_config.items()
        if name
    ]


@lru_cache(maxsize=64)
def _members(ranks: str | tuple[int, ...]) -> Ranges:
    listed = msgspec.convert(json.loads(ranks) if isinstance(ranks, str) else ranks, list[int])
    if not all(0 <= rank < limits.RANKS for rank in listed):
        raise ValueError("a group has a member that is no rank")
    return pack_ranks(listed)


def _issued_by_status(dump: _Dump, ids: Mapping[str, int]) -> dict[str, int]:
    """For groups without entries. The status goes by local ids, which count up as the names do."""
    names, numbers = dump.pg_config.keys(), dump.pg_status.keys()
    if len(names) != len(numbers) or not all(each.isdecimal() for each in (*names, *numbers)):
        return {}
    pairs = dict(zip(sorted(names, key=int), sorted(numbers, key=int), strict=True))
    if any(pairs.get(name) != str(id) for name, id in ids.items()):
        return {}
    return {n: max(dump.pg_status[id].last_enqueued_collective, 0) for n, id in pairs.items()}


def _operations(
    entries: list[_Entry],
    done: list[bool],
    groups: Mapping[str, Group],
    status: Mapping[str, _Status],
) -> tuple[Operation, ...]:
    unfinished = [n for n in range(len(entries)) if not done[n]][: limits.OPERATIONS * 2 // 3]
    kept: Counter[str] = Counter()
    finished = []
    for n in reversed(range(len(entries))):
        group = entries[n].process_group[0]
        if done[n] and not entries[n].is_p2p and kept[group] < _DONE_KEPT:
            kept[group] += 1
            finished.append(n)
    chosen = sorted([*unfinished, *finished][: limits.OPERATIONS])
    signatures = [(e.profiling_name, e.input_sizes, _lines(e)) for e in entries]
    counts = Counter(signatures)
    operations = []
    for n in chosen:
        entry = entries[n]
        tracks_starts = status.get(str(entry.pg_id), _Status()).last_started_collective >= 0
        is_queued = tracks_starts and entry.state == "scheduled" and not entry.is_p2p
        state: Literal["queued", "unfinished", "done"] = "queued" if is_queued else "unfinished"
        group = entry.process_group[0]
        repeats = counts[signatures[n]] - 1
        operations.append(_operation(entry, groups[group], "done" if done[n] else state, repeats))
    return tuple(each for each in operations if each.name != "coalesced")


def _lines(entry: _Entry) -> tuple[int, ...]:
    return tuple(frame.line for frame in entry.frames)


def _done(entries: list[_Entry]) -> list[bool]:
    """Gloo only retires an entry. NCCL completes it, but of a batch only the entry that ends it."""
    done = [False] * len(entries)
    overtaken: set[str] = set()
    batches: dict[tuple[str, int], bool] = {}
    for n in reversed(range(len(entries))):
        entry = entries[n]
        group, is_complete = entry.process_group[0], entry.state == "completed"
        if entry.profiling_name.startswith("gloo"):
            done[n] = entry.retired
        elif entry.is_p2p:
            done[n] = batches.setdefault((group, entry.p2p_seq_id), is_complete)
        elif is_complete or group in overtaken:
            done[n] = True
            overtaken.add(group)
    return done


def _operation(
    entry: _Entry, group: Group, state: Literal["queued", "unfinished", "done"], repeats: int
) -> Operation:
    backend, _, name = entry.profiling_name.partition(":")
    peer = None
    if transfer := _TRANSFER.fullmatch(name):
        members, place = list(unpack_ranks(group.members)), int(transfer[2])
        name, peer = transfer[1], members[place] if place < len(members) else None
    name = "barrier" if name.endswith("barrier") else name.strip("_").removesuffix("_base")
    stack = [location(frame.filename, frame.line, frame.name) for frame in reversed(entry.frames)]
    has_input = name != "barrier"
    return Operation(
        group=clip(group.name, limits.NAME_CHARS),
        name=clip(name, limits.NAME_CHARS),
        number=entry.collective_seq_id,
        sizes=clip_shapes(entry.input_sizes) if has_input else (),
        elements=min(sum(map(math.prod, entry.input_sizes)), 2**53) if has_input else 0,
        dtype=clip("".join(entry.input_dtypes[:1]), limits.NAME_CHARS) if has_input else "",
        state=state,
        on_gpu=backend != "gloo",
        peer=peer,
        caller=_caller(name, stack),
        location=own_line(stack),
        repeats=repeats,
    )


def clip_shapes(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(shape[: limits.DIMENSIONS]) for shape in shapes[: limits.SHAPES])


def _caller(name: str, stack: list[Location]) -> str:
    # DDP reduces gradients from C++, so that the innermost Python frame is the backward call.
    if name == "all_reduce" and stack and stack[-1].file.endswith("/torch/autograd/graph.py"):
        return "DDP"
    own = own_line(stack)
    for frame in reversed(stack):
        if frame is own:
            break
        if caller := next((_CALLERS[part] for part in _CALLERS if part in frame.file), None):
            return caller
    return ""
