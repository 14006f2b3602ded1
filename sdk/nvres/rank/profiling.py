"""Profiles a few of this rank's steps on the collector's order, and hands out the trace.

Orders arrive on the link's thread. Torch's profiler belongs to one thread, so the training thread
starts and stops it, at the ends of steps. Only where that would be too late is it sent a signal.
"""

import signal
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import msgspec

from nvres import device
from nvres.log import log, warn_once
from nvres.rank.faults import summarize
from nvres.rank.interrupt import Interrupt
from nvres.rank.timing.backlog import Sample
from nvres.rank.timing.recorder import Recorder
from nvres.rank.timing.sections import Section
from nvres.torch_private.dynamo import may_have_cuda_graphs, never_compiled
from nvres.wire import limits, profiles
from nvres.wire.background import BackgroundCall
from nvres.wire.profiles import (
    DisturbedSteps,
    ProfileOrder,
    ProfileReport,
    Stage,
    TraceNotes,
    TracePart,
    TraceWanted,
)
from nvres.wire.text import clip, size

if TYPE_CHECKING:
    from nvres.torch_private.profiler import Session

_SIGNAL = signal.SIGRTMIN + 7
_ORDER_SECONDS = 2 * profiles.PATIENCE_SECONDS
"""An order holds for this long, since the collector may be gone and unable to withdraw it."""
_STEP_END_SECONDS = 5.0
"""How long a profiler that is no longer wanted waits for the step's end."""
_GIVE_WAY_SECONDS = 30.0
_GPU_SECONDS, _GPU_STEPS = 3.0, 2
"""The longer of these is how long it waits for the GPU to catch up."""
_BLOCK_BYTES = 1 << 20
_SCRIPT_PROFILES = "stood aside, since the script uses a profiler of its own"


class Profiling:
    """`offer` sends a message that may be lost, and `flush` waits a moment for it to leave."""

    def __init__(
        self,
        recorder: Recorder,
        interrupt: Interrupt,
        offer: Callable[[profiles.FromRank], None],
        flush: Callable[[], None],
    ) -> None:
        self.recorder, self.interrupt, self.offer, self.flush = recorder, interrupt, offer, flush
        self._profile: _Profile | None = None

    def receive(self, message: profiles.ToRank, generation: int) -> None:
        profile = self._profile
        if isinstance(message, DisturbedSteps):
            if message.generation == generation:
                self.recorder.leave_out(_disturbed(message.first, message.steps))
        elif profile and profile.order.id == message.id:
            profile.receive(message)
        elif isinstance(message, ProfileOrder) and message.is_wanted:
            if problem := self._why_not(message, generation):
                self.offer(ProfileReport(message.id, "failed", 0, problem=problem))
                return
            if profile:
                profile.give_up("was asked for another profile")
            profile = self._profile = _Profile(self, message)
            profile.receive(message)

    def check(self) -> None:
        """The link's thread calls this about once a second."""
        if profile := self._profile:
            profile.check()

    def interrupt_with(self, problem: str) -> None:
        """The training thread takes no more steps for now. A trace that is complete stays."""
        if (profile := self._profile) and profile.stage in ("waiting", "recording", "failed"):
            profile.give_up(problem)
            profile.stop_here()

    def after_fork(self) -> None:
        if profile := self._profile:
            self._profile = None
            profile.disown()

    def _why_not(self, order: ProfileOrder, generation: int) -> str | None:
        if order.generation != generation:
            return "is being restarted; try again"
        if "torch" not in sys.modules:
            return "has not loaded torch"
        if self.recorder.step_count == 0:
            return "has ended no step yet; a profile needs nvres.watch() or nvres.step()"
        if self._profile and self._profile.is_on:
            return "has yet to stop its last profile; try again"
        return None


class _Profile:
    """One profile. Once `problem` is set, it only cleans up."""

    def __init__(self, owner: Profiling, order: ProfileOrder) -> None:
        from nvres.torch_private import profiler  # It imports torch.

        self.order, self._owner, self._recorder = order, owner, owner.recorder
        self._torch = profiler
        self._stage: Stage = "waiting"
        self._problem = ""
        self._ordered_at = self._failed_at = time.monotonic()
        self._session: Session | None = None
        self._thread: int | None = None
        """The session's thread, from before it is made until it has ended."""
        self._is_busy = self._is_superseded = self._takes_signal = False
        self._is_whole = True
        self._warm_up: Sample | None = None
        self._boundaries: list[int] = []
        self._sections: list[tuple[int, Section | None]] = []
        self._trace = b""
        self._unwatch: Callable[[], None] = lambda: None
        with self._failing():
            self._unwatch = profiler.watch_script(self._give_way)
            self._recorder.after_each_step = self._after_step

    @property
    def stage(self) -> Stage:
        return "failed" if self._problem else self._stage

    @property
    def is_on(self) -> bool:
        return self._thread is not None

    # For any thread.

    def give_up(self, problem: str) -> None:
        if not self._problem:
            self._problem, self._failed_at = clip(problem, limits.LINE_CHARS), time.monotonic()
            self._report()
        self._trace = b""
        if not self.is_on:
            self._detach()

    def _detach(self) -> None:
        self._unwatch()
        if self._recorder.after_each_step == self._after_step:
            self._recorder.after_each_step = None

    def _report(self, clocks: tuple[float, float] | None = None) -> None:
        recorder, stage = self._recorder, self.stage
        report = ProfileReport(
            id=self.order.id,
            stage=stage,
            step_count=recorder.step_count,
            step_seconds=recorder.last_step_seconds,
            recorded=max(len(self._boundaries) - 1, 0),
            size=len(self._trace),
            problem=self._problem,
            is_busy=self._is_busy,
            clocks=clocks,
        )
        self._owner.offer(report)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """No error of the profiler's reaches the script."""
        try:
            yield
        except Exception as error:
            log.debug("profiling failed", exc_info=True)
            self.give_up(f"could not be profiled: {summarize(error)}")

    def _give_way(self) -> None:
        """Torch has one profiler for a process, and a second one crashes unless ours has ended."""
        self.give_up(_SCRIPT_PROFILES)
        self.stop_here()
        deadline = time.monotonic() + _GIVE_WAY_SECONDS
        while self._thread not in (None, threading.get_ident()) and time.monotonic() < deadline:
            self._signal()
            time.sleep(0.05)
        if self.is_on and not self._is_superseded:
            self._is_superseded = True
            warn_once("profile", "`nvres profile` could not stop before the script's own profiler")

    def _signal(self) -> None:
        if self._takes_signal and (thread := self._thread) and not self._is_busy:
            signal.pthread_kill(thread, _SIGNAL)

    # For the link's thread.

    def receive(self, message: ProfileOrder | TraceWanted) -> None:
        self._ordered_at = time.monotonic()
        if isinstance(message, TraceWanted):
            data = self._trace[message.offset : message.offset + profiles.PART_BYTES]
            self._owner.offer(TracePart(message.id, message.offset, data))
        elif message.is_wanted:
            self.order = message
            self._report((message.sent, time.time()))
        else:
            self.give_up("was told to stop")

    def check(self) -> None:
        if not self._problem and time.monotonic() - self._ordered_at >= _ORDER_SECONDS:
            self.give_up(f"heard nothing of the profile for {_ORDER_SECONDS:g} s")
        if self._problem and time.monotonic() - self._failed_at >= _STEP_END_SECONDS:
            self._signal()

    # For the training thread.

    def _after_step(self, ended: Sample) -> None:
        first, ended_at = self.order.first, time.time_ns()
        with self._failing():
            if self._problem or first is None or ended.index + 2 < first:
                pass
            elif self._thread not in (None, threading.get_ident()):
                self.give_up("ends its steps on several threads")
            elif not self._can_switch():
                self.give_up("ends its steps inside a backward pass or a CUDA graph's capture")
            elif self._session is None:
                self._prepare(ended.index + 2)
            elif self._warm_up is None:
                self._start(self._session, ended)
            else:
                self._boundaries.append(ended_at)
                if len(self._boundaries) > self.order.steps:
                    self._finish(self._session, self._warm_up)
        if self._problem:
            self.stop_here()

    def _can_switch(self) -> bool:
        gpu = device.initialized()
        return self._torch.can_switch_here() and not (gpu and gpu.is_current_stream_capturing())

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """The collector must hear of this before the GIL is taken, and no restart may cut it."""
        with self._owner.interrupt.held():
            self._is_busy = True
            try:
                self._report()
                self._owner.flush()
                yield
            finally:
                self._is_busy = False
                self._report()

    def _prepare(self, first: int) -> None:
        self._recorder.leave_out(_disturbed(first, self.order.steps))
        with self._busy():
            # From here on, a profiler that the script starts on another thread waits for this one.
            self._thread = threading.get_ident()
            try:
                if self._torch.is_script_profiling():
                    self.give_up(_SCRIPT_PROFILES)
                if not self._problem:
                    self._listen_for_signal()
                    has_graphs = may_have_cuda_graphs() or device.has_graphs()
                    self._session = self._torch.Session(on_gpu=_uses_cuda(), has_graphs=has_graphs)
            finally:
                if self._session is None:
                    self._end_session()

    def _listen_for_signal(self) -> None:
        """The handler stays for good, since a signal that came after it would end the process."""
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(_SIGNAL)
            if handler == signal.SIG_DFL or isinstance(getattr(handler, "__self__", 0), _Profile):
                signal.signal(_SIGNAL, self._on_signal)
                self._takes_signal = True

    @never_compiled(nor_callees=True)
    def _on_signal(self, number: int, frame: object) -> None:
        if self._problem:
            self.stop_here()

    def _await_gpu(self) -> None:
        """Only for the current stream, and not for ever.

        A script may keep a receive posted across steps, which ends only once this thread goes on.
        """
        steps = _GPU_STEPS * self._recorder.last_step_seconds
        deadline = time.monotonic() + max(_GPU_SECONDS, steps)
        if not device.wait_unless(lambda: bool(self._problem) or time.monotonic() >= deadline):
            self._is_whole = False

    def _note_section(self, section: Section | None) -> None:
        self._sections.append((time.time_ns(), section))

    def _start(self, session: "Session", warm_up: Sample) -> None:
        self._await_gpu()  # Or the trace would begin with kernels of earlier steps.
        with self._busy():
            if self._problem:
                return
            session.start()
            self._recorder.stack.on_change = self._note_section
        self._warm_up, self._stage = warm_up, "recording"
        self._boundaries.append(time.time_ns())
        self._sections.append((self._boundaries[0], self._recorder.stack.top[0]))

    def _finish(self, session: "Session", warm_up: Sample) -> None:
        self._await_gpu()
        with self._busy(), tempfile.TemporaryDirectory(prefix="nvres-") as folder:
            if self._problem:
                return
            self._stage = "saving"
            path = Path(folder, "trace.json")
            try:
                session.stop()(str(path))
            finally:
                self._end_session()
            if (length := path.stat().st_size) > profiles.MOST_TRACE_BYTES:
                most = size(profiles.MOST_TRACE_BYTES)
                self.give_up(f"made a trace of {size(length)}, above {most}; ask for fewer --steps")
                return
            BackgroundCall(partial(self._compress, path.open("rb"), warm_up), "profile")

    def stop_here(self) -> None:
        """Ends the profiler without a trace, if this is its thread and a moment when it can."""
        if self._thread != threading.get_ident() or self._is_busy:
            return
        with self._failing():
            if (session := self._session) and self._can_switch():
                with self._busy():
                    try:
                        if self._session and self._is_superseded:
                            session.mute()
                        elif self._session:
                            session.stop()
                    finally:
                        self._end_session()

    def _end_session(self) -> None:
        self._recorder.stack.on_change = None
        self._session = self._thread = None
        self._detach()

    def disown(self) -> None:
        """In a forked child, such as a loader's worker, which would else record for ever."""
        with suppress(Exception):
            if self._session:
                self._session.mute()
        self._end_session()

    # For a thread of its own. Unlike the export, zlib works without the GIL.

    def _compress(self, file: IO[bytes], warm_up: Sample) -> None:
        with self._failing(), file:
            packer = zlib.compressobj(level=3)
            parts = [
                packer.compress(block) for block in iter(partial(file.read, _BLOCK_BYTES), b"")
            ]
            sections, self._sections = self._sections, []
            notes = TraceNotes(
                first=warm_up.index + 1,
                after_step=warm_up.index + 1 if warm_up.number is None else warm_up.number,
                boundaries=tuple(self._boundaries),
                sections=tuple((at, (s.name, s.kind) if s else None) for at, s in sections),
                on_gpu=_uses_cuda(),
                is_whole=self._is_whole,
            )
            parts += [packer.compress(b"\0" + msgspec.json.encode(notes)), packer.flush()]
            if not self._problem:
                self._trace, self._stage = b"".join(parts), "done"


def _disturbed(first: int, steps: int) -> range:
    """From the warm-up to the export, and one more at each end for ranks that lag or lead."""
    return range(first - 2, first + steps + 2)


def _uses_cuda() -> bool:
    return device.initialized() is not None and device.accelerator_type() == "cuda"
