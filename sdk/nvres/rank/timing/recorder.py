"""Collects the sections' times into steps, which the link's thread takes in batches.

Only one thread's sections count: the training thread's. A step is ended by `nvres.step()`, by a
loop of nvres's own, by a trainer that nvres has recognised, or else by `watch()` after the
optimizer has stepped.
"""

import gc
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, get_args

from msgspec.structs import replace

from nvres import device
from nvres.link.step_numbers import StepNumbers
from nvres.log import warn_once
from nvres.rank.timing.backlog import Backlog, Sample
from nvres.rank.timing.gpu_clock import GpuClock
from nvres.rank.timing.sections import Section, SectionStack
from nvres.wire import limits
from nvres.wire.hangs import Departure
from nvres.wire.telemetry import SectionKind, Timings
from nvres.wire.text import clip

_STEPS_BETWEEN_LOOKS = 16
"""A job that has taken this many without a GPU seldom begins to use one."""
_RANGES_KEPT = 3
_UNTIMED = Section("(untimed)", "work", SectionStack(claim=lambda: False))


class Recorder:
    """`start` is called at the first thing timed, and says whether this process is a rank."""

    def __init__(self, start: Callable[[], bool]) -> None:
        self.sections: dict[str, Section] = {}
        self.stack = SectionStack(self._claim_for_section)
        self.group: str | None = None
        """The name that the script gave to this rank's peers."""
        self.pipeline_stage: str | None = None
        """This rank's part of a pipeline. It names the peers if the script does not."""
        self.stage_layers: int | None = None
        """A checksum that is equal for stages that are made of the same layers."""
        self.prefetches = False
        """A loader with workers has been started."""
        self.trained_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Those of recognised loops, by the id of what the script calls, which may be a wrapper."""
        self.trainer: str | None = None
        """The name of the recognised trainer that ends the steps, while it trains."""
        self.after_each_step: Callable[[Sample], None] | None = None
        """Set only while a profile is wanted. Its time counts towards the next step."""
        self.step_numbers = StepNumbers()
        self.resets = 0
        """How often the steps have been counted from 0, by `reset` or `begin_generation`."""
        self._steps_ever = 0
        self._start = start
        self._gc = GcClock()
        self._backlog = Backlog()
        self._parent_clocks: list[GpuClock | None] = []
        self.step_count = 0
        """How many steps have ended in this generation."""
        self.reset()

    def after_fork(self) -> None:
        # Freeing an event calls CUDA, which a forked child must never do.
        self._parent_clocks.append(self.stack.gpu)
        self.step_numbers.after_fork()
        self.reset()

    def flush(self) -> None:
        """Publish the steps that wait for the GPU, with its times where it has finished them."""
        if gpu := self.stack.gpu:
            if self.stack.thread == threading.get_ident():
                gpu.read()
            gpu.abandon()

    def reset(self) -> None:
        """Forget everything but the sections themselves, even which thread trains."""
        self.stack.thread, self.stack.gpu, self.stack.per_run = None, None, True
        self._gc.stop()
        self._refused = False
        self._cpu_wait: CpuWait | None = None
        self._backlog, self.step_count = Backlog(), 0
        self.begin_generation()

    def begin_generation(self) -> None:
        """Forget open sections and the unfinished step, and count steps from 0."""
        stack = self.stack
        # Events of an aborted generation may never finish.
        gpu, stack.gpu = stack.gpu, None
        if gpu:
            gpu.abandon()
        stack.clear()
        self._backlog, self.step_count = (
            Backlog(stack.sections, self._backlog.unsent(self.step_count)),
            0,
        )
        self.is_autograd_thread: Callable[[], bool] | None = None
        """Set during a backward pass, when autograd's threads act for the training thread."""
        self._last: Sample | None = None
        self._last_numbered: Sample | None = None
        self._watch_ends_steps = True
        self._loss: Any = None
        self._at_step_end: Callable[[int], object] | None = None
        self.loader_ended: tuple[int, Departure] | None = None
        """The last loader that ran out, with the `step_count` at which it did."""
        self.resets += 1
        self._began, self._gc_before = perf_counter(), self._gc.seconds
        self.stepped_explicitly = False
        """The script has called `nvres.step()` in this generation."""
        self.numbered = False
        self.step: int | None = None
        """The job's own number for the last step if `numbered`, and else `step_count`."""
        self.first_step_at: float | None = None
        """When this generation's first step ended, on the monotonic clock."""
        if stack.thread is not None:
            self._claim()

    def section(self, name: str, kind: SectionKind) -> Section:
        """Find or make the section of this name. A name keeps the kind that it first had."""
        if not isinstance(name, str) or not name:
            raise TypeError(f'a section needs a name, as in nvres.section("decode"), not {name!r}')
        if kind not in get_args(SectionKind):
            raise ValueError(f'a section\'s kind is "work", "input" or "wait", not {kind!r}')
        name = clip(name, limits.NAME_CHARS)
        if name not in self.sections and len(self.sections) >= limits.SECTIONS:
            warn_once(
                "sections",
                f"only {limits.SECTIONS} section names are timed, so {name!r} and further new ones "
                "are not; keep step numbers and the like out of names",
            )
            return _UNTIMED
        section = self.sections.get(name) or Section(name, kind, self.stack)
        section = self.sections.setdefault(name, section)
        self.stack.sections = tuple(self.sections.values())[: limits.SECTIONS]
        return section

    def end_step(self, work: float | None, number: int | None, loss: Any) -> None:
        """For `nvres.step()`, which takes over from `watch()` for the rest of the generation."""
        if not (self.on_training_thread() or self._claim()):
            return
        # If watch() has just ended this step, add to its sample and do not end another.
        counted = self._last if self._watch_ends_steps else None
        self.stepped_explicitly, self._watch_ends_steps = True, False
        sample = counted or self._close_step()
        sample.work, sample.number = work, number
        if number is not None:
            self.step, self.numbered = number, True
            if self._last_numbered is None:  # Else `number_step` counts, maybe in other units.
                self.step_numbers.note(number)
        if loss is not None:
            self._read_loss(loss, sample)
        if counted is None:
            self._publish(sample)

    def number_step(self, number: int) -> None:
        """For nvres's own loops. Numbers the step, and ends it unless the script has done so.

        Like `end_step` it takes over from `watch()`, but a busy loop still counts as progress.
        """
        if not (self.on_training_thread() or self._claim()):
            return
        self._watch_ends_steps = False
        if self._last is None or self._last is self._last_numbered:
            sample = self._close_step()
            sample.number = number
            self._publish(sample)
        else:
            sample = self._last
            sample.number = number
        self._last_numbered, self.step, self.numbered = sample, number, True
        self.step_numbers.note(number)

    def end_watched_step(self) -> None:
        """For `watch()`, straight after the optimizer's section has ended."""
        if self.trainer is None and self._may_end_unasked():
            self._publish(self._close_step(is_marked=True))

    def end_trainers_step(self, number: int) -> None:
        """For a recognised trainer. Like `watch()`, it gives way to the script's own steps."""
        if self._may_end_unasked():
            sample = self._close_step()
            sample.number, self.step, self.numbered = number, number, True
            self.step_numbers.note(number)
            self._publish(sample)

    def add_loss(self, share: Any) -> None:
        """One micro-batch's part of this step's loss, as a tensor that is detached."""
        self._loss = share if self._loss is None else self._loss + share

    def _may_end_unasked(self) -> bool:
        return self._watch_ends_steps and (self.on_training_thread() or self._claim())

    def on_training_thread(self) -> bool:
        """Whether the calling thread's sections count. It may become the training thread here."""
        return self.stack.thread == threading.get_ident() or self._claim_for_section()

    def look_for_gpu(self) -> None:
        """Start GPU timing if CUDA is in use. This makes no CUDA call, so any thread may ask."""
        if self.stack.gpu is None and (cuda := device.initialized()):
            self.stack.gpu = GpuClock(cuda)

    @property
    def completions(self) -> int:
        """How many sections and steps have ever ended. It grows while training advances."""
        return self._steps_ever + sum(section.count for section in self.stack.sections)

    @property
    def open_section(self) -> str | None:
        section = self.stack.top[0]
        return section.name if section else None

    def at_step_end(self, callback: Callable[[int], object]) -> None:
        """Has the training thread make this call once, with the `step_count`."""
        self._at_step_end = callback

    @property
    def last_step_seconds(self) -> float:
        return (last.wall or 0.0) if (last := self._last) else 0.0

    def leave_out(self, indices: range) -> None:
        """Keeps these steps of this generation from being scored or searched for stalls."""
        self._backlog.left_out = (*self._backlog.left_out[-_RANGES_KEPT:], indices)

    @property
    def is_disturbed(self) -> bool:
        return any(self.step_count in indices for indices in self._backlog.left_out)

    def unsent_steps(self) -> list[Sample]:
        """The steps that the next `drain` will take. Any thread may ask."""
        return self._backlog.undisturbed(list(self._backlog.steps))

    def drain(self) -> Timings | None:
        """Take the timings that are due. The link's thread calls this while it is connected."""
        backlog, cpu_wait = self._backlog, self._cpu_wait
        if cpu_wait is None:
            return None
        if self.stack.per_run:
            self.look_for_gpu()
            batch = backlog.batch_of_runs(self.stack.sections)
        else:
            batch = backlog.batch_of_steps()
        return batch and replace(
            batch,
            group=self.group or self.pipeline_stage,
            cpu_wait_share=cpu_wait.share(),
            layers=self.stage_layers,
            prefetches=self.prefetches,
        )

    def _claim_for_section(self) -> bool:
        """The thread that ends steps trains. Before any step, the main thread takes precedence."""
        if self._refused:
            return False
        if (is_autograd_thread := self.is_autograd_thread) and is_autograd_thread():
            self.stack.thread = threading.get_ident()
            return True
        is_main = threading.get_ident() == threading.main_thread().ident
        return (self.stack.thread is None or (is_main and self.step_count == 0)) and self._claim()

    def _claim(self) -> bool:
        if self.stack.thread is None:
            self._refused = self._refused or not self._start()
            if self._refused:
                return False
            self._began = perf_counter()
        self._gc.start()
        self._cpu_wait = CpuWait(threading.get_native_id())
        self.stack.clear()
        self.look_for_gpu()
        self.stack.thread = threading.get_ident()
        return True

    def _close_step(self, is_marked: bool = False) -> Sample:
        if self.step_count == 0:  # The script may have begun to use its GPU in this very step.
            self.look_for_gpu()
            is_marked = False
        now, collected, stack = perf_counter(), self._gc.seconds, self.stack
        began, self._began = self._began, now
        before, self._gc_before = self._gc_before, collected
        sample = self._last = Sample(
            self.step_count, stack.end_step(now, is_marked), now - began, collected - before
        )
        if self._loss is not None:
            loss, self._loss = self._loss, None
            self._read_loss(loss, sample)
        if self.step_count == 0:
            stack.per_run = False
            if stack.gpu:
                stack.gpu.when_read(self._note_first_step)
            else:
                self.first_step_at = monotonic()
        self.step_count += 1
        self._steps_ever += 1
        if not self.numbered:
            self.step = self.step_count
        if callback := self._at_step_end:
            self._at_step_end = None
            callback(self.step_count)
        if after_step := self.after_each_step:
            after_step(sample)
        return sample

    def _note_first_step(self, gpu: GpuClock) -> None:
        self.first_step_at = gpu.passed_at()

    def _publish(self, sample: Sample) -> None:
        if gpu := self.stack.gpu:
            gpu.when_read(partial(_publish_with_gpu_times, self._backlog, sample))
            gpu.read()
        else:
            self._backlog.steps.append(sample)
            if sample.index < _STEPS_BETWEEN_LOOKS or sample.index % _STEPS_BETWEEN_LOOKS == 0:
                self.look_for_gpu()

    def _read_loss(self, loss: Any, sample: Sample) -> None:
        try:
            if not isinstance(loss, getattr(sys.modules.get("torch"), "Tensor", ())):
                sample.loss = float(loss)
                return
            if hasattr(loss, "to_local"):
                loss = loss.to_local()
            if loss.numel() != 1:
                raise ValueError
            if loss.is_cpu:
                sample.loss = float(loss.item())
            elif gpu := self.stack.gpu:
                gpu.fetch(loss, partial(setattr, sample, "loss"))
        except Exception:
            warn_once("loss", "step(loss=...) takes a number or a tensor of one; it is left out")


def _publish_with_gpu_times(backlog: Backlog, sample: Sample, gpu: GpuClock) -> None:
    seconds, sample.gpu_wall = gpu.take_all(), gpu.take_step()
    sample.read_at = monotonic()
    is_timed = bool(seconds) or sample.gpu_wall is not None
    # The GPU times of part of a step would look like those of a fast step.
    is_whole = seconds is not None and seconds.keys() >= sample.seconds.keys() and sample.index > 0
    if is_timed and is_whole:
        sample.gpu_seconds = seconds
    backlog.steps.append(sample)


class GcClock:
    """Adds up the time of all garbage collections.

    Its callback is made of built-ins alone. A callback in Python would handle any signal that
    arrived during the collection, and `gc` swallows what a callback raises, Ctrl-C included.
    """

    def __init__(self) -> None:
        began = deque([perf_counter()], maxlen=1)
        self._total = deque([0.0], maxlen=1)
        clock = iter(perf_counter, None)
        pauses = map(operator.sub, clock, iter(partial(operator.getitem, began, 0), None))

        class Phases:
            start = property(partial(next, map(began.append, clock)))
            stop = property(partial(next, map(self._total.append, accumulate(pauses))))

        self._callback = partial(getattr, Phases())

    @property
    def seconds(self) -> float:
        return self._total[0]

    def start(self) -> None:
        if self._callback not in gc.callbacks:
            gc.callbacks.append(self._callback)

    def stop(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)


class CpuWait:
    """Measures how long a thread waits for a CPU, in the kernel's run queue."""

    def __init__(self, native_id: int) -> None:
        self._path = Path(f"/proc/self/task/{native_id}/schedstat")
        self._last: tuple[float, float] | None = None

    def share(self) -> float | None:
        """The share of the time since the last call that was spent waiting."""
        try:
            waited = int(self._path.read_bytes().split()[1]) / 1e9
        except (OSError, IndexError, ValueError):
            return None
        now = perf_counter()
        last, self._last = self._last, (now, waited)
        if last is None or now <= last[0]:
            return None
        return min(1.0, max(0.0, (waited - last[1]) / (now - last[0])))
