"""Turns sections into steps, and answers the link's questions about them."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic, perf_counter
from typing import Any, get_args

from msgspec.structs import replace

from nvres import device
from nvres.log import warn_once
from nvres.rank.step_numbers import StepNumbers
from nvres.rank.timing.backlog import Backlog, Sample
from nvres.rank.timing.cuda import GpuClock
from nvres.rank.timing.pauses import CpuWait, GcClock
from nvres.rank.timing.sections import Ledger, Section
from nvres.wire import limits
from nvres.wire.telemetry import SectionKind, Timings
from nvres.wire.text import clip

_UNTIMED = Section("(untimed)", "work", Ledger(claim=lambda: False))


class Recorder:
    """`start` is called at the first thing timed, and says whether this process is a rank."""

    def __init__(self, start: Callable[[], bool]) -> None:
        self.sections: dict[str, Section] = {}
        self.ledger = Ledger(self._claim_for_section)
        self.group: str | None = None
        self.stage: str | None = None
        """The group that the device mesh implies."""
        self.step_numbers = StepNumbers()
        self.generations = self._steps_ever = 0
        self._start = start
        self._gc = GcClock()
        self._backlog = Backlog()
        self._parent_clocks: list[GpuClock | None] = []
        self.count = 0
        """The steps of this generation."""
        self.forget_thread()

    def after_fork(self) -> None:
        # Freeing an event calls CUDA, which a forked child must never do.
        self._parent_clocks.append(self.ledger.gpu)
        self.step_numbers.after_fork()
        self.forget_thread()

    def flush(self) -> None:
        """Publish the steps that wait for the GPU, with its times where it has finished them."""
        if gpu := self.ledger.gpu:
            if self.ledger.thread == threading.get_ident():
                gpu.read()
            gpu.abandon()

    def forget_thread(self) -> None:
        """Be as new, but for the sections' names."""
        self.ledger.thread, self.ledger.gpu, self.ledger.per_run = None, None, True
        self._gc.stop()
        self._refused = False
        self._cpu_wait: CpuWait | None = None
        self._backlog, self.count = Backlog(), 0
        self.begin_generation()

    def begin_generation(self) -> None:
        ledger = self.ledger
        # Events of an aborted generation may never finish.
        gpu, ledger.gpu = ledger.gpu, None
        if gpu:
            gpu.abandon()
        ledger.clear()
        self._backlog, self.count = Backlog(ledger.sections, self._backlog.unsent(self.count)), 0
        self.acts_for_thread: Callable[[], bool] | None = None
        """Set while the training thread waits for autograd's threads: whether this is one."""
        self._last: Sample | None = None
        self._last_numbered: Sample | None = None
        self._watch_leads = True
        self.generations += 1
        self._began, self._gc_before = perf_counter(), self._gc.seconds
        self.stepped_explicitly = self.numbered = False
        self.step: int | None = None
        self.first_step_at: float | None = None
        if ledger.thread is not None:
            self._claim()

    def section(self, name: str, kind: SectionKind) -> Section:
        """A name keeps the kind that it first had."""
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
        section = self.sections.get(name) or Section(name, kind, self.ledger)
        section = self.sections.setdefault(name, section)
        self.ledger.sections = tuple(self.sections.values())[: limits.SECTIONS]
        return section

    def end_step(self, work: float | None, number: int | None, loss: Any) -> None:
        """For `nvres.step()`, which takes over from `watch()` for the rest of the generation."""
        if not (self.claims_thread() or self._claim()):
            return
        counted = self._last if self._watch_leads else None
        self.stepped_explicitly, self._watch_leads = True, False
        sample = counted or self._close_step()
        sample.work, sample.number = work, number
        if number is not None:
            self.step, self.numbered = number, True
            if self._last_numbered is None:  # A loop of ours may count in other units.
                self.step_numbers.note(number)
        if loss is not None:
            self._read_loss(loss, sample)
        if counted is None:
            self._publish(sample)

    def number_step(self, number: int) -> None:
        """For a loop of ours, at each boundary. Ends the step unless the script has done so.

        Like `end_step` it takes over from `watch()`, but it arms no stricter test for hangs.
        """
        if not (self.claims_thread() or self._claim()):
            return
        self._watch_leads = False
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
        """Straight after the optimizer's section."""
        if self._watch_leads and (self.claims_thread() or self._claim()):
            self._publish(self._close_step(is_marked=True))

    def claims_thread(self) -> bool:
        """Whether the calling thread's sections count."""
        return self.ledger.thread == threading.get_ident() or self._claim_for_section()

    def look_for_gpu(self) -> None:
        """From any thread: it makes no CUDA call."""
        if self.ledger.gpu is None and (cuda := device.initialized()):
            self.ledger.gpu = GpuClock(cuda)

    @property
    def marks(self) -> int:
        return self._steps_ever + sum(section.count for section in self.ledger.sections)

    @property
    def open_section(self) -> str | None:
        section = self.ledger.top[0]
        return section.name if section else None

    def drain(self) -> Timings | None:
        backlog, cpu_wait = self._backlog, self._cpu_wait
        if cpu_wait is None:
            return None
        if self.ledger.per_run:
            self.look_for_gpu()
            batch = backlog.batch_of_runs(self.ledger.sections)
        else:
            batch = backlog.batch_of_steps()
        return batch and replace(
            batch, group=self.group or self.stage, cpu_wait_share=cpu_wait.share()
        )

    def _claim_for_section(self) -> bool:
        """The thread that steps is the training thread. Until one does, the main thread leads."""
        if self._refused:
            return False
        if (acts_for_thread := self.acts_for_thread) and acts_for_thread():
            self.ledger.thread = threading.get_ident()
            return True
        is_main = threading.get_ident() == threading.main_thread().ident
        return (self.ledger.thread is None or (is_main and self.count == 0)) and self._claim()

    def _claim(self) -> bool:
        if self.ledger.thread is None:
            self._refused = self._refused or not self._start()
            if self._refused:
                return False
            self._began = perf_counter()
        self._gc.start()
        self._cpu_wait = CpuWait(threading.get_native_id())
        self.ledger.clear()
        self.look_for_gpu()
        self.ledger.thread = threading.get_ident()
        return True

    def _close_step(self, is_marked: bool = False) -> Sample:
        if self.count == 0:  # The script may have begun to use its GPU in this very step.
            self.look_for_gpu()
            is_marked = False
        now, collected, ledger = perf_counter(), self._gc.seconds, self.ledger
        began, self._began = self._began, now
        before, self._gc_before = self._gc_before, collected
        sample = self._last = Sample(
            self.count, ledger.settle(now, is_marked), now - began, collected - before
        )
        if self.count == 0:
            ledger.per_run = False
            if ledger.gpu:
                ledger.gpu.then(self._note_first_step)
            else:
                self.first_step_at = monotonic()
        self.count += 1
        self._steps_ever += 1
        if not self.numbered:
            self.step = self.count
        return sample

    def _note_first_step(self, gpu: GpuClock) -> None:
        self.first_step_at = gpu.passed_at()

    def _publish(self, sample: Sample) -> None:
        if gpu := self.ledger.gpu:
            gpu.then(partial(_publish_with_gpu_times, self._backlog, sample))
            gpu.read()
        else:
            self._backlog.steps.append(sample)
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
            elif gpu := self.ledger.gpu:
                gpu.fetch(loss, partial(setattr, sample, "loss"))
        except Exception:
            warn_once("loss", "step(loss=...) takes a number or a tensor of one; it is left out")


def _publish_with_gpu_times(backlog: Backlog, sample: Sample, gpu: GpuClock) -> None:
    seconds, sample.gpu_wall = gpu.take_all(), gpu.take_step()
    sample.read_at = monotonic()
    is_timed = bool(seconds) or sample.gpu_wall is not None
    # A part of a step would pass for a fast step.
    is_whole = seconds is not None and seconds.keys() >= sample.seconds.keys() and sample.index > 0
    if is_timed and is_whole:
        sample.gpu_seconds = seconds
    backlog.steps.append(sample)
