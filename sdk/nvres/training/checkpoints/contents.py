"""Writes and reads what is in a checkpoint, under these keys of `torch.distributed.checkpoint`:

nvres/progress               the `Position`, as JSON
NAME.PATH                    a tensor of a module or an optimizer, or a DTensor
rankR/NAME.PATH              a tensor of what may differ between ranks
nvres/objects/[rankR/]NAME   a pickle: the object's skeleton, its layout, its tensors' keys, and
                             the whole shapes of those of which a rank saved only its own shard
nvres/notes/rankR            a pickle of its `LoopState`

Format 1 has a seed in its JSON, and lacks the notes and the objects whose names begin with nvres/.
"""

import pickle
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from nvres.log import log
from nvres.rank.progress import Progress
from nvres.torch_private.training_state import local
from nvres.training.checkpoints.folder import Damaged, Folder, read_manifest
from nvres.training.peers import Peers
from nvres.training.state.objects import AsBuilt, Objects
from nvres.training.state.values import (
    BUFFERS,
    LoopState,
    ObjectState,
    Position,
    TrainingState,
    blanks_for,
    digest_of_weights,
    is_dtensor,
    is_replicated,
    layout_difference,
)
from nvres.wire.errors import NvresError

_POSITION = "nvres/progress"
_OBJECTS = "nvres/objects/"
_LOOP_STATE = "nvres/notes/rank"
_T = TypeVar("_T")


@dataclass
class Staged:
    """A copy in host memory of what this rank will write. Of replicated state it has a share."""

    as_built: AsBuilt
    items: dict[str, Any] = field(default_factory=dict)
    states: dict[str, ObjectState] = field(default_factory=dict)
    """The same tensors, by object."""

    @property
    def size(self) -> int:
        return sum(local(item).nbytes for item in self.items.values() if isinstance(item, Tensor))

    def non_finite(self) -> str | None:
        return self.as_built.non_finite(self.states)

    def clear(self) -> None:
        self.items, self.states = {}, {}


def stage(position: Position, loop_state: LoopState, objects: Objects, peers: Peers) -> Staged:
    """Copies what this rank will write. Every rank calls it."""
    staged = Staged(objects.as_built, {f"{_LOOP_STATE}{peers.rank}": pickle.dumps(loop_state, 5)})
    if peers.rank == 0:
        staged.items[_POSITION] = msgspec.json.encode(position)
    objects.buffers.rescan()
    states = {name: ObjectState.of(obj) for name, obj in objects.all.items()}
    states[BUFFERS] = _own_buffers(objects, states, peers)
    shared = _held_alike(objects, peers)
    for name, state in states.items():
        own, tensors = name not in shared, {}
        stem = f"rank{peers.rank}/{name}" if own else name
        keys, shards = {}, {}
        for path, tensor in state.tensors.items():
            resharded = is_dtensor(tensor) and name not in objects.per_rank
            key = keys[path] = f"{name if resharded else stem}.{path}"
            # Under DDP, rank 0's buffers are the ones that count.
            is_buffer = f"{name}.{path}" in objects.buffers
            writer = 0 if is_buffer else zlib.crc32(key.encode()) % peers.size
            if is_dtensor(tensor) and not resharded:
                shards[path], tensor = tuple(tensor.shape), local(tensor)
            if own or resharded or writer == peers.rank:
                staged.items[key] = tensors[path] = objects.to_host(tensor)
        staged.states[name] = replace(state, tensors=tensors)
        if own or peers.rank == 0:
            layout = objects.layout(name, state)
            entry = {"skeleton": state.skeleton, "layout": layout, "keys": keys, "shards": shards}
            staged.items[_OBJECTS + stem] = pickle.dumps(entry, protocol=5)
    return staged


def _held_alike(objects: Objects, peers: Peers) -> set[str]:
    """The modules and optimizers of which the ranks may each write a share."""
    stateful = objects.stateful
    names = sorted(n for n in stateful if is_replicated(stateful[n]) and n not in objects.per_rank)
    mine = [digest_of_weights(stateful[name]) for name in names if peers.size > 1]
    differ = peers.maximum(0, *map(int, map(int.__ne__, mine, peers.broadcast(mine))))[1:]
    return set(names) - {name for name, flag in zip(names, differ, strict=False) if flag}


def _own_buffers(objects: Objects, states: dict[str, ObjectState], peers: Peers) -> ObjectState:
    """The buffers that loading the modules would not restore on this rank."""
    mine = objects.buffers.digests()
    rank_0s = peers.broadcast(mine)
    saved = {f"{name}.{path}" for name in objects.modules for path in states[name].tensors}

    def is_needed(path: str) -> bool:
        now, built = mine.get(path), objects.as_built.buffers.get(path)
        if now is None or built is None:
            return now != built or path.endswith(".")  # A module's extra state ends in ".".
        if now[0] != built[0]:
            return True
        return now != (rank_0s.get(path) if path in saved else built)

    buffers = objects.buffers.state_dict()
    return ObjectState.of_state({path: value for path, value in buffers.items() if is_needed(path)})


def write(staged: Staged, path: Path, peers: Peers, progress: Progress) -> list[Path]:
    """Returns the files that this rank wrote."""
    _allow_single_process()
    dcp.save(
        staged.items,
        storage_writer=dcp.FileSystemWriter(path, per_thread_copy_ahead=0),
        planner=_SavePlanner(progress),
        process_group=peers.group,
        no_dist=peers.group is None,
    )
    files = list(path.glob(f"__{peers.rank}_*.distcp"))
    return [*files, path / ".metadata"] if peers.rank == 0 else files


def load_newest(
    folder: Folder, after: int, objects: Objects, peers: Peers
) -> tuple[TrainingState, int] | None:
    """The newest undamaged state past step `after`, and its world size. Every rank calls it."""
    is_main, damage, progress = peers.rank == 0, {}, folder.progress
    steps = peers.broadcast(_on_all(peers, folder.steps if is_main else list))
    for step in (step for step in steps if step > after):
        path = folder.of_step(step)
        try:
            manifest = _on_all(peers, partial(read_manifest, path))
            _on_all(peers, partial(folder.verify, path, manifest, peers.rank, peers.size))
            size = manifest.world_size
            state = _on_all(peers, partial(_read, path, size, objects, peers, progress))
        except Damaged as error:
            damage[step] = str(error)
            continue
        for each, why in damage.items() if is_main else ():
            moved = folder.set_aside(each)
            log.warning("the checkpoint of step %d is damaged: %s; see %s", each, why, moved)
        return state, size
    if damage:
        raise NvresError(
            f"every checkpoint in {folder.path} is damaged (in the newest, "
            f"{damage[steps[0]]}); restore one, or move them away to start afresh"
        )
    return None


def cause_of(error: BaseException) -> BaseException:
    """Unwraps torch's CheckpointException."""
    if isinstance(error, CheckpointException):
        return next(iter(error.failures.values()))[0]
    return error


def _on_all(peers: Peers, work: Callable[[], _T]) -> _T:
    """Does the work on every rank. If it fails on one, it raises on all."""
    failure: Exception | None = None
    try:
        result = work()
    except (Damaged, NvresError) as error:
        failure = error
    except (OSError, CheckpointException) as error:
        # This is not damage: the files may be fine, so nothing is set aside.
        failure = NvresError(f"rank {peers.rank} can't read the checkpoint: {cause_of(error)}")
    if first := peers.first(failure):
        raise first
    return result


def _read(
    path: Path, saved_size: int, objects: Objects, peers: Peers, progress: Progress
) -> TrainingState:
    """Reads one checkpoint without changing the objects, and with no collective."""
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
        elif name in objects.stateful:
            raise _foreign(path, f"it has nothing called {name}")
    loop_keys = [key for key in [f"{_LOOP_STATE}{rank}"] if key in stored]
    small = _load(path, dict.fromkeys([_POSITION, *loop_keys, *entries.values()], b""), progress)
    states, blanks = {}, {}
    for name, key in entries.items():
        obj = objects.all[name]
        entry, now = pickle.loads(small[key]), ObjectState.of(obj)
        if differs := layout_difference(entry["layout"], objects.layout(name, now)):
            raise _foreign(path, f"in {name}, {differs}")
        blank, tensors = blanks_for(obj, now), {}
        for place, key in entry["keys"].items():
            about = stored[key]
            whole = entry["shards"].get(place)
            tensor = tensors[place] = blank(place, whole or about.size, about.properties.dtype)
            blanks[key] = local(tensor) if whole else tensor
        states[name] = ObjectState(entry["skeleton"], tensors, entry["layout"])
    _load(path, blanks, progress)
    if non_finite := objects.as_built.non_finite(states):
        raise Damaged(non_finite)
    position = msgspec.json.decode(small[_POSITION], type=Position)
    return TrainingState(position, states, pickle.loads(small[loop_keys[0]]) if loop_keys else {})


def _load(path: Path, into: dict[str, Any], progress: Progress) -> dict[str, Any]:
    _allow_single_process()
    planner = _LoadPlanner(progress)
    dcp.load(into, storage_reader=dcp.FileSystemReader(path), planner=planner, no_dist=True)
    return into


class _SavePlanner(dcp.DefaultSavePlanner):
    """Counts each item as progress, so that a slow disk is not taken for a hang."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def resolve_data(self, write_item: Any) -> Any:
        self._progress.copied += 1
        return super().resolve_data(write_item)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress

    def commit_tensor(self, read_item: Any, tensor: Tensor) -> None:
        self._progress.copied += tensor.nbytes


def _foreign(path: Path, why: str) -> NvresError:
    return NvresError(
        f"{path} is a checkpoint of something else: {why}; use another folder, or move it away"
    )


def _allow_single_process() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", module=".*")
