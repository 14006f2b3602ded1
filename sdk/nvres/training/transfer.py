"""Carries out a `Choice`: gets each rank its own state, and the weights to those that lack them."""

import pickle
from dataclasses import replace

import torch

from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.training.boundary import NotWhole
from nvres.training.choice import Choice, plan
from nvres.training.fingerprint import digest_of
from nvres.training.memory import Kept
from nvres.training.modules import Buffers
from nvres.training.parts import GRADIENTS, State
from nvres.training.peers import Peers
from nvres.training.progress import Age
from nvres.training.snapshots import (
    Snapshot,
    carried_forward,
    check_complete,
    without_uncopied_gradients,
)

_Key = tuple[str, str]
"""An object's name, and the path of a tensor in its state."""


class Transfer:
    """Every rank calls each method."""

    def __init__(self, choice: Choice, kept: Kept | None, peers: Peers) -> None:
        self._choice, self._peers = choice, peers
        self._history = kept.history if kept else {}
        self._old_rank = kept.rank if kept else -1
        is_holder = peers.rank not in choice.needy
        self._own = kept.whole[1] if kept and kept.whole and is_holder else None

    def snapshot(self, buffers: Buffers) -> Snapshot | None:
        """Of this rank's own state, unless its process has that. Raises NotWhole on all or none."""
        choice, peers = self._choice, self._peers
        if not choice.snapshots:
            return None
        ages = {choice.age, *(age for _, age in choice.snapshots.values())}
        mine = {s.age: s for s in self._history.get(self._old_rank, ()) if s.age in ages}
        has_gradients = bool(self._own and self._own.parts[GRADIENTS].tensors)
        base = peers.share((mine, has_gradients), choice.donor)
        theirs, has_gradients = (mine, has_gradients) if self._own else base
        snapshot, problem, is_own = self._from_keeper(), "", True
        try:
            if snapshot:
                if not has_gradients:
                    snapshot = without_uncopied_gradients(snapshot)
                    theirs = {age: without_uncopied_gradients(s) for age, s in theirs.items()}
                snapshot, is_own = _completed(snapshot, theirs, choice, buffers)
        except NotWhole as error:
            snapshot, problem = None, f"rank {peers.rank}'s own state was lost, since {error}"
        problem = next(filter(None, peers.gather(problem)), "")
        if problem and choice.world_size == peers.size:
            raise NotWhole(problem)
        if not is_own and peers.rank == 0:
            log.warning("batch norm's running statistics are now those of a peer of rank 0")
        return snapshot

    def state(self) -> State:
        """This process's if it has the weights, and else the donor's."""
        choice, peers, own = self._choice, self._peers, self._own
        if not choice.needy:
            assert own is not None
            return own
        given = own if peers.rank == choice.donor else None
        outline = given and replace(
            given, parts={name: part.mapped(_outline) for name, part in given.parts.items()}
        )
        state = peers.share(outline, choice.donor)
        assert state is not None
        holders = [rank for rank in range(peers.size) if rank not in choice.needy]
        from_all, from_donor = plan(holders, choice.needy), plan([choice.donor], choice.needy)
        keys = [(name, path) for name, part in state.parts.items() for path in part.tensors]
        common = self._held_alike(keys, senders=from_all.keys() - choice.needy)
        for name, path in keys:
            route = (from_all if (name, path) in common else from_donor).get(peers.rank)
            if route is None:
                continue
            tensors = state.parts[name].tensors
            if own:
                tensor = own.parts[name].tensors[path]
            else:
                tensor = tensors[path] = torch.empty_like(tensors[path], device="cpu")
            peers.relay(tensor, route.source, route.targets)
            get_runtime().progress.copied += tensor.nbytes
        peers.highest(0)  # So that a rank which hangs from here on is seen to be the late one.
        return own or state

    def _from_keeper(self) -> Snapshot | None:
        peers, wanted = self._peers, sorted(self._choice.snapshots.items())
        sent = {
            rank: pickle.dumps(next(s for s in self._history[rank] if s.age == age), 5)
            for rank, (keeper, age) in wanted
            if keeper == peers.rank
        }
        sizes = peers.gather({rank: len(data) for rank, data in sent.items()})
        data = sent.get(peers.rank)
        for rank, (keeper, _) in wanted:
            if keeper == peers.rank != rank:
                peers.relay(
                    torch.frombuffer(bytearray(sent[rank]), dtype=torch.uint8), None, [rank]
                )
            elif rank == peers.rank != keeper:
                received = torch.empty(sizes[keeper][rank], dtype=torch.uint8, device="cpu")
                peers.relay(received, keeper, [])
                data = received.numpy().tobytes()
        snapshot: Snapshot | None = pickle.loads(data) if data else None
        return snapshot

    def _held_alike(self, keys: list[_Key], senders: set[int]) -> set[_Key]:
        """The tensors of which every sender has the donor's. Running statistics differ."""
        donor, peers = self._choice.donor, self._peers
        if senders == {donor} or not keys:
            return set(keys)
        mine = _digests(self._own) if self._own and peers.rank in senders | {donor} else None
        donors = peers.share(mine, donor)
        assert donors is not None
        differs = peers.highest(*(int(mine is not None and mine.get(k) != donors[k]) for k in keys))
        return {key for key, flag in zip(keys, differs, strict=True) if not flag}


def _completed(
    snapshot: Snapshot, peers: dict[Age, Snapshot], choice: Choice, buffers: Buffers
) -> tuple[Snapshot, bool]:
    """`peers` are of the rank whose state it is to be laid over."""
    if not {snapshot.age, choice.age} <= peers.keys():
        raise NotWhole(f"it was stopped in step {snapshot.age.step}, which its peers finished")
    if snapshot.age != choice.age:
        snapshot = carried_forward(snapshot, peers[snapshot.age], peers[choice.age])
    return snapshot, check_complete(snapshot, peers[choice.age], buffers)


def _digests(state: State) -> dict[_Key, tuple[object, ...]]:
    return {
        (name, path): (tensor.shape, tensor.dtype, digest_of(tensor))
        for name, part in state.parts.items()
        for path, tensor in part.tensors.items()
    }


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
