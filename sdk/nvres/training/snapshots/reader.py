"""Brings a rank's state back from snapshots, also in a world of another size.

A buffer that is damaged or out of reach is passed over for another that has the same values. If
there is none, all ranks pass over that step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from nvres import device
from nvres.rank.faults import summarize
from nvres.rank.progress import Progress
from nvres.torch_private.shards import offsets_of
from nvres.torch_private.training_state import local
from nvres.training.peers import Peers
from nvres.training.snapshots.agents import Agents
from nvres.training.snapshots.contents import Manifest, Piece
from nvres.training.snapshots.schedule import Start
from nvres.training.snapshots.sources import Read, Source
from nvres.training.state.objects import Objects
from nvres.training.state.values import (
    ObjectState,
    about_to_fill,
    blanks_for,
    is_dtensor,
    layout_difference,
)
from nvres.training.state.zero import ZeroShard
from nvres.wire import snapshots as wire
from nvres.wire.background import BackgroundCall
from nvres.wire.snapshots import Label
from nvres.wire.text import name_ranks

LAST_SNAPSHOT = "that was the last step of which all ranks had a snapshot"
_READS_AT_ONCE = 4
_T = TypeVar("_T")
_Block = tuple[tuple[int, ...], tuple[int, ...]]
"""Offsets and a shape, in the whole tensor."""


class SnapshotLost(Exception):
    """The snapshots of a step cannot supply the state. The message says why."""


class SnapshotReader:
    """Every rank calls each method, except where one says otherwise."""

    def __init__(self, agents: Agents, peers: Peers, progress: Progress) -> None:
        self._agents, self._peers, self._progress = agents, peers, progress
        self.why_lost = ""
        """Why a newer snapshot than the one that is used was of no use."""
        self._sources: dict[Label, list[Source]] = defaultdict(list)
        for node, held in agents.held:
            source = Source(node, held, agents)
            self._sources[source.header.label].append(source)
        missing: set[int] = set()
        for label, sources in sorted(self._sources.items()):
            size = sources[0].header.world_size
            # Ranks begin at different places, so that they read from different hosts.
            sources.sort(key=lambda s: (not s.is_local, (s.header.rank - peers.rank) % size))
            if missing := set(range(size)) - {source.header.rank for source in sources}:
                del self._sources[label]
        if missing and not self._sources:
            self.why_lost = f"no snapshot of {name_ranks(sorted(missing))} was left"

    @property
    def labels(self) -> list[Label]:
        """Those of which all ranks have a snapshot, the newest first. It makes no collective."""
        return sorted(self._sources, reverse=True)

    def header(self, label: Label) -> wire.Header:
        """Some rank's. It makes no collective."""
        return self._sources[label][0].header

    def is_local(self, label: Label) -> bool:
        """Whether this rank's snapshot is on its own host. It makes no collective."""
        return next(self._of_rank(label, self._peers.rank)).is_local

    def start_from(self, step: int) -> Start:
        """For a training that goes on from `step` of the same run, and not from a checkpoint."""
        labels = [label for label in self.labels if label.step <= step]
        if not labels:
            return Start()
        hosts = dict(zip(self._agents.nodes, self._agents.hosts, strict=True))

        def is_copied(label: Label) -> bool:
            places = {(each.header.rank, hosts[each.node]) for each in self._sources[label]}
            return min(Counter(rank for rank, _ in places).values()) > 1

        header, copied = self.header(labels[0]), next(filter(is_copied, labels), None)
        is_safe = copied is not None or len(set(hosts.values())) == 1
        return Start(
            labels[0], copied, header.every, is_safe and header.world_size == self._peers.size
        )

    def notes(self, label: Label) -> Any:
        """What this rank had given as such. Raises SnapshotLost on all ranks or none."""
        return self._on_all(label, lambda: self._manifest(label, self._peers.rank).notes)

    def load(self, label: Label, objects: Objects, names: Iterable[str]) -> dict[str, ObjectState]:
        """Reads the state of the objects with these names, and changes none. Raises as `notes`."""

        def read() -> dict[str, ObjectState]:
            states, wanted = {}, []
            for name in names:
                states[name], pieces = self._blank(label, name, objects)
                wanted += [
                    (rank, piece, states[name].tensors[piece.path]) for rank, piece in pieces
                ]
            device.wait()  # Other threads fill the tensors, and so on other streams.
            while wanted and not self._fill(label, wanted):
                pass  # One more source is known to be bad.
            return states

        return self._on_all(label, read)

    def _on_all(self, label: Label, work: Callable[[], _T]) -> _T:
        problem = ""
        try:
            result = work()
        except Exception as error:  # Any other would come again at each restart.
            why = error if isinstance(error, SnapshotLost) else f"of {summarize(error)}"
            problem = f"the snapshot of step {label.step} could not be used, since {why}"
        if problem := self._peers.first(problem) or "":
            self.why_lost = self.why_lost or problem
            del self._sources[label]
            raise SnapshotLost(problem)
        return result

    def _of_rank(self, label: Label, rank: int) -> Iterator[Source]:
        """A world that has grown uses some ranks' snapshots twice."""
        rank %= self.header(label).world_size
        return (source for source in self._sources[label] if source.header.rank == rank)

    def _manifest(self, label: Label, rank: int) -> Manifest:
        for source in self._of_rank(label, rank):
            if source.manifest:
                return source.manifest
        raise SnapshotLost(f"rank {source.header.rank}'s can't be read: {source.problem}")

    def _blank(
        self, label: Label, name: str, objects: Objects
    ) -> tuple[ObjectState, list[tuple[int, Piece]]]:
        """The object's state with empty tensors, and whose piece each of them was."""
        rank, size = self._peers.rank, self.header(label).world_size
        manifests = {rank: (own := self._manifest(label, rank))}
        if name not in own.skeletons:
            raise SnapshotLost(f"it has nothing called {name}")
        (skeleton, layout), paths = own.skeletons[name], None
        now = ObjectState.of(obj := objects.all[name])
        if size != self._peers.size and isinstance(obj, ZeroShard):
            manifests = {each: self._manifest(label, each) for each in range(size)}
            skeleton = obj.own_part([each.skeletons[name][0] for each in manifests.values()])
            paths = tuple(f"state.{number}." for number in skeleton["state"])
        elif size != self._peers.size and name in objects.per_rank:
            raise SnapshotLost(
                f"{name} is of one of {size} ranks, and can't be spread over {self._peers.size}"
            )
        if differs := layout_difference(layout, objects.layout(name, now)):
            raise SnapshotLost(f"{name} is not what it was before the restart: {differs}")
        pieces = [
            (owner, piece)
            for owner, manifest in manifests.items()
            for piece in manifest.pieces
            if piece.name == name and (paths is None or piece.path.startswith(paths))
        ]
        blank, gpu = blanks_for(obj, now), device.index_for(objects.parameters)
        tensors = {piece.path: about_to_fill(_blank_for(piece, blank, gpu)) for _, piece in pieces}
        for manifest in manifests.values():
            for path, value in ((p, t) for (n, p), t in manifest.pickled.items() if n == name):
                tensors[path] = value
        return ObjectState(skeleton, tensors, layout), pieces

    def _fill(self, label: Label, wanted: list[tuple[int, Piece, Tensor]]) -> bool:
        """False if a source has failed."""
        reads: dict[Source, list[Read]] = defaultdict(list)
        for rank, piece, tensor in wanted:
            for source, read in self._reads(label, rank, piece, tensor):
                reads[source].append(read)
        jobs = list(reads.items())
        calls = [
            BackgroundCall(partial(self._read, jobs[first::_READS_AT_ONCE]), "snapshot-read")
            for first in range(min(len(jobs), _READS_AT_ONCE))
        ]
        for call in calls:
            call.result()
        return not any(source.problem for source in reads)

    def _reads(
        self, label: Label, rank: int, piece: Piece, tensor: Tensor
    ) -> Iterator[tuple[Source, Read]]:
        target, own = local(tensor).detach(), list(self._of_rank(label, rank))
        offsets = offsets_of(tensor) if piece.whole else None
        is_same = tuple(target.shape) == piece.shape and offsets == piece.offsets
        if piece.whole and self.header(label).world_size != self._peers.size:
            is_same &= offsets is not None
        left, seen = target.numel(), set[_Block]()
        for source in self._candidates(label, own, piece, is_same) if left else ():
            if source.problem or (number := source.stored.get(piece[:2])) is None:
                continue
            assert source.manifest
            found = source.manifest.pieces[number]
            if is_same:
                yield source, Read(number, target)
                return
            if offsets is None or found.offsets is None or (found.offsets, found.shape) in seen:
                continue
            seen.add((found.offsets, found.shape))
            if regions := _overlap((offsets, tuple(target.shape)), (found.offsets, found.shape)):
                yield source, Read(number, target[regions[0]], regions[1])
                if not (left := left - target[regions[0]].numel()):
                    return
        if left:
            failed = next((each for each in self._sources[label] if each.problem), None)
            raise SnapshotLost(
                f"rank {failed.header.rank}'s can't be read: {failed.problem}"
                if failed
                else f"no rank has stored all of rank {rank}'s {piece.name}.{piece.path}"
            )

    def _candidates(
        self, label: Label, own: list[Source], piece: Piece, is_same: bool
    ) -> Iterator[Source]:
        """Another rank's piece stands in for this rank's only if their digests were equal."""
        yield from (source for source in own if source.is_local)
        digest = 0 if piece.part is None else own[0].header.digests[piece.part]
        for source in self._sources[label]:
            is_alike = digest and source.header.digests[piece.part or 0] == digest
            if is_alike or source in own or not is_same:
                yield source

    def _read(self, jobs: list[tuple[Source, list[Read]]]) -> None:
        for source, reads in jobs:
            source.read(reads, self._progress)


def _blank_for(piece: Piece, blank: Callable[..., Tensor], gpu: int | None) -> Tensor:
    """On the device that it came from, since a host may have no room for all of its replicas."""
    if piece.whole is None:
        home = (
            f"{device.accelerator_type()}:{gpu}" if piece.is_on_gpu and gpu is not None else "cpu"
        )
        return torch.empty(piece.shape, dtype=piece.dtype, device=home)
    if is_dtensor(
        made := blank(piece.path, torch.Size(piece.whole), piece.dtype, piece.placements)
    ):
        return made
    raise SnapshotLost(f"{piece.name}.{piece.path} was a DTensor, and is none now")


def _overlap(ours: _Block, theirs: _Block) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """What two blocks have in common, as an index into each."""
    here, there = [], []
    for our_start, our_size, start, size in zip(*ours, *theirs, strict=True):
        first, end = max(our_start, start), min(our_start + our_size, start + size)
        if first >= end:
            return None
        here.append(slice(first - our_start, end - our_start))
        there.append(slice(first - start, end - start))
    return tuple(here), tuple(there)
