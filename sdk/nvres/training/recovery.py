"""Brings every rank's objects to the newest consistent state: from memory, a snapshot or the disk.

The disk is touched only if memory can't supply the state, so a restart outlasts its outages.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nvres.generators import Generators
from nvres.log import log, warn_once
from nvres.rank.errors import RestartAbort
from nvres.rank.identity import Ticket, digest
from nvres.rank.runtime import Runtime
from nvres.training.checkpoints.contents import load_newest
from nvres.training.checkpoints.folder import Folder
from nvres.training.memory.backups import History
from nvres.training.memory.kept import KeptState
from nvres.training.memory.own_state import (
    overlaid,
)
from nvres.training.memory.rollback import StateLost
from nvres.training.peers import Peers
from nvres.training.recovery_plans import (
    Inventory,
    RecoveryPlan,
    ranks_without_own_state,
    recovery_plans,
)
from nvres.training.snapshots.reader import LAST_SNAPSHOT, SnapshotLost, SnapshotReader
from nvres.training.state.objects import AsBuilt, Objects
from nvres.training.state.values import (
    BUFFERS,
    GENERATOR,
    LoopState,
    ObjectState,
    Position,
    Records,
    StateVersion,
    TrainingState,
    digest_of_weights,
    layout_difference,
)
from nvres.training.transfer import Transfer
from nvres.wire.errors import NvresError
from nvres.wire.snapshots import Label
from nvres.wire.text import name_ranks


@dataclass(frozen=True)
class Recovered:
    state: TrainingState
    source: str
    """One of "fresh", "memory", "peer" and "checkpoint"."""
    saved: int | None
    """The step of the newest checkpoint."""
    is_resized: bool = False
    version: StateVersion | None = None
    """Set if the state came from memory, in a world of the same size."""
    history: History = field(default_factory=dict)
    """The own states of that version which this process holds."""


class SnapshotNotes(NamedTuple):
    """What a snapshot has besides the objects."""

    position: Position
    loop_state: LoopState
    version: StateVersion | None
    saved: int | None


@dataclass(frozen=True)
class _Report:
    """What each rank tells the others before they recover."""

    inventory: Inventory
    layout: str
    sharded: bool
    seeding: dict[str, str]
    """A digest of each generator, as the script has left it."""
    reached: tuple[int, int] | None
    """The generation that the rank last trained in, and how many steps it had completed."""
    saved: int | None
    why_lost: str
    is_reused: bool
    """Whether its objects were trained before the restart, and were not built again."""
    problem: str | None


class StateRecovery:
    def __init__(
        self,
        objects: Objects,
        folder: Folder | None,
        peers: Peers,
        kept: KeptState | None,
        snapshots: SnapshotReader | None,
        runtime: Runtime,
    ) -> None:
        self._runtime, self._snapshots = runtime, snapshots
        self._objects, self._folder, self._peers, self._kept = objects, folder, peers, kept
        if kept:
            kept.take_up()
        self._now = {name: ObjectState.of(obj) for name, obj in objects.all.items()}
        trained = {id(parameter()) for parameter in kept.parameters} if kept else set()
        self._is_reused = not trained.isdisjoint(map(id, objects.parameters))
        if built := kept.as_built if kept else None:
            objects.groups.built = built.group_counts
        if not (built and self._is_reused):
            built = AsBuilt.of(objects, self._now, built)
        objects.as_built = built
        self._reports = peers.gather(self._report())
        self._inventories = [report.inventory for report in self._reports]
        self.is_sharded = any(report.sharded for report in self._reports)
        self._why_lost = next((report.why_lost for report in self._reports if report.why_lost), "")

    def run(self) -> Recovered:
        _check(self._reports)
        self._now.clear()  # Frees what the optimizers are about to drop.
        if (found := self._from_memory() or self._from_snapshot()) is None:
            if self._kept:
                self._kept.make_room()
            found = self._from_disk() or self._fresh()
        if self._kept and found.source in ("checkpoint", "fresh"):
            loaded = found.state.objects.keys() - {BUFFERS}
            self._objects.as_built.put_back(self._objects, but=loaded)
        self._objects.load(found.state.objects)
        self._report_resumed(found)
        return found

    def _report(self) -> _Report:
        kept, objects, problem = self._kept, self._objects, None
        layouts = {name: objects.layout(name, each) for name, each in self._now.items()}
        inventory = Inventory()
        if kept:
            versions = {rank: [each.version for each in all] for rank, all in kept.history.items()}
            inventory = Inventory(kept.version, kept.rank, kept.world_size, versions)
            for name, each in kept.state.objects.items() if kept.state else ():
                differs = layout_difference(each.layout, layouts[name])
                if differs and name not in objects.per_rank:
                    problem = f"{name} is not what it was before the restart: {differs}"
        if self._folder and self._peers.rank == 0:
            try:
                self._folder.prepare(self._runtime.generation)
            except NvresError as error:
                problem = str(error)
        return _Report(
            inventory,
            digest(sorted((n, each) for n, each in layouts.items() if n not in objects.per_rank)),
            bool(objects.per_rank) or any(each.is_sharded for each in self._now.values()),
            {name: digest(state) for name, state in Generators().states().items()},
            (kept.generation, kept.reached) if kept else None,
            kept.saved if kept else None,
            kept.why_lost if kept else "",
            self._is_reused,
            problem,
        )

    def _from_memory(self) -> Recovered | None:
        saved = max((r.saved for r in self._reports if r.saved is not None), default=None)
        newest = max(self._snapshots.labels, default=None) if self._snapshots else None
        for plan in recovery_plans(self._inventories, sharded=self.is_sharded):
            if newest and newest.step > plan.version.step:
                break  # As when only a rank that has since been a spare has kept anything.
            transfer = Transfer(plan, self._kept, self._peers, self._runtime.progress)
            try:
                own_state = transfer.own_state(self._objects.buffers)
            except StateLost as problem:
                self._why_lost = self._why_lost or str(problem)
                continue
            if saved is not None and saved > plan.version.step:
                if self._kept:
                    self._kept.move_to_host()
                with suppress(NvresError):
                    if found := self._from_disk(after=plan.version.step):
                        return found
            state, live = transfer.state(), self._objects.all
            placed = {name: each.on_mesh_of(live[name]) for name, each in state.objects.items()}
            state = replace(state, objects=placed)
            if own_state:
                state = overlaid(state, own_state)
            return self._as_recovered(plan, state, saved, is_own=bool(own_state))
        return None

    def _as_recovered(
        self, plan: RecoveryPlan, state: TrainingState, saved: int | None, is_own: bool
    ) -> Recovered:
        peers, kept = self._peers, self._kept
        is_receiver = peers.rank in plan.receivers
        source = "peer" if is_receiver else "memory"
        self._why_lost = f"gradients had been accumulating since step {plan.version.step}"
        if peers.rank == 0 and not plan.is_exact:
            late = [rank for rank, (_, taken) in plan.own_states.items() if taken != plan.version]
            log.warning(
                "%s did not run the end of step %d, which is taken to change there what it "
                "changed on the other ranks",
                *(name_ranks(late), plan.version.step - 1),
            )
        if plan.world_size != peers.size:
            lender = self._inventories[plan.donor if is_receiver else peers.rank].rank
            state = state if is_own or lender is None else self._borrowed(state, lender)
            return Recovered(state, source, saved, is_resized=True)
        kept_now = kept.history.items() if kept and kept.world_size == peers.size else ()
        history = {rank: [s for s in each if s.version == plan.version] for rank, each in kept_now}
        return Recovered(_in_own_place(state), source, saved, False, plan.version, history)

    def _from_snapshot(self) -> Recovered | None:
        for label in self._snapshots.labels if self._snapshots else ():
            with suppress(SnapshotLost):
                return self._from_snapshot_of(label)
        return None

    def _from_snapshot_of(self, label: Label) -> Recovered:
        snapshots, objects, peers, kept = self._snapshots, self._objects, self._peers, self._kept
        assert snapshots
        notes: SnapshotNotes = snapshots.notes(label)
        header, own = snapshots.header(label), None
        if kept and (kept.version, kept.rank) == (notes.version, peers.rank):
            own = kept.state if kept.world_size == header.world_size == peers.size else None
        if kept and not own:
            kept.make_room()
        # Only survivors know of the checkpoints that have been saved since the snapshot.
        saved = [report.saved for report in self._reports if report.reached]
        if not saved or max(each or 0 for each in saved) > label.step:
            with suppress(NvresError):
                if found := self._from_disk(after=label.step):
                    return found
        states = snapshots.load(label, objects, () if own else objects.all)
        if own:
            states = {
                name: each.on_mesh_of(objects.all[name]) for name, each in own.objects.items()
            }
        state = TrainingState(notes.position, states, notes.loop_state)
        source = "memory" if own or snapshots.is_local(label) else "peer"
        # Of sharded state, a survivor's memory would have been of no use anyway.
        why_not_memory = "" if self.is_sharded else self._why_lost
        self._why_lost = "; ".join(filter(None, (LAST_SNAPSHOT, why_not_memory)))
        newest = max(
            (each for each in (*saved, peers.broadcast(notes.saved)) if each), default=None
        )
        if header.world_size != peers.size:
            state = self._borrowed(state, peers.rank % header.world_size)
            return Recovered(state, source, newest, is_resized=True)
        return Recovered(_in_own_place(state), source, newest)

    def _from_disk(self, after: int = -1) -> Recovered | None:
        peers = self._peers
        found = self._folder and load_newest(self._folder, after, self._objects, peers)
        if not found:
            return None
        state, size = found
        state = (
            _in_own_place(state) if size == peers.size else self._borrowed(state, peers.rank % size)
        )
        return Recovered(state, "checkpoint", state.position.step, size != peers.size)

    def _fresh(self) -> Recovered:
        if any(report.is_reused for report in self._reports):
            problem = f"a fault left no rank with a whole state ({self._reason()}), and there is no"
            if Ticket.find():
                raise RestartAbort(f"{problem} checkpoint, so only new processes can start afresh")
            raise NvresError(f"{problem} checkpoint yet; start the job again")
        objects, peers = self._objects, self._peers
        shared = {n: m for n, m in sorted(objects.modules.items()) if n not in objects.per_rank}
        digests = peers.gather({name: digest_of_weights(m) for name, m in shared.items()})
        for name in shared if peers.rank == 0 else ():
            if any(each[name] != digests[0][name] for each in digests):
                log.warning(
                    "the weights of %s differ between ranks, so no peer can stand in for a rank "
                    "that is lost; wrap it in DDP before Resume's loop, or name it in per_rank",
                    name,
                )
        return Recovered(TrainingState(Position(), {}), "fresh", None)

    def _borrowed(self, state: TrainingState, lender: int) -> TrainingState:
        """Adapts rank `lender`'s state, dropping generators that this rank seeds differently."""
        if lender >= self._peers.size:
            return state
        ours, theirs = self._reports[self._peers.rank].seeding, self._reports[lender].seeding
        apart = {GENERATOR + name for name in ours if ours[name] != theirs.get(name)}
        loop_state = {name: data for name, data in state.loop_state.items() if name not in apart}
        return replace(state, loop_state=loop_state)

    def _reason(self) -> str:
        """Why memory held nothing newer."""
        if self._snapshots and self._snapshots.why_lost:
            return self._snapshots.why_lost
        if self._why_lost:
            return self._why_lost
        if all(inventory.rank is None for inventory in self._inventories):
            return "no process was left that had the state"
        if self.is_sharded:
            return "the state is sharded, and not every rank had its part of the same step"
        if lost := ranks_without_own_state(self._inventories):
            return f"the random state of {name_ranks(lost)} was lost, and so were its copies"
        return "the ranks had no step in common"

    def _report_resumed(self, found: Recovered) -> None:
        self._runtime.reports.declare(reports_resume=True)
        if self._peers.rank != 0:
            return
        known = [report.reached for report in self._reports if report.reached]
        newest = max((generation for generation, _ in known), default=None)
        # A step is complete once it is on every rank.
        reached = min((steps for generation, steps in known if generation == newest), default=None)
        step, source = found.state.position.step, found.source.replace("peer", "memory")
        reason = self._reason() if reached is None or step < reached else ""
        if reason and source == "fresh":
            reason += (
                ", and there is no checkpoint" if self._folder else ", and Resume has no folder"
            )
        reached = None if reached is None else max(step, reached)
        self._runtime.reports.resumed(self._runtime.generation, step, source, reached, reason)
        log.info("going on from step %d (%s)", step, found.source)


def _check(reports: list[_Report]) -> None:
    if problem := next((report.problem for report in reports if report.problem), None):
        raise NvresError(problem)
    for rank, report in enumerate(reports):
        if report.layout != reports[0].layout:
            raise NvresError(
                f"ranks 0 and {rank} gave Resume different objects; name those that differ "
                "between ranks, such as pipeline stages, in per_rank"
            )


def _in_own_place(state: TrainingState) -> TrainingState:
    """Puts in this rank's own epoch and batch, since ranks' epochs may differ in length."""
    if not (place := Records(state.loop_state).get("place")):
        return state
    epoch, batches = place
    return replace(state, position=replace(state.position, epoch=epoch, batches=batches))


def warn_of_differences(objects: Objects, world_size: int) -> None:
    """Says why a recovered run is likely to differ from an undisturbed one."""
    given = objects.stateful.values()
    is_scheduled = any("initial_lr" in g for each in objects.optimizers for g in each.param_groups)
    if is_scheduled and len(given) == len(objects.modules) + len(objects.optimizers):
        warn_once(
            "scheduler",
            "the optimizer has a scheduler that Resume was not given, and so has not restored; "
            "pass it too, unless the script sets it to resume.step",
        )
    warn_of_rounding(objects.wrapped.values(), world_size)


def warn_of_rounding(models: Iterable[torch.nn.Module], world_size: int) -> None:
    """Call this after a restart."""
    submodules = (inner for model in models for inner in model.modules())
    wrappers = (inner for inner in submodules if isinstance(inner, DistributedDataParallel))
    if world_size > 2 and any(not wrapper.find_unused_parameters for wrapper in wrappers):
        warn_once(
            "rounding",
            "DDP sums its first gradients in another order, so the weights now differ from an "
            "undisturbed run's by rounding; find_unused_parameters=True would prevent that",
        )
