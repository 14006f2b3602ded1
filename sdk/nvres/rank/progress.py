"""Tells from another thread where the training thread is, and whether it is getting anywhere."""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from nvres import device
from nvres.rank.faults import format_stack
from nvres.rank.timing.recorder import Recorder
from nvres.torch_private import groups
from nvres.torch_private.nccl import GroupProgress
from nvres.wire.hangs import Departure
from nvres.wire.telemetry import DeviceState, GpuReading, PackedGpuReading, Pulse, Stack

_COLLECTIVE_PATHS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/graph.py",
    "/nvres/torch_private/group_restart.py",
    "/nvres/torch_private/gloo_setup.py",
    "/nvres/training/peers.py",
    "/nvres/training/memory/backups.py",
)
"""A thread that stands still in one of these files is waiting for other ranks."""
_THREAD_WAIT_PATHS = ("/threading.py", "/nvres/wire/background.py")
"""These files only wait for another thread, so their caller says what the wait is for."""


class Progress:
    """The training thread writes the public fields, and the link's thread reads them in `pulse`."""

    def __init__(self, recorder: Recorder) -> None:
        self.generation = 0
        self.pings = 0
        """The calls of `CallWrapper.ping()` in this generation."""
        self.protections = 0
        """How many open blocks have turned hang detection off."""
        self.copied = 0
        """The bytes of state saved or restored so far. While this grows, the rank is not hung."""
        self.atomic = False
        self.checkpointed = False
        self.recovering = False
        self.gpu: GpuReading | None = None
        self._recorder = recorder
        self._thread = threading.main_thread().ident or 0
        self._completions_at_start = 0
        self._probe = BytecodeProbe()
        self._timer = IdleTimer(time.monotonic())

    def begin_generation(self, generation: int) -> None:
        self._recorder.begin_generation()
        self._recorder.step_numbers.begin_generation(generation)
        self._completions_at_start = self._recorder.completions
        self.pings = self.protections = 0
        self.atomic = self.checkpointed = self.recovering = False
        self._timer = IdleTimer(time.monotonic())
        self.generation = generation

    def after_fork(self) -> None:
        self._thread = threading.get_ident()
        self._timer = IdleTimer(time.monotonic())

    def note_checkpoint(self) -> None:
        """If steps count from 0 after each restart, only a save shows that training advances."""
        has_trained = self.pings > 0 or self._recorder.step is not None
        self.checkpointed |= has_trained and not self._recorder.numbered

    @contextmanager
    def waiting_for(self, thread: threading.Thread) -> Iterator[None]:
        """Inside this block, report that thread's stack in place of the training thread's."""
        own, self._thread = self._thread, thread.ident or 0
        try:
            yield
        finally:
            self._thread = own

    def pulse(self, *, with_timings: bool = True) -> Pulse:
        generation, timer, recorder = self.generation, self._timer, self._recorder
        now = time.monotonic()
        issued, on_device = groups.collective_counts(), device.collective_progress()
        state = _device_state(list(on_device.values()))
        counters = (
            recorder.completions,
            self.pings,
            issued,
            on_device,
            self.protections,
            self.copied,
        )
        timer.sample(now, counters, self._probe.ran())
        # A script that reports its own progress is idle when it stops, even in a busy loop.
        strict = self.pings > 0 or recorder.stepped_explicitly
        first_step_at = recorder.first_step_at
        return Pulse(
            generation=generation,
            step=recorder.step,
            section=recorder.open_section,
            collectives=issued and _started_collectives(issued, on_device),
            still=timer.still(now),
            idle=timer.still(now) if strict else timer.idle(now),
            under_way=self.pings > 0 or recorder.completions != self._completions_at_start,
            in_collective=state == "waiting"
            or (state != "working" and in_collective(self.frame())),
            protected=self.protections > 0,
            atomic=self.atomic,
            recovering=self.recovering,
            first_step=None if first_step_at is None else max(0.0, first_step_at - timer.began),
            timings=recorder.drain() if with_timings else None,
            gpu=PackedGpuReading.of(self.gpu) if self.gpu else None,
            device=state,
            copied=self.copied,
            steps=recorder.step_numbers.read(),
        )

    def point(self) -> str:
        """Where training stands, which tells a repeated fault from a new one."""
        if (step := self._recorder.step) is not None:
            return f"step {step}"
        return f"collective {sum((groups.collective_counts() or {}).values())}"

    def stack(self, *, with_evidence: bool = False) -> Stack:
        return Stack(format_stack(self.frame()))

    def last_stack(self, error: BaseException) -> Stack:
        return self.stack()

    def departure(self) -> Departure | None:
        return None

    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread)


class IdleTimer:
    """Turns periodic samples into the time since anything happened."""

    def __init__(self, now: float) -> None:
        self.began = self._changed_at = self._ran_at = now
        self._counters: object = None

    def sample(self, now: float, counters: object, ran_bytecode: bool) -> None:
        if counters != self._counters:
            self._counters, self._changed_at = counters, now
        if ran_bytecode:
            self._ran_at = now

    def still(self, now: float) -> float:
        """The seconds since any counter changed."""
        return max(0.0, now - self._changed_at)

    def idle(self, now: float) -> float:
        """The seconds since any counter changed or any Python code ran."""
        return max(0.0, now - max(self._changed_at, self._ran_at))


class BytecodeProbe:
    """Asks the main thread to post a semaphore, which it does only between bytecodes.

    The pending call is plain C, so it can neither raise nor swallow an interrupt.
    """

    def __init__(self) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.calloc.restype = ctypes.c_void_p
        # This is never freed, since the call may still be pending when the interpreter exits.
        self._semaphore = ctypes.c_void_p(self._libc.calloc(1, 64))
        self._libc.sem_init(self._semaphore, 0, 1)

    def ran(self) -> bool:
        """Whether the main thread has run any bytecode since this last returned True."""
        if self._libc.sem_trywait(self._semaphore) != 0:
            return False
        if ctypes.pythonapi.Py_AddPendingCall(self._libc.sem_post, self._semaphore) != 0:
            self._libc.sem_post(self._semaphore)
        return True


def in_collective(frame: FrameType | None) -> bool:
    """Whether a thread with this innermost frame is waiting for other ranks."""
    while frame and frame.f_code.co_filename.endswith(_THREAD_WAIT_PATHS):
        frame = frame.f_back
    path = frame.f_code.co_filename if frame else ""
    is_disk = "/torch/distributed/checkpoint/" in path
    return not is_disk and any(part in path for part in _COLLECTIVE_PATHS)


def _device_state(progress: list[GroupProgress]) -> DeviceState | None:
    if not progress:
        return None
    if any(group.may_wait for group in progress):
        return "waiting"
    return "working" if any(group.is_pending for group in progress) else "idle"


def _started_collectives(
    issued: dict[str, int], on_device: dict[str, GroupProgress]
) -> dict[str, int]:
    """Prefer the GPU's counts: what a CPU has queued does not show who holds a collective up."""
    counts = {
        name: on_device[name].started if name in on_device else n for name, n in issued.items()
    }
    return {name: count for name, count in counts.items() if count is not None}
