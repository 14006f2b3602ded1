"""`Resume`, the loop that goes on where it was, and its work between two restarts."""

import operator
import os
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nvres.generators import is_generator
from nvres.log import warn_once
from nvres.rank.runtime import Runtime, get_runtime
from nvres.torch_private.groups import default_group
from nvres.training.checkpoints.contents import Staged, stage
from nvres.training.checkpoints.folder import Folder
from nvres.training.checkpoints.saving import CheckpointWriter, Saver
from nvres.training.memory.guard import UpdateGuard
from nvres.training.memory.kept import KeptState, StateKeeper
from nvres.training.memory.rollback import Rollback
from nvres.training.peers import Peers
from nvres.training.position.loaders import OtherLoaders
from nvres.training.position.loops import LoopId, LoopTracker
from nvres.training.recovery import SnapshotNotes, StateRecovery, warn_of_differences
from nvres.training.snapshots.agents import Agents, TrainingNames
from nvres.training.snapshots.contents import Contents
from nvres.training.snapshots.reader import SnapshotReader
from nvres.training.snapshots.schedule import Start
from nvres.training.snapshots.writer import SnapshotWriter
from nvres.training.state.gradients import Gradients
from nvres.training.state.objects import Objects
from nvres.wire.errors import NvresError

_Batch = TypeVar("_Batch")


class Resume:
    """Keeps `objects`, random generators or anything with `state_dict()`, through restarts.

    After a restart in place, the ranks go on from the newest step that one of them completed.
    Failing that they take the newest snapshot that the hosts' agents hold, or the newest checkpoint
    in `directory`, where one is written `every` so many steps, on request and at the end, and the
    last `keep` stay. With no directory, only memory is used.

    `per_rank` names the objects that no peer can stand in for, such as a pipeline stage. `undo`
    copies the whole state after each step, so that an update cut short can be taken back; by
    default, small models do. `grace` is how many seconds a save may put off SIGTERM.

    Every rank runs the same loop, once the process group exists and the model is wrapped.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None,
        every: int | None = 1000,
        *,
        keep: int = 3,
        per_rank: Iterable[str] = (),
        undo: bool | None = None,
        grace: float = 300,
        **objects: Any,
    ) -> None:
        if directory is not None and (
            not isinstance(directory, str | os.PathLike) or "://" in str(directory)
        ):
            raise NvresError(f"Resume's first argument is the path of a folder, not {directory!r}")
        path = None if directory is None else Path(directory).expanduser().absolute()
        names = (per_rank,) if isinstance(per_rank, str) else tuple(per_rank)
        self._settings = _Settings(path, every, keep, names, undo, grace)
        self._objects = _checked_objects(objects, names)
        self._attempt: _Attempt | None = None
        self._in_epoch: _Attempt | None = None

    def restore(self) -> str:
        """Load the state now, and not when the first loop begins. All ranks call it, or none.

        Returns where this rank's state came from: "memory", "peer", "checkpoint" or "fresh".
        """
        return self._current().source

    @property
    def step(self) -> int:
        """How many steps are complete. 0 until the state is restored."""
        return self._attempt.loops.position.step if self._attempt else 0

    @property
    def batch(self) -> int:
        """How many of this epoch's batches this rank is done with."""
        attempt = self._attempt
        return attempt.loops.position.batches // attempt.peers.size if attempt else 0

    def steps(self, total: int) -> Iterator[int]:
        """The numbers of the steps that remain of `range(total)`."""
        total, attempt = whole_number("total", total, least=0), self._current()
        with attempt.looping(("steps", total)) as has_work:
            while has_work and attempt.loops.position.step < total:
                attempt.loops.begin_step()
                yield attempt.loops.position.step
                attempt.end_step()

    def epochs(self, total: int) -> Iterator[int]:
        """The numbers of the epochs that remain of `range(total)`, each for one `batches` loop."""
        total, attempt = whole_number("total", total, least=0), self._current()
        with attempt.looping(("epochs", total)) as has_work:
            while has_work and attempt.loops.position.epoch < total:
                self._in_epoch = attempt
                attempt.loops.begin_epoch()
                try:
                    yield attempt.loops.position.epoch
                finally:
                    self._in_epoch = None
                attempt.end_epoch()

    def batches(
        self, loader: Iterable[_Batch], total: int | None = None
    ) -> Iterator[tuple[int, _Batch]]:
        """Each step's number and batch: up to `total` steps, or in `epochs` to the epoch's end.

        A loader other than the last one begins at its first batch. After a restart, code that
        follows the loop can't count on the epoch that the loader's sampler is set to.
        """
        attempt = self._current()
        in_epoch = self._in_epoch is attempt
        if in_epoch == (total is not None):
            raise NvresError(
                "batches() takes either a total of steps, or a place inside a loop over epochs()"
            )
        if isinstance(loader, Iterator):
            raise NvresError("batches() reads its loader again after a restart; pass no iterator")
        if total is None:
            with attempt.looping(None, loader) as has_work:
                yield from _rest_of_epoch(attempt, loader, None) if has_work else ()
            return
        with attempt.looping(("steps", whole_number("total", total, least=0)), loader) as has_work:
            while has_work and attempt.loops.position.step < total:
                yield from _rest_of_epoch(attempt, loader, total)
                if attempt.loops.position.step < total:
                    attempt.loops.next_epoch()

    def _current(self) -> "_Attempt":
        if self._attempt is None or not self._attempt.is_current:
            try:
                self._attempt = _Attempt(self._settings, self._objects, get_runtime())
            except NvresError as error:
                # The message has the cause and the fix, which our frames would only bury.
                raise error.with_traceback(None) from None
        return self._attempt


def _rest_of_epoch(
    attempt: "_Attempt", loader: Iterable[_Batch], total: int | None
) -> Iterator[tuple[int, _Batch]]:
    for batch in attempt.loops.read(loader):
        attempt.loops.begin_step(took_batch=True)
        yield attempt.loops.position.step, batch
        attempt.end_step()
        if attempt.loops.position.step == total:
            return
    if attempt.loops.position.batches == 0:
        raise NvresError("the loader gave no batch; check its data set, batch size and drop_last")


@dataclass(frozen=True)
class _Settings:
    directory: Path | None
    every: int | None
    keep: int
    per_rank: tuple[str, ...]
    undo: bool | None
    grace: float

    def __post_init__(self) -> None:
        if self.every is not None:
            whole_number("every", self.every, least=1)
        whole_number("keep", self.keep, least=1)
        if not isinstance(self.grace, int | float) or not 0 < self.grace < 1e9:
            raise NvresError(f"grace takes a number of seconds above 0, not {self.grace!r}")


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise NvresError(f"{name} takes a whole number from {least} up, not {value!r}")
    return operator.index(value)


def _checked_objects(objects: dict[str, Any], per_rank: tuple[str, ...]) -> dict[str, Any]:
    """Checks the objects that were passed to `Resume`, and drops those that are None."""
    checked = {}
    for name, obj in objects.items():
        if obj is None:
            continue
        has_state = hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
        if not (has_state or is_generator(obj)):
            raise NvresError(
                f"Resume has no setting called {name}, and can't keep it as state: "
                f"{type(obj).__name__} lacks state_dict() or load_state_dict()"
            )
        if type(obj).__name__ == "FullyShardedDataParallel":
            raise NvresError(
                f"Resume can't keep {name}, since {type(obj).__name__} needs all ranks to give "
                "its state; shard with torch.distributed.fsdp.fully_shard"
            )
        checked[name] = obj
    if not checked:
        raise NvresError("Resume has nothing to keep; pass model=..., optimizer=... and the like")
    if unknown := [name for name in per_rank if name not in checked]:
        raise NvresError(f"per_rank names {unknown[0]!r}, but Resume was given no such object")
    return checked


class _Attempt:
    """A `Resume` between two restarts: it recovers the state, then sees each step to its end."""

    def __init__(self, settings: _Settings, given: dict[str, Any], runtime: Runtime) -> None:
        if runtime.interrupt.armed:
            runtime.keeps_random_start = True
        self._runtime, self._group = runtime, default_group()
        self._ended = self._is_looping = False
        self._objects = objects = Objects(given, settings.per_rank, runtime.progress)
        folder = Folder(settings.directory, runtime.progress) if settings.directory else None
        key = (settings.directory, tuple(sorted(given)))
        self.peers = peers = Peers(runtime.interrupt)
        kept = _kept.get(key)
        agents = Agents.find(_trainings.name_of_next(*key, runtime.generation), peers, runtime)
        snapshots = SnapshotReader(agents, peers, runtime.progress) if agents else None
        recovery = StateRecovery(objects, folder, peers, kept, snapshots, runtime)
        found = recovery.run()
        self.source, self._saved = found.source, found.saved
        is_inherited = kept is None and found.source != "fresh"
        self._inherited_step = found.state.position.step if is_inherited else None
        """Set in a new process, whose script may have skipped what earlier ones had finished."""
        self.loops = loops = LoopTracker(
            objects, found.state, peers, key, runtime, is_fresh=found.source == "fresh"
        )
        if found.is_resized:
            loops.forget_batches()
        elif loops.position.step and peers.rank == 0:
            warn_of_differences(objects, peers.size)
        self._saver: Saver | None = None
        if folder:
            writer = CheckpointWriter(folder, settings.keep, found.saved, runtime)
            self._saver = Saver(writer, settings.every, settings.grace, objects, peers)
        self._keeper: StateKeeper | None = None
        self._snapshots: SnapshotWriter | None = None
        if runtime.interrupt.armed:  # Only a Wrapper restarts in place, and so can use memory.
            rollback = Rollback(objects, settings.undo, kept.changed_early if kept else set())
            self._keeper = keeper = StateKeeper(
                rollback, peers, found.history, loops.loop_state, runtime
            )
            keeper.begin(found.version, loops.position)
            # From here on the objects hold the state, so the kept copy is not needed.
            _running[key] = self
            _kept.pop(key, None)
            if not recovery.is_sharded and peers.size > 1:
                keeper.guard.connect(peers)
        if agents and snapshots:
            step, is_continued = loops.position.step, found.source in ("memory", "peer")
            start = snapshots.start_from(step) if is_continued else Start()
            has_replicas = bool(self._keeper) and not recovery.is_sharded and peers.size > 1
            self._snapshots = SnapshotWriter(
                agents, step, start, runtime, has_replicas=has_replicas
            )

    @property
    def is_current(self) -> bool:
        return not self._ended and self._group is default_group()

    @contextmanager
    def looping(self, loop: LoopId | None, loader: Iterable[Any] | None = None) -> Iterator[bool]:
        """Wraps a loop, which may be nested. Yields False if it had ended before the restart."""
        is_outermost, self._is_looping = not self._is_looping, True
        try:
            if is_outermost:
                for each in self._with_hooks():
                    each.open()
            has_work = self.loops.enter(loop if is_outermost else None, loader)
            if not self.loops.is_behind:
                self.end_step()
                self._at_boundary(ends_step=False)
            yield has_work
            if is_outermost and self._keeper:
                self._runtime.gate.wait()  # What follows the loop may count on all of its updates.
            if is_outermost and self._saver and has_work:
                self._saver.at_end(self.loops.position.step, self._stage)
            elif is_outermost and self._snapshots and not self._saver:
                self._end_without_folder(self._snapshots)
        finally:
            if is_outermost:
                self._remove_hooks()

    def _end_without_folder(self, snapshots: SnapshotWriter) -> None:
        """A fault after the loop should cost no step either."""
        step = self.loops.position.step
        if not self._objects.gradients.are_unreduced:
            snapshots.take_last(self._contents)
        if step == self._inherited_step and self.peers.rank == 0:
            warn_once(
                "ended",
                f"this loop had ended at step {step} before the restart, and does not run again; "
                "if it is meant to train another model, give each Resume its own folder",
            )

    def end_step(self) -> None:
        """Ends the step under way, if any. One left by `break` ends as the next loop begins."""
        if self.loops.end_step():
            self._at_boundary(ends_step=True)
            self._runtime.recorder.number_step(self.loops.position.step)
            if self._snapshots:
                step, gradients = self.loops.position.step, self._objects.gradients
                self._snapshots.after_step(
                    step, self._contents, self._last_saved, gradients=gradients
                )
            if self._saver:
                self._saver.after_step(self.loops.position.step, self._stage)

    def end_epoch(self) -> None:
        self.loops.end_epoch()
        self.end_step()
        self._at_boundary(ends_step=False)

    def keep_state(self) -> KeptState:
        """Ends this attempt after an abort, and returns what the next one can go on from."""
        keeper, saved = self._keeper, self._last_saved
        assert keeper is not None
        history = keeper.guard.history()
        self.end()
        kept = keeper.keep(history)
        self.loops.reset()
        kept.saved = saved
        return kept

    def end(self) -> None:
        self._ended = True
        self._remove_hooks()
        if self._keeper:
            self._keeper.guard.backups.close()
        if self._saver:
            self._saver.writer.abandon()
        if self._snapshots:
            self._snapshots.abandon()
        # A Resume that outlives the function must not keep the old groups or copies alive.
        self._saver = self._keeper = self._snapshots = self._group = self.peers.group = None
        self.loops.release()

    def _at_boundary(self, *, ends_step: bool) -> None:
        self._objects.gradients.note_boundary(ends_step=ends_step)
        if self._keeper:
            self._keeper.at_boundary(self.loops.position, ends_step=ends_step)

    @property
    def _last_saved(self) -> int | None:
        return self._saver.writer.saved if self._saver else self._saved

    def _contents(self) -> Contents:
        loops, version = self.loops, self._keeper.version if self._keeper else None
        notes = SnapshotNotes(loops.position, loops.loop_state(), version, self._last_saved)
        return Contents(self._objects, self._objects.all, notes)

    def _stage(self) -> Staged:
        return stage(self.loops.position, self.loops.loop_state(), self._objects, self.peers)

    def _remove_hooks(self) -> None:
        self._is_looping = False
        for each in self._with_hooks():
            each.close()

    def _with_hooks(self) -> list[Gradients | OtherLoaders | UpdateGuard | Saver | SnapshotWriter]:
        """These have their hooks and signal handlers in place only while a loop runs."""
        guard = [self._keeper.guard] if self._keeper else []
        saver = [self._saver] if self._saver else []
        snapshots = [self._snapshots] if self._snapshots else []
        return [self._objects.gradients, self.loops.other_loaders, *guard, *saver, *snapshots]


# A Resume is known across restarts by its folder and the names of its objects.
_running: dict[Hashable, _Attempt] = {}
_kept: dict[Hashable, KeptState] = {}
_trainings = TrainingNames()


def _keep_states() -> None:
    while _running:
        key, attempt = _running.popitem()
        _kept[key] = attempt.keep_state()


def _settle_states() -> None:
    """Must precede the rerun, whose `DDP(model)` overwrites the weights with rank 0's."""
    for kept in _kept.values():
        kept.settle()


def _forget_states() -> None:
    while _running:
        _running.popitem()[1].end()
    _kept.clear()
    _trainings.end_call(get_runtime(), has_failed=sys.exc_info()[1] is not None)


get_runtime().before_rerun.append(_keep_states)
get_runtime().after_freeing.append(_settle_states)
get_runtime().after_call.append(_forget_states)
