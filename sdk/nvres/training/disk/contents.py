"""The stored format's inside: the keys of a `torch.distributed.checkpoint`.

nvres/progress               JSON
NAME.PATH                    a tensor of a module or an optimizer, or a DTensor
rankR/NAME.PATH              a tensor of what may differ between ranks
nvres/objects/[rankR/]NAME   a pickle: the object's skeleton, its layout, its tensors' keys, and
                             the whole shapes of those of which a rank saved only its own shard
nvres/notes/rankR            a pickle: its random states, flags and place in the data

Format 1 has no notes, none of the objects whose names begin with nvres/, and a seed.
"""

import pickle
import warnings
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed.checkpoint as dcp
from torch import Tensor

from nvres.rank.runtime import get_runtime
from nvres.torch_private.model_state import local
from nvres.training.objects import AsBuilt, Objects
from nvres.training.parts import (
    BUFFERS,
    Notes,
    Part,
    State,
    blanks_for,
    difference,
    digest_of_weights,
    is_dtensor,
    is_replicated,
    to_host,
)
from nvres.training.peers import Peers
from nvres.training.progress import Progress
from nvres.wire.errors import NvresError

_PROGRESS = "nvres/progress"
_OBJECTS = "nvres/objects/"
_NOTES = "nvres/notes/rank"


@dataclass
class Staged:
    """A copy in host memory of what this rank will write: of replicated state, only its share."""

    as_built: AsBuilt
    items: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    """The same tensors, by object."""

    @property
    def size(self) -> int:
        return sum(local(item).nbytes for item in self.items.values() if isinstance(item, Tensor))

    def spoilt(self) -> str | None:
        return self.as_built.spoilt(self.parts.items())

    def clear(self) -> None:
        self.items, self.parts = {}, {}


def stage(
    progress: Progress, notes: Notes, objects: Objects, as_built: AsBuilt, peers: Peers
) -> Staged:
    """Every rank calls it."""
    staged = Staged(as_built, {f"{_NOTES}{peers.rank}": pickle.dumps(notes, 5)})
    if peers.rank == 0:
        staged.items[_PROGRESS] = msgspec.json.encode(progress)
    objects.buffers.find_new()
    parts = {name: Part.of(thing) for name, thing in objects.all.items()}
    parts[BUFFERS] = _own_buffers(objects, parts, as_built, peers)
    shared = _held_alike(objects, peers)
    for name, part in parts.items():
        own, tensors = name not in shared, {}
        stem = f"rank{peers.rank}/{name}" if own else name
        keys, shards = {}, {}
        for path, tensor in part.tensors.items():
            resharded = is_dtensor(tensor) and name not in objects.per_rank
            key = keys[path] = f"{name if resharded else stem}.{path}"
            # Under DDP, rank 0's buffers are the ones that count.
            is_buffer = f"{name}.{path}" in objects.buffers
            writer = 0 if is_buffer else zlib.crc32(key.encode()) % peers.size
            if is_dtensor(tensor) and not resharded:
                shards[path], tensor = tuple(tensor.shape), local(tensor)
            if own or resharded or writer == peers.rank:
                staged.items[key] = tensors[path] = to_host(tensor)
        staged.parts[name] = replace(part, tensors=tensors)
        if own or peers.rank == 0:
            layout = as_built.layout(name, part, objects)
            entry = {"skeleton": part.skeleton, "layout": layout, "keys": keys, "shards": shards}
            staged.items[_OBJECTS + stem] = pickle.dumps(entry, protocol=5)
    return staged


def _held_alike(objects: Objects, peers: Peers) -> set[str]:
    """The modules and optimizers of which the ranks may each write a share."""
    names = [
        n for n, t in objects.scripts.items() if is_replicated(t) and n not in objects.per_rank
    ]
    mine = [digest_of_weights(objects.scripts[name]) for name in sorted(names) if peers.size > 1]
    differ = peers.highest(0, *map(int, map(int.__ne__, mine, peers.share(mine))))[1:]
    return set(names) - {name for name, flag in zip(sorted(names), differ, strict=False) if flag}


def _own_buffers(objects: Objects, parts: dict[str, Part], as_built: AsBuilt, peers: Peers) -> Part:
    """Those that loading the modules would not put right."""
    mine = objects.buffers.digests()
    rank_0s = peers.share(mine)
    saved = {f"{name}.{path}" for name in objects.modules for path in parts[name].tensors}

    def is_needed(path: str) -> bool:
        now, built = mine.get(path), as_built.buffers.get(path)
        if now is None or built is None:
            return now != built or path.endswith(".")  # That is a module's extra state.
        if now[0] != built[0]:
            return True
        return now != (rank_0s.get(path) if path in saved else built)

    return Part.of_state({p: v for p, v in objects.buffers.state_dict().items() if is_needed(p)})


def write(staged: Staged, path: Path, peers: Peers) -> list[Path]:
    """Returns the files that this rank wrote."""
    _allow_single_process()
    dcp.save(
        staged.items,
        storage_writer=dcp.FileSystemWriter(path, per_thread_copy_ahead=0),
        planner=_SavePlanner(),
        process_group=peers.group,
        no_dist=peers.group is None,
    )
    files = list(path.glob(f"__{peers.rank}_*.distcp"))
    return [*files, path / ".metadata"] if peers.rank == 0 else files


def read(path: Path, saved_size: int, objects: Objects, as_built: AsBuilt, peers: Peers) -> State:
    """Leaves the objects as they are, and uses no collective."""
    if objects.per_rank and saved_size != peers.size:
        raise NvresError(
            f"{path} holds {', '.join(objects.per_rank)} for each of {saved_size} ranks, which "
            f"can't be spread over {peers.size}; run with {saved_size}"
        )
    stored: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    entries, rank = {}, peers.rank % saved_size
    for name in objects.all:
        keys = (_OBJECTS + stem for stem in (f"rank{rank}/{name}", name))
        if key := next(filter(stored.__contains__, keys), None):
            entries[name] = key
        elif name in objects.scripts:
            raise _foreign(path, f"it has nothing called {name}")
    notes = [key for key in [f"{_NOTES}{rank}"] if key in stored]
    small = _load(path, dict.fromkeys([_PROGRESS, *notes, *entries.values()], b""))
    parts, blanks = {}, {}
    for name, key in entries.items():
        thing = objects.all[name]
        entry, now = pickle.loads(small[key]), Part.of(thing)
        if differs := difference(entry["layout"], as_built.layout(name, now, objects)):
            raise _foreign(path, f"in {name}, {differs}")
        blank, tensors = blanks_for(thing, now), {}
        for place, key in entry["keys"].items():
            about = stored[key]
            whole = entry["shards"].get(place)
            tensor = tensors[place] = blank(place, whole or about.size, about.properties.dtype)
            blanks[key] = local(tensor) if whole else tensor
        parts[name] = Part(entry["skeleton"], tensors, entry["layout"])
    _load(path, blanks)
    progress = msgspec.json.decode(small[_PROGRESS], type=Progress)
    return State(progress, parts, pickle.loads(small[notes[0]]) if notes else {})


def _load(path: Path, into: dict[str, Any]) -> dict[str, Any]:
    _allow_single_process()
    dcp.load(into, storage_reader=dcp.FileSystemReader(path), planner=_LoadPlanner(), no_dist=True)
    return into


class _SavePlanner(dcp.DefaultSavePlanner):
    """Counts each item as progress, so that a slow disk is not taken for a hang."""

    def resolve_data(self, write_item: Any) -> Any:
        get_runtime().progress.copied += 1
        return super().resolve_data(write_item)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        get_runtime().progress.copied += tensor.nbytes


def _foreign(path: Path, why: str) -> NvresError:
    return NvresError(
        f"{path} is a checkpoint of something else: {why}; use another folder, or move it away"
    )


def _allow_single_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", module=".*")
