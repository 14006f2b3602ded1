"""What the training thread is doing, as the link's thread reads it for each pulse."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from nvres import device
from nvres.rank.progress import BytecodeProbe, Progress, frame_of, in_collective, stack_text
from nvres.rank.step_numbers import StepNumbers
from nvres.torch_private import groups
from nvres.torch_private.nccl import Progress as GroupProgress
from nvres.wire import limits
from nvres.wire.telemetry import DeviceState, GpuReading, Pulse, Stack, Timings
from nvres.wire.text import clip


class TimingSource(Protocol):
    """The recorder of sections and steps. Only `begin_generation` runs on the training thread."""

    @property
    def marks(self) -> int:
        """0 until a section or step has ended, and different after each further one."""

    @property
    def stepped_explicitly(self) -> bool:
        """`nvres.step()` was called in this generation, and not just by `watch()`."""

    @property
    def step(self) -> int | None:
        """The job's own number of the last step, else this generation's count; None before any."""

    @property
    def numbered(self) -> bool:
        """`step` is the job's own number."""

    @property
    def open_section(self) -> str | None: ...

    @property
    def first_step_at(self) -> float | None:
        """On the monotonic clock, when this generation's first step ended."""

    def drain(self) -> Timings | None:
        """What is due. Not called while there is no collector, so the buffer must be bounded."""

    def begin_generation(self) -> None:
        """Forget open sections and the unfinished step, and count steps from 0."""


class Activity:
    def __init__(self) -> None:
        self.timings: TimingSource | None = None
        self.numbers = StepNumbers()
        self.generation = 0
        self.pings = 0
        self.protections = 0
        self.copied = 0
        self.atomic = False
        self.checkpointed = False
        self.recovering = False
        self.gpu: GpuReading | None = None
        self._thread = threading.main_thread().ident or 0
        self._marks_at_start = 0
        self._probe = BytecodeProbe()
        self._began = time.monotonic()
        self._progress = Progress(self._began)

    def begin_generation(self, generation: int) -> None:
        if self.timings:
            self.timings.begin_generation()
        self.numbers.begin_generation(generation)
        self._marks_at_start = self._marks()
        self.pings = self.protections = 0
        self.atomic = self.checkpointed = self.recovering = False
        self._began = time.monotonic()
        self._progress = Progress(self._began)
        self.generation = generation

    def note_checkpoint(self) -> None:
        """Where steps count from the restart, only a save shows that training moves on."""
        source = self.timings
        trained = self.pings > 0 or (source is not None and source.step is not None)
        self.checkpointed |= trained and not (source and source.numbered)

    @contextmanager
    def waiting_for(self, thread: threading.Thread) -> Iterator[None]:
        """Meanwhile that thread's stack says where this rank is, and whether it waits for peers."""
        own, self._thread = self._thread, thread.ident or 0
        try:
            yield
        finally:
            self._thread = own

    def after_fork(self) -> None:
        self._thread = threading.get_ident()
        self.numbers.after_fork()
        self._began = time.monotonic()
        self._progress = Progress(self._began)

    def pulse(self, *, with_timings: bool = True) -> Pulse:
        generation, now, source = self.generation, time.monotonic(), self.timings
        issued, on_device = groups.collective_counts(), device.collective_progress()
        state = _state_of(list(on_device.values()))
        marks = (self._marks(), self.pings, issued, on_device, self.protections, self.copied)
        self._progress.sample(now, marks, self._probe.ran())
        strict = self.pings > 0 or bool(source and source.stepped_explicitly)
        first_step_at = source.first_step_at if source else None
        return Pulse(
            generation=generation,
            step=source.step if source else None,
            section=source.open_section if source else None,
            collectives=issued and _started(issued, on_device),
            still=self._progress.still(now),
            idle=self._progress.idle(now, strict),
            under_way=self.pings > 0 or self._marks() != self._marks_at_start,
            in_collective=state == "waiting"
            or (state != "working" and in_collective(frame_of(self._thread))),
            protected=self.protections > 0,
            atomic=self.atomic,
            recovering=self.recovering,
            first_step=None if first_step_at is None else max(0.0, first_step_at - self._began),
            timings=source.drain() if source and with_timings else None,
            gpu=self.gpu,
            device=state,
            copied=self.copied,
            steps=self.numbers.read(),
        )

    def point(self) -> str:
        """Where training stands, for telling a repeated fault from a new one."""
        step = self.timings.step if self.timings else None
        if step is not None:
            return f"step {step}"
        return f"collective {sum((groups.collective_counts() or {}).values())}"

    def stack(self) -> Stack:
        return Stack(clip(stack_text(frame_of(self._thread)), limits.TEXT_CHARS))

    def _marks(self) -> int:
        return self.timings.marks if self.timings else 0


def _state_of(progress: list[GroupProgress]) -> DeviceState | None:
    if not progress:
        return None
    if any(group.may_wait for group in progress):
        return "waiting"
    return "working" if any(group.is_pending for group in progress) else "idle"


def _started(issued: dict[str, int], on_device: dict[str, GroupProgress]) -> dict[str, int]:
    """What a CPU has queued says nothing of who holds a GPU's collective up."""
    counts = {
        name: on_device[name].started if name in on_device else n for name, n in issued.items()
    }
    return {name: count for name, count in counts.items() if count is not None}
