"""The stored format's inside: the keys of a `torch.distributed.checkpoint`.

nvres/progress               JSON
NAME.PATH                    a tensor of a module or an optimizer, or a DTensor
rankR/NAME.PATH              a tensor of what may differ between ranks
nvres/objects/[rankR/]NAME   a pickle: the object's skeleton, its layout, its tensors' keys, and
                             the whole shapes of those of which a rank saved only its own shard
"""

import pickle
import warnings
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed.checkpoint as dcp
from torch import nn

from nvres.torch_private.model_state import local
from nvres.training.parts import (
    Part,
    State,
    blanks_for,
    difference,
    is_dtensor,
    is_replicated,
    to_host,
)
from nvres.training.peers import Peers
from nvres.training.progress import Progress
from nvres.wire.errors import NvresError

_PROGRESS = "nvres/progress"
_OBJECTS = "nvres/objects/"


def stage(
    progress: Progress, objects: dict[str, Any], per_rank: Collection[str], peers: Peers
) -> dict[str, Any]:
    """A copy in host memory of what this rank will write: of replicated state, only its share."""
    staged: dict[str, Any] = {_PROGRESS: msgspec.json.encode(progress)} if peers.rank == 0 else {}
    for name, thing in objects.items():
        part = Part.of(thing)
        own = name in per_rank or not is_replicated(thing)
        stem = f"rank{peers.rank}/{name}" if own else name
        # Under DDP, rank 0's buffers are the ones that count.
        buffers = dict(thing.named_buffers()) if isinstance(thing, nn.Module) else {}
        keys, shards = {}, {}
        for path, tensor in part.tensors.items():
            resharded = is_dtensor(tensor) and name not in per_rank
            key = keys[path] = f"{name if resharded else stem}.{path}"
            writer = 0 if path in buffers else zlib.crc32(key.encode()) % peers.size
            if is_dtensor(tensor) and not resharded:
                shards[path], tensor = tuple(tensor.shape), local(tensor)
            if own or resharded or writer == peers.rank:
                staged[key] = to_host(tensor)
        if own or peers.rank == 0:
            entry = {
                "skeleton": part.skeleton,
                "layout": part.layout,
                "keys": keys,
                "shards": shards,
            }
            staged[_OBJECTS + stem] = pickle.dumps(entry, protocol=5)
    return staged


def write(staged: dict[str, Any], path: Path, peers: Peers) -> list[Path]:
    """Returns the files that this rank wrote."""
    _allow_single_process()
    dcp.save(
        staged,
        storage_writer=dcp.FileSystemWriter(path, per_thread_copy_ahead=0),
        process_group=peers.group,
        no_dist=peers.group is None,
    )
    files = list(path.glob(f"__{peers.rank}_*.distcp"))
    return [*files, path / ".metadata"] if peers.rank == 0 else files


def read(
    path: Path, saved_size: int, objects: dict[str, Any], per_rank: Collection[str], peers: Peers
) -> State:
    """Leaves the objects as they are, and uses no collective."""
    if per_rank and saved_size != peers.size:
        raise NvresError(
            f"{path} holds {', '.join(per_rank)} for each of {saved_size} ranks, which can't be "
            f"spread over {peers.size}; run with {saved_size}"
        )
    stored: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    entries = {}
    for name in objects:
        stems = (f"rank{peers.rank % saved_size}/{name}", name)
        entries[name] = next((_OBJECTS + s for s in stems if _OBJECTS + s in stored), "")
        if not entries[name]:
            raise _foreign(path, f"it has nothing called {name}")
    small = _load(path, dict.fromkeys([_PROGRESS, *entries.values()], b""))
    parts, blanks = {}, {}
    for name, thing in objects.items():
        entry, now = pickle.loads(small[entries[name]]), Part.of(thing)
        if differs := difference(entry["layout"], now.layout):
            raise _foreign(path, f"in {name}, {differs}")
        blank, tensors = blanks_for(thing, now), {}
        for place, key in entry["keys"].items():
            about = stored[key]
            whole = entry["shards"].get(place)
            tensor = tensors[place] = blank(place, whole or about.size, about.properties.dtype)
            blanks[key] = local(tensor) if whole else tensor
        parts[name] = Part(entry["skeleton"], tensors, entry["layout"])
    _load(path, blanks)
    return State(msgspec.json.decode(small[_PROGRESS], type=Progress), parts)


def _load(path: Path, into: dict[str, Any]) -> dict[str, Any]:
    _allow_single_process()
    dcp.load(into, storage_reader=dcp.FileSystemReader(path), no_dist=True)
    return into


def _foreign(path: Path, why: str) -> NvresError:
    return NvresError(
        f"{path} is a checkpoint of something else: {why}; use another folder, or move it away"
    )


def _allow_single_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", module=".*")
