"""A `Resume` within one generation: it recovers the state, then sees each step to its end."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nvres.inprocess import process
from nvres.inprocess.gate import GATE
from nvres.rank.runtime import get_runtime
from nvres.torch_private.loaders import wrap_start_of_workers
from nvres.training import format_1, memory
from nvres.training.boundary import Boundary, NotWhole
from nvres.training.caveats import warn_if_it_has_a_past, warn_of_differences
from nvres.training.data import Reader
from nvres.training.disk import contents
from nvres.training.disk.folder import Folder
from nvres.training.guard import Guard, guard_for
from nvres.training.mirror import Mirror
from nvres.training.notes import Notebook
from nvres.training.objects import Objects
from nvres.training.other_loaders import OtherLoaders
from nvres.training.parts import Notes, Part
from nvres.training.peers import Peers, default_group
from nvres.training.progress import Age, Progress
from nvres.training.recovery import Recovered, Recovery
from nvres.training.saving import Saving
from nvres.training.settings import Settings

Loop = tuple[str, int]
"""What it counts, "steps" or "epochs", and up to how many. That tells a script's loops apart."""


class Run:
    def __init__(self, settings: Settings, given: dict[str, Any]) -> None:
        if get_runtime().interrupt.armed:
            process.keep_random_start()
        self._group = default_group()
        self._ended = self._open = self._has_looped = False
        self._objects = objects = Objects(given, settings.per_rank)
        folder = Folder(settings.directory) if settings.directory else None
        key = (settings.directory, tuple(sorted(given)))
        self.peers = peers = Peers()
        kept = memory.kept(key)
        recovery = Recovery(objects, folder, peers, kept)
        found = recovery.run()
        self.progress, self.source = found.state.progress, found.source
        self._as_built, self._saved = recovery.as_built, found.saved
        self._set_aside: dict[str, Part] = {}
        """A copy of the objects, while code that had run before the restart runs again."""
        self._notebook = notebook = Notebook(
            objects, found.state.notes, has_generators=self.progress.seed is None
        )
        self._reader = Reader(notebook.written, notebook.generators, key)
        self._others = OtherLoaders(notebook.get("other loaders") or [], self._reader.reads)
        notebook.other_loaders = self._others
        self._stop_following_others: Callable[[], object] = bool
        self._is_reader_behind = True
        self._inner_loops = 0
        if found.is_resized:
            self._reader.forget_all_but_the_order()
        elif self.progress.step and peers.rank == 0:
            warn_of_differences(objects, peers.size)
        self._saving: Saving | None = None
        if folder:
            self._saving = Saving(folder, settings, objects, peers, found.saved)
        self._generation, self._loops, self._completed = (
            get_runtime().generation,
            0,
            self.progress.step,
        )
        self._unfinished: Progress | None = None
        self._guard: Guard | None = None
        if get_runtime().interrupt.armed:
            boundary = Boundary(objects, settings.undo, kept.early if kept else set())
            self._keep_in_memory(key, boundary, found, is_sharded=recovery.is_sharded)

    @property
    def is_current(self) -> bool:
        return not self._ended and self._group is default_group()

    @contextmanager
    def looping(self, loop: Loop | None, loader: Iterable[Any] | None = None) -> Iterator[bool]:
        """Hooks and the signal handler are in place only while a loop runs. Loops may nest.

        Gives False for one that had ended before the restart.
        """
        is_outermost, self._open = not self._open, True
        try:
            if is_outermost:
                self._objects.gradients.open()
                self._stop_following_others = wrap_start_of_workers(self._others.starting)
                if self._guard:
                    self._guard.open()
                if self._saving:
                    self._saving.open()
            has_work = self._enter(loop if is_outermost else None, loader)
            yield has_work
            if is_outermost and self._guard:
                GATE.wait()  # What follows the loop may count on all of its updates.
            if is_outermost and self._saving and has_work:
                self._saving.at_end(self.progress.step, self._stage)
        finally:
            if is_outermost:
                self._close()

    def read(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The rest of this epoch's batches."""
        progress, peers = self.progress, self.peers
        taken = progress.batches // peers.size
        if progress.seed is not None:
            return format_1.rest_of_epoch(loader, lambda: self.progress, peers.rank, taken)
        is_behind, self._is_reader_behind = self._is_reader_behind, False
        return self._reader.read(progress.epoch, taken, is_behind=is_behind)

    def begin_epoch(self) -> None:
        notebook, self._inner_loops = self._notebook, 0
        if notebook.is_waiting:
            notebook.generators.restore(notebook.get("epoch") or {})
        elif self.progress.seed is None:
            notebook.put("epoch", notebook.generators.states())
        format_1.seed_epoch(self.progress, self.peers.rank)

    def begin_step(self, *, took_batch: bool = False) -> None:
        now = self.progress
        batches = now.batches + (self.peers.size if took_batch else 0)
        self._unfinished = replace(now, step=now.step + 1, batches=batches)

    def settle(self) -> None:
        """End the step that was begun, if any.

        One left by `break` ends when a loop goes on, so the code between belongs to it.
        """
        if self._unfinished:
            self.progress, self._unfinished = self._unfinished, None
            self._mark(ends_step=True)
            self._completed = self.progress.step
            get_runtime().recorder.number_step(self.progress.step)
            if self._saving:
                self._saving.after_step(self.progress.step, self._stage)

    def next_epoch(self) -> None:
        """Within one loop over batches. Ranks need not come here at the same step."""
        self._move(epoch=self.progress.epoch + 1, batches=0)

    def end_epoch(self) -> None:
        self._catch_up()
        self.next_epoch()
        self._notebook.put("inner", 0)
        self.settle()
        self._mark(ends_step=False)

    def _move(self, **place: int) -> None:
        self.progress = replace(self.progress, **place)
        self._unfinished = self._unfinished and replace(self._unfinished, **place)

    def _enter(self, loop: Loop | None, loader: Iterable[Any] | None) -> bool:
        """`loop` is None for an inner one. False if it had ended before the restart."""
        notebook = self._notebook
        notebook.note_loop_entry()
        was_inside = notebook.is_waiting and bool(notebook.get("inner"))
        if loop and notebook.is_waiting:
            is_past = self._is_past(loop)
            # What follows a finished loop runs again, and so does the top of an unfinished epoch.
            if is_past or (loop[0] == "epochs" and was_inside and not self._has_run_out(loop)):
                self._set_aside = self._set_aside or self._objects.copy()
                return not is_past
        self._inner_loops += loop is None
        if notebook.is_waiting and not loop and self._inner_loops < (notebook.get("inner") or 0):
            return False
        if loader is not None and self.progress.seed is None:
            self._adopt(loader, was_inside)
        self._catch_up()
        notebook.put("inner", 0 if loop else self._inner_loops)
        if loop:
            last = notebook.get("loop")
            if last not in (None, loop) and not self._has_run_out(last) and self._has_looped:
                notebook.put("broken off", [*(notebook.get("broken off") or ()), last])
            notebook.put("loop", loop)
            self._has_looped = True
        self.settle()
        self._mark(ends_step=False)
        return True

    def _has_run_out(self, loop: Loop) -> bool:
        progress = self._unfinished or self.progress
        return (progress.step if loop[0] == "steps" else progress.epoch) >= loop[1]

    def _is_past(self, loop: Loop) -> bool:
        has_ended = self._has_run_out(loop) or loop in (self._notebook.get("broken off") or ())
        return has_ended and self._notebook.get("loop") not in (None, loop)

    def _adopt(self, loader: Iterable[Any], was_inside: bool) -> None:
        notebook = self._notebook
        if not self._reader.adopt(loader, in_mid_epoch=was_inside or self.progress.batches > 0):
            self._move(batches=0)
            notebook.put(
                "several loaders", self._inner_loops > 1 or notebook.get("several loaders")
            )
            if self.source != "fresh" and notebook.get("several loaders"):
                warn_if_it_has_a_past(loader)
        elif self._is_reader_behind and not notebook.is_waiting:
            restored = notebook.restored_states().items()
            notebook.generators.restore({n: s for n, s in restored if n.startswith("loader")})

    def _catch_up(self) -> None:
        if self._notebook.is_waiting:
            parts, self._set_aside, objects = self._set_aside, {}, self._objects
            if parts:
                objects.load({n: part.on_mesh_of(objects.all[n]) for n, part in parts.items()})
            self._notebook.apply()

    def _mark(self, *, ends_step: bool) -> None:
        if not ends_step:
            self._loops += 1
        gradients = self._objects.gradients
        gradients.note_boundary(ends_step=ends_step)
        # While gradients accumulate, the weights are still those of the last mark.
        age = Age(self._generation, self._loops, self.progress.step)
        if self._guard and gradients.are_accumulating:
            self._guard.pass_by(age)
        elif self._guard:
            self._guard.mark(age, self.progress, ends_step=ends_step)

    def _notes(self) -> Notes:
        return self._notebook.read_off(self._unfinished or self.progress)

    def _stage(self) -> contents.Staged:
        state = self.progress, self._notes()
        return contents.stage(*state, self._objects, self._as_built, self.peers)

    def _keep_in_memory(
        self, key: Hashable, boundary: Boundary, found: Recovered, *, is_sharded: bool
    ) -> None:
        GATE.wait()  # For the weights that DDP has broadcast.
        self._boundary, peers = boundary, self.peers
        self._objects.gradients.note_boundary(ends_step=False)
        mirror = Mirror(peers.rank, found.history)
        guard = self._guard = guard_for(boundary, self._objects, peers, mirror, self._notes)
        age = found.age or Age(self._generation, 0, self.progress.step)
        guard.begin(age, self.progress)
        memory.follow(key, memory.Live(self._salvage, self._end))
        if not is_sharded and peers.size > 1:
            guard.connect(peers)

    def _salvage(self) -> memory.Kept:
        guard, boundary, saving, peers = self._guard, self._boundary, self._saving, self.peers
        assert guard is not None
        history = guard.history()
        self._end()
        whole, why_not, passed = None, "", 0
        try:
            passed = guard.passed()
            age, state = boundary.salvage(passed)
            if spoilt := self._as_built.spoilt(state.parts.items()):
                raise NotWhole(f"after {age.step} steps, {spoilt}")
            parts = {
                name: replace(part, layout=self._as_built.layout(name, part, self._objects))
                for name, part in state.parts.items()
            }
            whole = age, replace(state, parts=parts)
        except NotWhole as problem:
            why_not = str(problem)
        except Exception as error:
            why_not = f"rank {peers.rank} could not keep its state ({error})"
        self._notebook.reset_attributes()
        self._others.end()
        return memory.Kept(
            whole,
            why_not,
            self._generation,
            peers.rank,
            peers.size,
            history,
            max(boundary.step_after(passed), self._completed if boundary.is_last(passed) else 0),
            saving.saved if saving else self._saved,
            [weakref.ref(each) for each in boundary.parameters],
            self._as_built,
            boundary.early,
        )

    def _close(self) -> None:
        self._open = False
        self._objects.gradients.close()
        self._stop_following_others()
        if self._guard:
            self._guard.close()
        if self._saving:
            self._saving.close()

    def _end(self) -> None:
        self._ended = True
        self._close()
        if self._guard:
            self._guard.mirror.close()
        if self._saving:
            self._saving.abandon()
        # A Resume that outlives the function must not keep the old groups or copies alive.
        self._saving = self._guard = self._group = self.peers.group = None
        self._set_aside = {}
        self._reader.close()
        del self._boundary
