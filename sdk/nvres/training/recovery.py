"""Brings every rank's objects to the newest whole state: from memory, a peer or the disk.

The disk is touched only if memory can't supply the state, so a restart outlasts its outages.
"""

import pickle
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nvres.generators import Generators
from nvres.inprocess.exception import RestartAbort
from nvres.log import log
from nvres.rank.identity import Ticket, digest
from nvres.rank.runtime import get_runtime
from nvres.training.boundary import NotWhole
from nvres.training.choice import Choice, Offer, choices, ranks_without_own_state
from nvres.training.disk.folder import Folder
from nvres.training.disk.reader import Reader
from nvres.training.memory import Kept
from nvres.training.mirror import History
from nvres.training.notes import GENERATOR
from nvres.training.objects import AsBuilt, Objects
from nvres.training.parts import (
    BUFFERS,
    Part,
    State,
    difference,
    digest_of_weights,
)
from nvres.training.peers import Peers
from nvres.training.progress import Age, Progress
from nvres.training.snapshots import overlaid
from nvres.training.transfer import Transfer
from nvres.wire.errors import NvresError
from nvres.wire.text import name_ranks


@dataclass(frozen=True)
class Recovered:
    state: State
    source: str
    """One of "fresh", "memory", "peer" and "checkpoint"."""
    saved: int | None
    """The step of the newest checkpoint."""
    is_resized: bool = False
    age: Age | None = None
    """If it came from memory, in a world of the same size."""
    history: History = field(default_factory=dict)
    """The snapshots of that age which this process keeps."""


@dataclass(frozen=True)
class _Report:
    """What a rank brings."""

    offer: Offer
    layout: str
    sharded: bool
    seeding: dict[str, str]
    """A digest of each generator, as the script has left it."""
    reached: tuple[int, int] | None
    """The generation that it last trained in, and how many steps it had completed."""
    saved: int | None
    why_not: str
    tainted: bool
    """Its objects outlived the last run, and were trained in it."""
    problem: str | None


class Recovery:
    def __init__(
        self, objects: Objects, folder: Folder | None, peers: Peers, kept: Kept | None
    ) -> None:
        self._objects, self._folder, self._peers, self._kept = objects, folder, peers, kept
        self._now = {name: Part.of(thing) for name, thing in objects.all.items()}
        trained = {id(parameter()) for parameter in kept.parameters} if kept else set()
        self._is_tainted = not trained.isdisjoint(map(id, objects.parameters))
        self.as_built = (
            kept.as_built if kept and self._is_tainted else AsBuilt.of(objects, self._now)
        )
        if kept:
            self.as_built = replace(
                self.as_built, start=kept.as_built.start, group_counts=kept.as_built.group_counts
            )
            objects.groups.built = kept.as_built.group_counts
        self._reports = peers.gather(self._report())
        self.is_sharded = any(report.sharded for report in self._reports)
        self._why_not = next((report.why_not for report in self._reports if report.why_not), "")

    def run(self) -> Recovered:
        _check(self._reports)
        found = self._from_memory() or self._from_disk() or self._fresh()
        self._now.clear()  # Frees what the optimizers are about to drop.
        if self._kept and found.source in ("checkpoint", "fresh"):
            self.as_built.start.put_back(self._objects, but=found.state.parts.keys() - {BUFFERS})
        self._objects.load(found.state.parts)
        self._tell(found)
        return found

    def _report(self) -> _Report:
        kept, objects, problem = self._kept, self._objects, None
        layouts = {
            name: self.as_built.layout(name, part, objects) for name, part in self._now.items()
        }
        offer = Offer()
        if kept:
            ages = {rank: [each.age for each in all] for rank, all in kept.history.items()}
            offer = Offer(kept.whole and kept.whole[0], kept.rank, kept.world_size, ages)
            for name, part in kept.whole[1].parts.items() if kept.whole else ():
                differs = difference(part.layout, layouts[name])
                if differs and name not in objects.per_rank:
                    problem = f"{name} is not what it was before the restart: {differs}"
        if self._folder and self._peers.rank == 0:
            try:
                self._folder.prepare()
            except NvresError as error:
                problem = str(error)
        return _Report(
            offer,
            digest(sorted((n, each) for n, each in layouts.items() if n not in objects.per_rank)),
            bool(objects.per_rank) or any(part.is_sharded for part in self._now.values()),
            {name: digest(state) for name, state in Generators().states().items()},
            (kept.generation, kept.reached) if kept else None,
            kept.saved if kept else None,
            kept.why_not if kept else "",
            self._is_tainted,
            problem,
        )

    def _from_memory(self) -> Recovered | None:
        saved = max((r.saved for r in self._reports if r.saved is not None), default=None)
        for choice in choices([report.offer for report in self._reports], sharded=self.is_sharded):
            transfer = Transfer(choice, self._kept, self._peers)
            try:
                snapshot = transfer.snapshot(self._objects.buffers)
            except NotWhole as problem:
                self._why_not = self._why_not or str(problem)
                continue
            if saved is not None and saved > choice.age.step:
                with suppress(NvresError):
                    if found := self._from_disk(after=choice.age.step):
                        return found
            state = transfer.state()
            state = replace(
                state, parts={n: p.on_mesh_of(self._objects.all[n]) for n, p in state.parts.items()}
            )
            if snapshot:
                state = overlaid(state, snapshot)
            return self._of_choice(choice, state, saved, is_own=bool(snapshot))
        return None

    def _of_choice(
        self, choice: Choice, state: State, saved: int | None, is_own: bool
    ) -> Recovered:
        peers, kept = self._peers, self._kept
        is_needy = peers.rank in choice.needy
        source = "peer" if is_needy else "memory"
        self._why_not = f"gradients had been accumulating since step {choice.age.step}"
        if peers.rank == 0 and not choice.is_exact:
            late = [rank for rank, (_, age) in choice.snapshots.items() if age != choice.age]
            log.warning(
                "%s did not run the end of step %d, which is taken to change there what it "
                "changed on the other ranks",
                *(name_ranks(late), choice.age.step - 1),
            )
        if choice.world_size != peers.size:
            model = self._reports[choice.donor if is_needy else peers.rank].offer.rank
            state = state if is_own or model is None else self._borrowed(state, model)
            return Recovered(state, source, saved, is_resized=True)
        kept_now = kept.history.items() if kept and kept.world_size == peers.size else ()
        history = {rank: [s for s in each if s.age == choice.age] for rank, each in kept_now}
        return Recovered(_in_own_place(state), source, saved, False, choice.age, history)

    def _from_disk(self, after: int = -1) -> Recovered | None:
        peers = self._peers
        reader = self._folder and Reader(self._folder, self._objects, self.as_built, peers)
        if not (found := reader and reader.newest(after)):
            return None
        state, size = found
        state = (
            _in_own_place(state) if size == peers.size else self._borrowed(state, peers.rank % size)
        )
        return Recovered(state, "checkpoint", state.progress.step, size != peers.size)

    def _fresh(self) -> Recovered:
        if any(report.tainted for report in self._reports):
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
        return Recovered(State(Progress(), {}), "fresh", None)

    def _borrowed(self, state: State, model: int) -> State:
        """Rank `model`'s, but for the generators that the script seeds otherwise on this rank."""
        if model >= self._peers.size:
            return state
        ours, theirs = self._reports[self._peers.rank].seeding, self._reports[model].seeding
        apart = {GENERATOR + name for name in ours if ours[name] != theirs.get(name)}
        return replace(state, notes={n: data for n, data in state.notes.items() if n not in apart})

    def _reason(self) -> str:
        """Why memory held nothing newer."""
        offers = [report.offer for report in self._reports]
        if self._why_not:
            return self._why_not
        if all(offer.rank is None for offer in offers):
            return "no process was left that had the state"
        if self.is_sharded:
            return "the state is sharded, and not every rank had its part of the same step"
        if lost := ranks_without_own_state(offers):
            return f"the random state of {name_ranks(lost)} was lost, and so were its copies"
        return "the ranks had no step in common"

    def _tell(self, found: Recovered) -> None:
        get_runtime().reports.declare(reports_resume=True)
        if self._peers.rank != 0:
            return
        known = [report.reached for report in self._reports if report.reached]
        newest = max((generation for generation, _ in known), default=None)
        # A step is complete once it is on every rank.
        reached = min((steps for generation, steps in known if generation == newest), default=None)
        step, source = found.state.progress.step, found.source.replace("peer", "memory")
        reason = self._reason() if reached is None or step < reached else ""
        if reason and source == "fresh":
            reason += (
                ", and there is no checkpoint" if self._folder else ", and Resume has no folder"
            )
        get_runtime().reports.resumed(
            get_runtime().generation,
            step,
            source,
            None if reached is None else max(step, reached),
            reason,
        )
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


def _in_own_place(state: State) -> State:
    """Ranks' epochs may be of different lengths."""
    if "place" not in state.notes:
        return state
    epoch, batches = pickle.loads(state.notes["place"])
    return replace(state, progress=replace(state.progress, epoch=epoch, batches=batches))
