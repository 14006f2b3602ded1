"""--keep-progress where no rank has the whole state, so that no survivor could write it.

Model and optimizers go into snapshots as they are. The trainer's small state goes into the notes,
from which each rank makes the trainer a checkpoint of its own, in a temporary folder.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from nvres.rank.runtime import Runtime
from nvres.training.keeping.folder import RankState
from nvres.training.keeping.keeper import BaseKeeper, Found
from nvres.training.keeping.trainings import SAME_OUTPUT, trainings_of
from nvres.training.peers import Peers
from nvres.training.position.loaders import OtherLoaders
from nvres.training.snapshots.agents import Agents, Training
from nvres.training.snapshots.contents import Contents
from nvres.training.snapshots.reader import LAST_SNAPSHOT, SnapshotLost, SnapshotReader
from nvres.training.snapshots.schedule import Start
from nvres.training.snapshots.writer import SnapshotWriter
from nvres.training.state.objects import AsBuilt, Objects
from nvres.training.state.values import GRADIENTS, ObjectState
from nvres.wire.errors import NvresError


class NoSnapshots(Exception):
    """This training can have none. The message says why."""


class ShardedTrainer(Protocol):
    def positions(self) -> list[Any]: ...

    def follows(self, loader: Any) -> bool: ...

    def optimizers(self) -> Sequence[Any]: ...

    def note_small_state(self) -> Callable[[Path], None]:
        """Returns what writes a checkpoint without model and optimizers. It gets pickled."""


class _Notes(NamedTuple):
    own: RankState
    write: Callable[[Path], None]


class SnapshotKeeper(BaseKeeper):
    """Every rank makes one at the same point, and calls each method."""

    def __init__(self, output: str, model: torch.nn.Module, runtime: Runtime) -> None:
        """Raises NoSnapshots on all ranks or none."""
        try:
            super().__init__(Peers(runtime.interrupt), runtime)
        except NvresError as error:
            raise NoSnapshots(str(error)) from error
        self._agents = self._find_agents(output, model)
        self._reader = SnapshotReader(self._agents, self._peers, runtime.progress)
        self._files = ExitStack()
        self._saved: int | None = None
        """The step of the trainer's newest checkpoint."""
        self._step = 0
        self._why_none = "there was no snapshot"
        self._take_newest()

    def _find_agents(self, output: str, model: torch.nn.Module) -> Agents:
        peers, runtime = self._peers, self._runtime
        names = peers.broadcast(trainings_of(runtime.generation).names_for_next(output, model))
        if not names:
            raise NoSnapshots(SAME_OUTPUT)
        for name in names:
            if (agents := Agents.find(Training(name), peers, runtime)) is None:
                raise NoSnapshots("no restart could use a snapshot")
            if agents.settings.every == 0:
                raise NoSnapshots("snapshots are turned off")
            if agents.held:
                break
        assert agents
        return agents

    # Going on from a snapshot.

    def _take_newest(self) -> None:
        """`found` is then the newest whose notes can be read, unless a checkpoint is later."""
        self.found = None
        self._files.close()
        for label in self._reader.labels:
            if label.step < (self._saved or 0):
                self._why_none = "the trainer's checkpoint was later than the last snapshot"
                return
            with suppress(SnapshotLost):
                notes: _Notes = self._reader.notes(label)
                folder = self._files.enter_context(tempfile.TemporaryDirectory(prefix="nvres-"))
                notes.write(Path(folder))
                is_same_world = notes.own.world_size == self._peers.size
                self.found = Found(Path(folder), label.step, notes.own, is_same_world)
                return

    def compare_with(self, saved: int) -> None:
        """`saved` is the step of the checkpoint that the trainer would load, or 0."""
        self._saved = saved or None
        if self.found and self.found.step < saved:
            self._take_newest()

    def load(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        """Loads `found`. If it raises SnapshotLost, it has changed only `found`, to the next."""
        objects = self._objects_of(model, optimizers)
        try:
            objects.load(self._reader.load(self._reader.labels[0], objects, _kept(objects)))
        except SnapshotLost:
            self._take_newest()
            raise

    def report_start(self) -> None:
        """Call this once `found` is loaded or None, and before the trainer's callbacks begin."""
        runtime, why = self._runtime, self._reader.why_lost
        if self.found:
            self._step, source = self.found.step, "memory"
            why = why or LAST_SNAPSHOT
        else:
            self._step, source = self._saved or 0, "checkpoint" if self._saved else "fresh"
            why = why or self._why_none
            if self._saved and runtime.generation:
                self._warn(
                    f"going on from the trainer's checkpoint, since {why}; batches and random "
                    "numbers may now differ from an undisturbed run's"
                )
        runtime.reports.declare(reports_resume=True)
        if self._peers.rank == 0:
            runtime.reports.resumed(runtime.generation, self._step, source, None, why)

    def restore(self, wrapped: torch.nn.Module) -> None:
        super().restore(wrapped)
        self._files.close()

    def _objects_of(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> Objects:
        given = {"model": model} | {f"optimizer {n}": each for n, each in enumerate(optimizers)}
        objects = Objects(given, (), self._runtime.progress)
        now = {name: ObjectState.of(obj) for name, obj in _kept(objects).items()}
        objects.as_built = AsBuilt.of(objects, now, None)
        return objects

    # While the trainer trains.

    @contextmanager
    def guarding(self, model: torch.nn.Module, trainer: Any) -> Iterator[None]:
        """Around the training. If that ends well, the snapshots are forgotten."""
        self._trainer: ShardedTrainer = trainer
        self._objects = self._objects_of(model, trainer.optimizers())
        seeds = list(self.found.state.other_loaders) if self.found else []
        self._other_loaders = OtherLoaders(seeds, trainer.follows)
        start = self._reader.start_from(self._step) if self.found else Start()
        self._writer = SnapshotWriter(self._agents, self._step, start, self._runtime)
        with self._files, closing(self._other_loaders), closing(self._writer):
            self._other_loaders.open()
            self._writer.open()
            yield
        self._peers.barrier()  # A peer may yet die in its last evaluation.
        self._writer.forget()

    def note_save(self, step: int) -> None:
        """A trainer's checkpoint restores less exactly, so a snapshot is to be as late as it."""
        if step != self._saved:
            self._saved = step
            self._writer.hurry()

    def after_step(self, step: int) -> None:
        """Does nothing unless there has been an update."""
        if step != self._step:
            self._step = step
            self._writer.after_step(step, self._contents, self._saved)

    def await_snapshot(self) -> None:
        self._writer.wait()

    def _contents(self) -> Contents:
        objects, loaders = self._objects, self._trainer.positions()
        random, seeds = self._generators.states(), self._other_loaders.seeds()
        own = RankState(self._step, self._peers.size, random, b"", loaders, seeds)
        return Contents(objects, _kept(objects), _Notes(own, self._trainer.note_small_state()))


def _kept(objects: Objects) -> dict[str, Any]:
    """The trainers drop a step's gradients before the next."""
    return {name: obj for name, obj in objects.all.items() if name != GRADIENTS}
