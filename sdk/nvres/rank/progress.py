"""Tells from another thread where the training thread is, and whether it is getting anywhere."""

import ctypes
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from msgspec.structs import replace

from nvres import device
from nvres.rank import faults, standstill
from nvres.rank.effort import Effort, EffortMeter
from nvres.rank.timing.recorder import Recorder
from nvres.torch_private import flight_recorder, groups
from nvres.torch_private.nccl import GroupProgress
from nvres.wire.hangs import Activity, Departure, Group, Recording
from nvres.wire.locations import Location
from nvres.wire.stacks import waits_for_peers
from nvres.wire.telemetry import DeviceState, GpuReading, PackedGpuReading, Pulse, Stack

_RUNNING_SECONDS = 1.5
"""A thread that has run Python within this time is taken to be running."""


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
        self.has_ended = False
        """The script has. Only `nvres-run` can tell that before the main thread stops."""
        self.exit_line: Location | None = None
        """Where the script called `sys.exit`."""
        self._recorder = recorder
        self._groups: list[Group] = []
        self._began_ns = 0
        """The flight recorder's entries from before this are of an earlier generation."""
        self._meter = EffortMeter(threading.main_thread().native_id or 0)
        self._effort: Effort = "unknown"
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
        self._groups, self._began_ns = [], time.time_ns()
        flight_recorder.forget_transfers()
        self.generation = generation

    def follow_this_thread(self) -> None:
        """The caller is the training thread from now on, as in a forked child or under Ray."""
        self._thread = threading.get_ident()
        self._meter = EffortMeter(threading.get_native_id())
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
            flight_recorder.transfer_count(),
        )
        self._note_groups()
        if timer.is_unchanged(counters):
            self._effort = self._meter.measure(self.frame(), is_starting=recorder.step is None)
        else:
            self._effort = "unknown"
            self._meter.forget()
        timer.sample(now, counters, self._probe.ran(), self._effort)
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
            exiting=self.has_ended or not threading.main_thread().is_alive(),
        )

    def point(self) -> str:
        """Where training stands, which tells a repeated fault from a new one."""
        if (step := self._recorder.step) is not None:
            return f"step {step}"
        return f"collective {sum((groups.collective_counts() or {}).values())}"

    def stack(self, *, with_evidence: bool = False) -> Stack:
        error = standstill.error_of(self._thread)
        if with_evidence and error is not None and faults.is_collective_error(error):
            return self.last_stack(error)
        by_effort: dict[Effort, Activity] = {"polling": "polling", "unknown": "blocked"}
        is_running = self._timer.idle(time.monotonic()) < _RUNNING_SECONDS
        otherwise = "running" if is_running else by_effort.get(self._effort, "running")
        if self._groups and groups.default_group() is None and not self.recovering:
            otherwise = "exiting"
        stack = standstill.of_thread(self._thread, otherwise, with_worker=with_evidence)
        return self._with_evidence(stack, self._recording()) if with_evidence else stack

    def last_stack(self, error: BaseException) -> Stack:
        """For a rank that dies of a collective's error, and whose evidence would die with it."""
        recording = self._recording()
        stack = standstill.of_failure(error)
        if recording and not recording.transfers:
            recording = flight_recorder.with_last_unfinished(recording)
        return self._with_evidence(stack, recording)

    def departure(self) -> Departure | None:
        """What is known of why the rank takes no more steps."""
        steps, ended = self._recorder.loader_ended or (None, None)
        ended = ended if steps == self._recorder.step_count else None
        return Departure(self.exit_line) if self.exit_line and not ended else ended

    def _with_evidence(self, stack: Stack, recording: Recording | None) -> Stack:
        assert stack.standstill
        more = replace(stack.standstill, departure=self.departure(), recording=recording)
        return replace(stack, standstill=more, has_evidence=True)

    def _recording(self) -> Recording | None:
        self._note_groups()
        with device.own_context():
            return flight_recorder.read(self._groups, self._began_ns)

    def _note_groups(self) -> None:
        """Their members are kept, since a script that fails may destroy them before it exits."""
        if (names := set(groups.names_that_can_hang().values())) and names != {
            g.name for g in self._groups
        }:
            self._groups = flight_recorder.current_groups()

    def frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread)


class IdleTimer:
    """Turns periodic samples into the time since anything happened."""

    def __init__(self, now: float) -> None:
        self.began = self._changed_at = self._ran_at = now
        self._counters: object = None

    def is_unchanged(self, counters: object) -> bool:
        return counters == self._counters

    def sample(
        self, now: float, counters: object, ran_bytecode: bool, effort: Effort = "unknown"
    ) -> None:
        if counters != self._counters or effort == "advancing":
            self._counters, self._changed_at = counters, now
        if effort == "working" or (ran_bytecode and effort != "polling"):
            self._ran_at = now

    def still(self, now: float) -> float:
        """The seconds since any counter changed."""
        return max(0.0, now - self._changed_at)

    def idle(self, now: float) -> float:
        """The seconds since any counter changed, or Python code ran that did not only poll."""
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
    frames = traceback.walk_stack(frame) if frame else ()
    return waits_for_peers(each.f_code.co_filename for each, _ in frames)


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
