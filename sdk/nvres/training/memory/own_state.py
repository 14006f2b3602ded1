"""A rank's own state in small pieces, from which a replacement can put it together again.

The weights are left out, and so is any large tensor that ranks hold alike: for those a digest
shows whether a peer's will do.
"""

import io
import pickle
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from nvres.generators import as_tensor
from nvres.training.memory.rollback import Point, Rollback, StateLost
from nvres.training.peers import as_bytes
from nvres.training.state.fingerprint import bytes_of, digest_of
from nvres.training.state.objects import Buffers
from nvres.training.state.values import (
    BUFFERS,
    GENERATOR,
    GRADIENTS,
    ObjectState,
    StateVersion,
    TrainingState,
)

_SMALL_TENSOR_BYTES = 64 << 10

Key = tuple[str, ...]
"""("loop", name), ("object", name), ("tensor", name, path) or ("weights", name), and so on."""
Piece = tuple[int | None, Any]
"""A digest, or None if taking it would wait for a GPU, and the data, or None if it is not sent."""
_UNCOPIED_GRADIENTS: Key = "digest", GRADIENTS


class OwnState(NamedTuple):
    version: StateVersion
    pieces: dict[Key, Piece]
    late: frozenset[Key] = frozenset()
    """The pieces that this rank has ever changed between a step's last update and its end."""
    is_large: bool = False


class OwnStateReader:
    """Takes this rank's own states, and learns which tensors they must carry in full."""

    def __init__(self, rollback: Rollback) -> None:
        self._rollback, self._buffers = rollback, rollback.objects.buffers
        self._differing: set[Key] = set()
        self._weights: dict[Key, Piece] = {}
        self._last: OwnState | None = None

    def take(self, point: Point) -> OwnState:
        last, version = self._last, point.version
        ends_step = last is not None and version.update == 0 and version.step != last.version.step
        may_wait = version.update == 0 and (self._rollback.is_checking or not ends_step)
        if may_wait or (version.update == 0 and point.fingerprint.is_on_host):
            digests = self._rollback.digests(point.fingerprint)
            self._weights = {("weights", name): (each, None) for name, each in digests.items()}
        pieces = dict(self._weights)
        if point.gradients is not None:
            pieces[_UNCOPIED_GRADIENTS] = point.gradients, None
        for name, data in point.loop_state.items():
            pieces["loop", name] = xxh3_64_intdigest(data), data
        for name, state in point.others.items():
            if name != GRADIENTS or state.tensors:
                pieces["object", name] = _pickled(state.skeleton)
                for path, tensor in state.tensors.items():
                    key = "tensor", name, path
                    pieces[key] = self._piece(key, tensor, may_wait)
        late = last.late if last else frozenset()
        if last and ends_step:
            late |= {key for key, piece in pieces.items() if _differ(piece, last.pieces.get(key))}
        self._last = OwnState(version, pieces, late, bool(self._differing))
        return self._last

    def amended(self, point: Point) -> OwnState:
        """The last own state with what has changed since, for a rank that was stopped after it."""
        last = self._last
        assert last is not None
        pieces = self.take(point).pieces
        changed = {key for key, piece in pieces.items() if _differ(piece, last.pieces.get(key))}
        return OwnState(last.version, pieces, last.late | changed)

    def compare(self, ours: OwnState, theirs: OwnState) -> None:
        """Compares two own states of one version, to learn which tensors no peer can supply."""
        unsent = [k for k, (d, data) in ours.pieces.items() if data is None and k[0] == "tensor"]
        if found := {key for key in unsent if _differ(ours.pieces[key], theirs.pieces.get(key))}:
            # Sending running statistics would make every convolutional network wait for its GPU.
            self._differing |= found - _running_statistics(self._buffers)

    def _piece(self, key: Key, tensor: Tensor, may_wait: bool) -> Piece:
        is_small = tensor.is_cpu and tensor.numel() * tensor.element_size() <= _SMALL_TENSOR_BYTES
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if not (is_plain and (is_small or key in self._differing)):
            return digest_of(tensor) if tensor.is_cpu or may_wait else None, None
        tensor = tensor.cpu().contiguous()
        digest = hash((digest_of(tensor), tensor.shape))
        if self._last and (known := self._last.pieces.get(key)) and known[0] == digest:
            return known
        return digest, (tensor.dtype, tuple(tensor.shape), bytes_of(tensor))


def carried_forward(own: OwnState, peers_then: OwnState, peers_now: OwnState) -> OwnState:
    """What `own` would have become by the end of a step that only a peer finished."""
    pieces = {}
    for key in own.pieces.keys() | peers_now.pieces.keys():
        mine, then, now = (each.pieces.get(key) for each in (own, peers_then, peers_now))
        if key[1] == GRADIENTS:
            raise StateLost(f"its gradients at the end of step {own.version.step} are unknown")
        # Random states and tensors may be alike only because no rank has yet changed them this late
        # in a step. So they follow the peer's only once they were seen to change here.
        needs_proof = key[0] == "tensor" or key[1].startswith(("data/", GENERATOR))
        stays_alike = _are_alike(mine, then) and (key in own.late or not needs_proof)
        if stays_alike or (key in own.late and _are_alike(mine, now)):
            piece = now
        elif key in own.late or (now is not None and _differ(now, then)):
            raise StateLost(f"the rest of step {own.version.step} changes its {_in_words(key)}")
        else:
            piece = mine
        if piece is not None:
            pieces[key] = piece
    return OwnState(peers_now.version, pieces, own.late)


def without_uncopied_gradients(own_state: OwnState) -> OwnState:
    """Drops the digest of gradients that have turned out not to count."""
    pieces = {key: piece for key, piece in own_state.pieces.items() if key != _UNCOPIED_GRADIENTS}
    return own_state._replace(pieces=pieces)


def check_complete(own: OwnState, peers: OwnState, buffers: Buffers) -> bool:
    """Raises unless the peer has what `own` lacks. False if that includes running statistics."""
    statistics = _running_statistics(buffers)
    unsent = {key: piece for key, piece in own.pieces.items() if piece[1] is None}
    for key in unsent.keys() - statistics:
        if _differ(unsent[key], peers.pieces.get(key)):
            advice = "; name it in per_rank" if key[0] == "weights" else ""
            raise StateLost(f"no peer has the same {_in_words(key)}{advice}")
    return statistics.isdisjoint(unsent)


def overlaid(state: TrainingState, own: OwnState) -> TrainingState:
    """A peer's state, with this rank's own pieces in place of the peer's."""
    loop_state, states = {}, dict(state.objects)
    for (kind, name, *_), (_digest, data) in own.pieces.items():
        if kind == "loop":
            loop_state[name] = data
        elif kind == "object" and data is not None:
            states[name] = ObjectState(pickle.loads(data), {}, states[name].layout)
    for (kind, name, *path), (_digest, data) in own.pieces.items():
        if kind == "tensor":
            theirs = state.objects[name].tensors
            states[name].tensors[path[0]] = theirs[path[0]] if data is None else _tensor(*data)
    return replace(state, objects=states, loop_state=loop_state)


def _running_statistics(buffers: Buffers) -> set[Key]:
    return {("tensor", BUFFERS, path) for path in buffers.running_statistics()}


def _differ(piece: Piece, other: Piece | None) -> bool:
    """A missing digest counts as equal: ranks held that tensor alike when it was last checked."""
    return other is None or (None not in (piece[0], other[0]) and piece[0] != other[0])


def _are_alike(piece: Piece | None, other: Piece | None) -> bool:
    return other is None if piece is None else not _differ(piece, other)


def _pickled(skeleton: Any) -> Piece:
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True  # Without the memo, equal values always give equal bytes.
    try:
        pickler.dump(skeleton)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None, None
    return xxh3_64_intdigest(data := file.getvalue()), data


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        as_bytes(tensor).copy_(as_tensor(data))
    return tensor


def _in_words(key: Key) -> str:
    kind, name, *path = key
    if kind == "loop":
        return "random numbers" if name.startswith(GENERATOR) else name.partition("/")[0]
    return ".".join(path if name == BUFFERS and path else [name.removeprefix("nvres/"), *path])
