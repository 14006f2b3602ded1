"""Carries out a recovery plan: sends each rank what it lacks of the state in its peers' memory."""

import pickle
from dataclasses import replace

import torch
from torch import Tensor

from nvres.generators import as_tensor
from nvres.log import log
from nvres.rank.progress import Progress
from nvres.training.memory.kept import KeptState, TensorKey
from nvres.training.memory.own_state import (
    OwnState,
    carried_forward,
    check_complete,
    without_uncopied_gradients,
)
from nvres.training.memory.rollback import StateLost
from nvres.training.peers import Peers
from nvres.training.recovery_plans import RecoveryPlan, Route, striped_routes
from nvres.training.state.objects import Buffers
from nvres.training.state.values import GRADIENTS, StateVersion, TrainingState, about_to_fill


class Transfer:
    """Brings each rank its own state, and the weights if it lacks them. All call each method."""

    def __init__(
        self, plan: RecoveryPlan, kept: KeptState | None, peers: Peers, progress: Progress
    ) -> None:
        self._plan, self._kept, self._peers, self._progress = plan, kept, peers, progress
        self._history = kept.history if kept else {}
        self._taken = kept.history.get(kept.rank, []) if kept else []
        is_holder = peers.rank not in plan.receivers
        self._own = kept.state if kept and is_holder else None

    def own_state(self, buffers: Buffers) -> OwnState | None:
        """Fetches this rank's own state if it needs one. Raises StateLost on all ranks or none."""
        plan, peers = self._plan, self._peers
        if not plan.own_states:
            return None
        versions = {plan.version, *(version for _, version in plan.own_states.values())}
        mine = {s.version: s for s in self._taken if s.version in versions}
        has_gradients = bool(self._own and self._own.objects[GRADIENTS].tensors)
        base = peers.broadcast((mine, has_gradients), plan.donor)
        theirs, has_gradients = (mine, has_gradients) if self._own else base
        own_state, problem, is_own = self._from_backup(), "", True
        try:
            if own_state:
                if not has_gradients:
                    own_state = without_uncopied_gradients(own_state)
                    theirs = {v: without_uncopied_gradients(s) for v, s in theirs.items()}
                own_state, is_own = _completed(own_state, theirs, plan, buffers)
        except StateLost as error:
            own_state, problem = None, f"rank {peers.rank}'s own state was lost, since {error}"
        problem = peers.first(problem) or ""
        if problem and plan.world_size == peers.size:
            raise StateLost(problem)
        if not is_own and peers.rank == 0:
            log.warning("batch norm's running statistics are now those of a peer of rank 0")
        return own_state

    def state(self) -> TrainingState:
        """Returns this process's state if it has the weights, and otherwise fetches the donor's."""
        plan, peers, own = self._plan, self._peers, self._own
        if not plan.receivers:
            assert own is not None
            return own
        given = own if peers.rank == plan.donor else None
        outline = given and replace(
            given, objects={name: each.mapped(_outline) for name, each in given.objects.items()}
        )
        state = peers.broadcast(outline, plan.donor)
        assert state is not None
        holders = [rank for rank in range(peers.size) if rank not in plan.receivers]
        from_all = striped_routes(holders, plan.receivers)
        from_donor = striped_routes([plan.donor], plan.receivers)
        keys = [(name, path) for name, each in state.objects.items() for path in each.tensors]
        common = self._held_alike(keys, senders=set[int]().union(*from_all) - plan.receivers)
        if self._kept and not own:
            self._kept.make_room()
        for name, path in keys:
            routes = from_all if (name, path) in common else from_donor
            if own:
                self._send(own.objects[name].tensors.get(path), routes)
            else:
                tensors = state.objects[name].tensors
                tensors[path] = self._receive(tensors[path], routes)
        peers.barrier()  # A rank that hangs from here on is then seen to be the late one.
        return own or state

    def _send(self, tensor: Tensor | None, routes: list[dict[int, Route]]) -> None:
        """A holder that has no part in the routes may lack the tensor."""
        for number, of_stripe in enumerate(routes):
            if route := of_stripe.get(self._peers.rank):
                assert tensor is not None
                stripe = _stripes(tensor, len(routes))[number].cpu()
                self._peers.relay(stripe, None, route.targets)
                self._progress.copied += stripe.nbytes

    def _receive(self, outline: Tensor, routes: list[dict[int, Route]]) -> Tensor:
        tensor, peers = about_to_fill(torch.empty_like(outline, device="cpu")), self._peers
        mine = [of_stripe[peers.rank] for of_stripe in routes]
        stripes = list(zip(mine, _stripes(tensor, len(mine)), strict=True))
        peers.receive({r.source: stripe for r, stripe in stripes if r.source is not None})
        for route, stripe in stripes:
            peers.relay(stripe, None, route.targets)
        self._progress.copied += tensor.nbytes
        return tensor

    def _from_backup(self) -> OwnState | None:
        peers, wanted = self._peers, sorted(self._plan.own_states.items())
        sent = {
            rank: pickle.dumps(next(s for s in self._history[rank] if s.version == version), 5)
            for rank, (backup, version) in wanted
            if backup == peers.rank
        }
        sizes = peers.gather({rank: len(data) for rank, data in sent.items()})
        data = sent.get(peers.rank)
        for rank, (backup, _) in wanted:
            if backup == peers.rank != rank:
                peers.relay(as_tensor(sent[rank]), None, [rank])
            elif rank == peers.rank != backup:
                received = torch.empty(sizes[backup][rank], dtype=torch.uint8, device="cpu")
                peers.relay(received, backup, [])
                data = received.numpy().tobytes()
        own_state: OwnState | None = pickle.loads(data) if data else None
        return own_state

    def _held_alike(self, keys: list[TensorKey], senders: set[int]) -> set[TensorKey]:
        """The weights that are equal on every sender and the donor."""
        donor, peers = self._plan.donor, self._peers
        if senders == {donor} or not keys:
            return set(keys)
        mine = self._kept.digests if self._kept and peers.rank in senders | {donor} else None
        donors = peers.broadcast(mine, donor)
        assert donors is not None
        differs = peers.maximum(
            *(int(mine is not None and mine.get(k) != donors.get(k)) for k in keys)
        )
        return {key for key, flag in zip(keys, differs, strict=True) if key in donors and not flag}


def _completed(
    own_state: OwnState,
    peers: dict[StateVersion, OwnState],
    plan: RecoveryPlan,
    buffers: Buffers,
) -> tuple[OwnState, bool]:
    """Brings a copy up to the plan's version. `peers` are those of the rank it is laid over."""
    if not {own_state.version, plan.version} <= peers.keys():
        raise StateLost(
            f"it was stopped in step {own_state.version.step}, which its peers finished"
        )
    if own_state.version != plan.version:
        own_state = carried_forward(own_state, peers[own_state.version], peers[plan.version])
    return own_state, check_complete(own_state, peers[plan.version], buffers)


def _stripes(tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    """Equal parts of the tensor's numbers, which are views if it is contiguous."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).tensor_split(count)


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
