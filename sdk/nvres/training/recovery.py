"""Brings every rank's objects to the newest state there is: from memory, a peer or the disk."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch.distributed.checkpoint.api import CheckpointException

from nvres.link.identity import digest
from nvres.log import log
from nvres.torch_private.model_state import local
from nvres.training.choice import Age, Choice, Offer, choose, plan
from nvres.training.disk import contents
from nvres.training.disk.folder import Damaged, Folder, read_manifest, verify
from nvres.training.memory import Kept
from nvres.training.parts import (
    Part,
    State,
    blanks_for,
    difference,
    glimpse,
    is_dtensor,
    parameters_of,
)
from nvres.training.peers import Peers, as_bytes
from nvres.training.progress import Progress
from nvres.wire.errors import NvresError

_T = TypeVar("_T")
_Key = tuple[str, str]
"""An object's name, and the path of a tensor in its state."""


@dataclass(frozen=True)
class Recovered:
    progress: Progress
    source: str
    """One of "fresh", "memory", "peer" and "checkpoint"."""
    generation: int | None
    """In which the state was last advanced, if it came from memory."""
    saved: int | None
    """The step of the newest checkpoint."""


@dataclass(frozen=True)
class _Report:
    """What a rank brings. Only rank 0 looks in the folder."""

    offer: Offer
    layout: str
    sharded: bool
    seed: int
    reached: int
    tainted: bool
    """Its objects outlived the last run, and were trained in it."""
    checkpoints: list[int]
    problem: str | None


class Recovery:
    def __init__(
        self,
        objects: dict[str, Any],
        per_rank: tuple[str, ...],
        folder: Folder | None,
        peers: Peers,
    ) -> None:
        self._objects, self._per_rank, self._folder, self._peers = objects, per_rank, folder, peers
        self._now = {name: Part.of(thing) for name, thing in objects.items()}

    def run(self, kept: Kept | None) -> Recovered:
        reports = self._peers.gather(self._report(kept))
        _check(reports)
        choice = choose([r.offer for r in reports], sharded=any(r.sharded for r in reports))
        steps = reports[0].checkpoints
        newer = [step for step in steps if choice is None or step > choice.age.step]
        state, damaged = self._from_disk(newer, is_last_resort=choice is None)
        source = "checkpoint"
        if state is None and choice is not None:
            state = self._from_memory(choice, kept)
            source = "peer" if self._peers.rank in choice.needy else "memory"
        if state is None:
            if any(report.tainted for report in reports):
                raise NvresError(
                    "a fault left no rank with a whole state, and there is no checkpoint yet; "
                    "start the job again, and pass undo=True to Resume to be safe from this"
                )
            state, source = State(Progress(reports[0].seed), {}), "fresh"
            _warn_unless_replicated(self._objects, self._per_rank, self._peers)
        # Frees what the optimizers are about to drop.
        self._now.clear()
        for name, part in state.parts.items():
            part.load_into(self._objects[name])
        self._tell(state.progress.step, source, max(report.reached for report in reports))
        return Recovered(
            state.progress,
            source,
            choice.age.generation if choice and source != "checkpoint" else None,
            next((step for step in steps if step not in damaged), None),
        )

    def _report(self, kept: Kept | None) -> _Report:
        offer, problem, steps, peers = Offer(), None, [], self._peers
        if kept and kept.state:
            origin, progress = kept.origin, kept.state.progress
            in_place = (origin.rank, origin.world_size) == (peers.rank, peers.size)
            offer = Offer(Age(origin.generation, progress.step, progress.epoch), in_place)
            for name, part in kept.state.parts.items():
                differs = difference(part.layout, self._now[name].layout)
                if differs and name not in self._per_rank:
                    problem = f"{name} is not what it was before the restart: {differs}"
        if self._folder and peers.rank == 0:
            try:
                self._folder.prepare()
                steps = self._folder.steps()
            except NvresError as error:
                problem = str(error)
        shared = {n: part.layout for n, part in self._now.items() if n not in self._per_rank}
        mine = {id(p) for thing in self._objects.values() for p in parameters_of(thing)}
        return _Report(
            offer,
            digest(sorted(shared.items())),
            bool(self._per_rank) or any(part.is_sharded for part in self._now.values()),
            torch.initial_seed(),
            kept.step if kept else 0,
            bool(kept and any(id(parameter()) in mine for parameter in kept.parameters)),
            steps,
            problem,
        )

    def _from_memory(self, choice: Choice, kept: Kept | None) -> State:
        own = kept.state if kept else None
        if choice.needy:
            received = self._from_donor(choice, own)
            if own is None or self._peers.rank in choice.needy:
                return received
        assert own is not None
        return replace(own, parts={n: self._resharded(n, part) for n, part in own.parts.items()})

    def _from_donor(self, choice: Choice, own: State | None) -> State:
        """The donor's state on the ranks that lack it, and only its outline on the others."""
        peers, donor = self._peers, choice.donor
        given = own if peers.rank == donor else None
        outline = given and replace(
            given, parts={name: part.mapped(_outline) for name, part in given.parts.items()}
        )
        state = peers.share(outline, donor)
        assert state is not None
        holders = [rank for rank in range(peers.size) if rank not in choice.needy]
        from_all, from_donor = plan(holders, choice.needy), plan([donor], choice.needy)
        keys = [(name, path) for name, part in state.parts.items() for path in part.tensors]
        common = self._held_alike(keys, own, donor, senders=from_all.keys() - choice.needy)
        for name, path in keys:
            route = (from_all if (name, path) in common else from_donor).get(peers.rank)
            if route is None:
                continue
            tensors = state.parts[name].tensors
            if route.source is None:
                assert own is not None
                tensor = own.parts[name].tensors[path]
            else:
                tensor = tensors[path] = torch.empty_like(tensors[path], device="cpu")
            peers.relay(tensor, route.source, route.targets)
        # A rank that went ahead would wait in its next collective, where that counts as a hang.
        peers.highest(0)
        return state

    def _held_alike(
        self, keys: list[_Key], own: State | None, donor: int, senders: set[int]
    ) -> set[_Key]:
        """The tensors of which every sender has the donor's. Running statistics differ."""
        if len(senders) == 1 or not keys:
            return set(keys)
        peers = self._peers
        mine = _checksums(own) if own and peers.rank in senders else None
        donors = peers.share(mine, donor)
        assert donors is not None
        differs = peers.highest(*(int(mine is not None and mine.get(k) != donors[k]) for k in keys))
        return {key for key, flag in zip(keys, differs, strict=True) if not flag}

    def _resharded(self, name: str, part: Part) -> Part:
        """Kept shards name the device mesh of the last run, whose groups are gone."""
        blank = blanks_for(self._objects[name], self._now[name])
        tensors = dict(part.tensors)
        for path, old in part.tensors.items():
            if is_dtensor(old):
                tensors[path] = blank(path, old.shape, old.dtype)
                local(tensors[path]).copy_(local(old))
        return replace(part, tensors=tensors)

    def _from_disk(self, steps: list[int], is_last_resort: bool) -> tuple[State | None, list[int]]:
        """The newest that is whole, and the steps of those found damaged."""
        state, damage, folder = None, {}, self._folder
        for step in steps:
            try:
                state = self._read(step)
                break
            except Damaged as error:
                damage[step] = str(error)
        if not (folder and damage):
            return state, []
        if state is None and is_last_resort:
            raise NvresError(
                f"every checkpoint in {folder.path} is damaged (in the newest, "
                f"{damage[steps[0]]}); restore one, or move them away to start afresh"
            )
        if self._peers.rank == 0:
            for step, why in damage.items():
                moved = folder.set_aside(step)
                log.warning("the checkpoint of step %d is damaged: %s; see %s", step, why, moved)
        return state, list(damage)

    def _read(self, step: int) -> State:
        assert self._folder is not None
        path, peers = self._folder.of_step(step), self._peers
        manifest = self._together(partial(read_manifest, path))
        self._together(partial(verify, path, manifest, peers.rank, peers.size))
        return self._together(
            partial(contents.read, path, manifest.world_size, self._objects, self._per_rank, peers)
        )

    def _together(self, attempt: Callable[[], _T]) -> _T:
        """What fails on one rank fails on all."""
        failure: Exception | None = None
        try:
            result = attempt()
        except (Damaged, NvresError) as error:
            failure = error
        except (OSError, CheckpointException) as error:
            # Not damage: the files may be fine, so nothing is set aside.
            cause = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
            failure = NvresError(f"rank {self._peers.rank} can't read the checkpoint: {cause}")
        if first := next(filter(None, self._peers.gather(failure)), None):
            raise first
        return result

    def _tell(self, step: int, source: str, reached: int) -> None:
        if self._peers.rank != 0:
            return
        if step < reached:
            log.warning(
                "the ranks' memory held no whole state of step %d, so training goes back to %s",
                reached,
                f"the checkpoint of step {step}" if source == "checkpoint" else f"step {step}",
            )
        elif source != "fresh":
            log.info("going on from step %d (%s)", step, source)


def _check(reports: list[_Report]) -> None:
    if problem := next((report.problem for report in reports if report.problem), None):
        raise NvresError(problem)
    for rank, report in enumerate(reports):
        if report.layout != reports[0].layout:
            raise NvresError(
                f"ranks 0 and {rank} gave Resume different objects; name those that differ "
                "between ranks, such as pipeline stages, in per_rank"
            )


def _warn_unless_replicated(
    objects: dict[str, Any], per_rank: tuple[str, ...], peers: Peers
) -> None:
    """Shards of equal shape pass every other check, and would be mixed up without a word."""
    for name, thing in sorted(objects.items()):
        if isinstance(thing, torch.nn.Module) and name not in per_rank:
            variants = set(peers.gather(digest(glimpse(thing))))
            if len(variants) > 1 and peers.rank == 0:
                log.warning(
                    "the weights of %s differ between ranks, so a checkpoint or a restart would "
                    "mix them; wrap it in DDP before Resume's loop, or name it in per_rank",
                    name,
                )


def _checksums(state: State) -> dict[_Key, tuple[object, ...]]:
    return {
        (name, path): (t.shape, t.dtype, t.numel() and zlib.crc32(as_bytes(t).numpy().data))
        for name, part in state.parts.items()
        for path, t in part.tensors.items()
    }


def _outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
