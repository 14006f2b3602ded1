"""What is in a snapshot, and where in its buffer:

    header | tensors that no other host has | tensors that one has too | manifest

Weights that ranks hold alike, as under DDP or HSDP, are stored once on each host: each of those
ranks stores a share. Digests of the values show which ranks are alike, so nothing is assumed.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from nvres.torch_private.shards import offsets_of
from nvres.torch_private.training_state import local
from nvres.training.snapshots.schedule import PARTS, Share
from nvres.training.state.objects import Objects
from nvres.training.state.values import Layout, ObjectState, is_dense, is_dtensor, is_replicated
from nvres.wire.snapshots import HEADER_BYTES

_ALIGNMENT = 64
_REPLICATED, _SHARDED = range(PARTS)


class Contents(NamedTuple):
    """A rank's state at the end of a step."""

    objects: Objects
    names: Collection[str]
    """Those of the objects that are to be kept."""
    notes: Any
    """All else, to be pickled."""


class Piece(NamedTuple):
    """A tensor, or this rank's shard of one."""

    name: str
    path: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_on_gpu: bool
    part: int | None
    """Which part of the weights it is in, if other ranks may hold it alike."""
    whole: tuple[int, ...] | None = None
    """For a shard, the shape of the whole tensor and how that is spread over the ranks."""
    placements: tuple[Any, ...] = ()
    offsets: tuple[int, ...] | None = None
    """Where a shard begins in the whole, if torch can say."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Placement(NamedTuple):
    starts: dict[int, int]
    """Where each piece that is stored begins in the buffer, by its number."""
    unique_end: int
    end: int
    runs: list[tuple[torch.dtype, int, int]]
    """The start and the end of each stretch of pieces that have one dtype."""


class Manifest(NamedTuple):
    notes: Any
    skeletons: dict[str, tuple[Any, Layout]]
    pickled: dict[tuple[str, str], Tensor]
    """Tensors that are no plain array of numbers, such as sparse or quantized ones."""
    pieces: list[Piece]
    starts: dict[int, int]
    checksums: dict[int, int]

    @classmethod
    def unpack(cls, data: bytes) -> "Manifest":
        small, pieces, starts, checksums = pickle.loads(data)
        notes, skeletons, pickled = pickle.loads(small)
        return cls(notes, skeletons, pickled, pickle.loads(pieces), starts, checksums)


class Outline:
    """The contents as a list of pieces. All but those pieces' values is copied."""

    def __init__(self, contents: Contents, last: "Outline | None") -> None:
        """What follows from the tensors' shapes is taken from `last`, if they are the same."""
        self.tensors: list[Tensor] = []
        self.is_weight: list[bool] = []
        """Whether each is of a module or an optimizer, which seldom change before the update."""
        objects = contents.objects
        self._as_built = objects.as_built
        states = objects.live_states(contents.names)
        weights = {name for name in states if is_replicated(objects.all[name])}
        found, pickled = [], {}
        for name, state in states.items():
            for path, tensor in state.tensors.items():
                if is_dense(shard := local(tensor)):
                    found.append((name, path, tensor))
                    self.tensors.append(shard)
                    self.is_weight.append(name in weights)
                else:
                    pickled[name, path] = shard if shard.is_meta else shard.cpu()
        skeletons = {n: (each.skeleton, objects.layout(n, each)) for n, each in states.items()}
        self._small = pickle.dumps((contents.notes, skeletons, pickled), 5)
        forms = [(*key, t.shape, t.dtype) for (*key, _), t in zip(found, self.tensors, strict=True)]
        known = last.table if last and last.table.forms == forms else None
        self.table: Table = known or Table(forms, found, weights.difference(objects.per_rank))

    def manifest(self, placement: Placement, checksums: dict[int, int]) -> bytes:
        return pickle.dumps((self._small, self.table.pickled, placement.starts, checksums), 5)

    def is_finite(self, values: dict[int, Tensor]) -> bool:
        """`values` are those of some pieces, by number."""
        states: dict[str, ObjectState] = defaultdict(lambda: ObjectState(None, {}, {}))
        for number, tensor in values.items():
            name, path = self.table.pieces[number][:2]
            states[name].tensors[path] = tensor
        return self._as_built.non_finite(states) is None

    def of_part(self, part: int) -> list[Tensor]:
        return [self.tensors[number] for number in self.table.numbers[part]]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The bytes of each part, and then of the rest."""
        return *self.table.sizes[:PARTS], self.table.sizes[PARTS] + len(self._small)


class Table:
    """The pieces, which stay the same from step to step."""

    def __init__(
        self, forms: object, tensors: list[tuple[str, str, Tensor]], shared: set[str]
    ) -> None:
        """Other ranks may hold the objects in `shared` alike."""
        self.forms = forms
        self.pieces = pieces = [_piece(*each, may_share=each[0] in shared) for each in tensors]
        self.pickled = pickle.dumps(pieces, 5)
        self.numbers = [
            [number for number, piece in enumerate(pieces) if piece.part == part]
            for part in (*range(PARTS), None)
        ]
        for numbers in self.numbers:  # Ranks may list the same objects in different orders.
            numbers.sort(key=lambda number: pieces[number][:2])
        self.sizes = [sum(_aligned(pieces[n].size) for n in numbers) for numbers in self.numbers]
        self.digests = [
            xxh3_64_intdigest(repr([pieces[n] for n in numbers]).encode())
            for numbers in self.numbers[:PARTS]
        ]
        """Of the names, shapes and offsets in each part."""
        self._placements: dict[tuple[Share, ...], Placement] = {}

    def place(self, shares: tuple[Share, ...]) -> Placement:
        if shares not in self._placements:
            unique, common = list(self.numbers[PARTS]), list[int]()
            for part, share in enumerate(shares):
                (common if share.is_elsewhere else unique).extend(self._share_of(part, share))
            starts, ends, runs = {}, [], []
            end = HEADER_BYTES
            for numbers in (unique, common):
                numbers.sort(key=lambda number: str(self.pieces[number].dtype))
                for dtype, run in groupby(numbers, lambda number: self.pieces[number].dtype):
                    first = end
                    for number in run:
                        starts[number], end = end, end + _aligned(self.pieces[number].size)
                    runs.append((dtype, first, end))
                ends.append(end)
            self._placements[shares] = Placement(starts, ends[0], end, runs)
        return self._placements[shares]

    def _share_of(self, part: int, share: Share) -> list[int]:
        """The largest go first, each to the rank that has least so far."""
        loads, own = [0] * share.among, []
        for number in sorted(self.numbers[part], key=lambda n: -self.pieces[n].size):
            loads[least := loads.index(min(loads))] += self.pieces[number].size
            own += [number] if least == share.number else []
        return own


def _piece(name: str, path: str, tensor: Any, *, may_share: bool) -> Piece:
    form = name, path, tensor.dtype, tuple(local(tensor).shape), not local(tensor).is_cpu
    if not is_dtensor(tensor):
        return Piece(*form, _REPLICATED if may_share else None)
    offsets = offsets_of(tensor)
    part = _SHARDED if may_share and offsets is not None else None
    whole, placements = tuple(tensor.shape), tuple(tensor.placements)
    return Piece(*form, part, whole, placements, offsets)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
