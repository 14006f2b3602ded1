"""Looks at the training thread's stack while a step is overdue, from another thread."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nvres import device
from nvres.rank.faults import stack_of
from nvres.rank.progress import in_collective
from nvres.rank.symptoms.pauses import Look, Looks, PauseFinder, Place, StepTime
from nvres.rank.timing.backlog import Sample
from nvres.rank.timing.recorder import Recorder
from nvres.wire.locations import Location, own_line
from nvres.wire.stalls import Cause, Stall

_SHORTEST_TICK, _LONGEST_TICK = 0.05, 1.0
_CALM_TICK = 0.125
"""Waking is most of this thread's cost, so it is done less while no step has been long lately."""
_LOOKS_PER_STEP = 16

_COMPUTING = re.compile(r"/torch/(nn|optim|autograd|amp)/|/torchinductor_|^<eval_with_key>")
_COMPILING = re.compile(r"/torch/(_dynamo/convert_frame|_inductor/compile_fx)\.py|/triton/")
_EVALUATING = re.compile(r"_?(run_|do_)?(eval(uat[a-z]+)?|validat(e|ion))(_|$)")
_SAVING = re.compile(r"/torch/(serialization\.py|distributed/checkpoint/)|/safetensors/")
_SAVE_WORDS = re.compile(r"(^|_)(save|checkpoint|ckpt)(_|$)(?!evaluate)")
_LOADER_FILE = "/torch/utils/data/dataloader.py"
_NEW_EPOCH_CALLS = ("__iter__", "_shutdown_workers")


class _Tick(NamedTuple):
    at: float
    step: int
    work: int
    """How many sections of work had ended."""


class StallSampler:
    """For one generation. Call `tick`, and again after `interval` seconds."""

    def __init__(self, recorder: Recorder, cpu_waits: "CpuWaits", now: float) -> None:
        self.interval = _SHORTEST_TICK
        self._recorder, self._cpu_waits = recorder, cpu_waits
        self._finder = PauseFinder()
        self._last = self._read(now)
        self._step_seen_at, self._starved = now, cpu_waits.seconds()

    def add(self, samples: Iterable[Sample]) -> tuple[Stall, ...]:
        """Takes finished steps, and says where the rank pauses."""
        on_gpu = self._recorder.stack.gpu is not None
        self._finder.add(filter(None, (_time_of(sample, on_gpu) for sample in samples)))
        return self._finder.stalls()

    def tick(self, now: float) -> None:
        last, tick = self._last, self._read(now)
        self._last, usual = tick, self._finder.usual or 0
        if tick.step != last.step:
            self._step_seen_at = now
        if tick.step > 0:
            self._look_if_due(last, tick, usual)
        # This comes after the look, since reading a file lets the training thread move on.
        before, self._starved = self._starved, self._cpu_waits.seconds()
        for step in {last.step, tick.step}:
            looks = self._finder.looks_at(step, self.interval)
            looks.seconds += now - last.at
            looks.starved += self._starved - before
        lasted = now - self._step_seen_at
        shortest = _CALM_TICK if self._finder.is_calm and lasted <= usual else _SHORTEST_TICK
        self.interval = min(max(max(usual, lasted) / _LOOKS_PER_STEP, shortest), _LONGEST_TICK)

    def _look_if_due(self, last: _Tick, tick: _Tick, usual: float) -> None:
        looks, seconds = self._finder.looks_at(tick.step, self.interval), tick.at - last.at
        # A call that holds the GIL delays this thread, which then runs straight after that call.
        is_late = seconds - self.interval > _SHORTEST_TICK
        if (tick.step, tick.work) != (last.step, last.work):
            if is_late:
                self._look(looks, tick, seconds - self.interval)
        elif is_late or looks.is_whole or tick.at - self._step_seen_at >= usual:
            self._look(looks, tick, seconds)

    def _look(self, looks: Looks, tick: _Tick, seconds: float) -> None:
        recorder, place = self._recorder, None
        section = recorder.stack.top[0]
        frame = sys._current_frames().get(recorder.stack.thread or 0)
        stack = [] if in_collective(frame) else stack_of(frame)
        del frame  # It would keep the script's tensors alive.
        is_excused = section and (section.kind == "wait" or _EVALUATING.match(section.name))
        if not (is_excused or self._gpu_has_work()):
            place = place_of(stack)
            looks.at_new_epoch |= any(
                each.file.endswith(_LOADER_FILE) and each.function in _NEW_EPOCH_CALLS
                for each in stack
            )
        if ended := recorder.loader_ended:
            looks.at_new_epoch |= ended[0] == tick.step
        looks.add(Look(tick.at, seconds, place, tick.work))

    def _gpu_has_work(self) -> bool:
        """Whatever the CPU does meanwhile holds nothing up."""
        queues = device.collective_progress().values() if self._recorder.stack.gpu else ()
        return any(queue.completed is not None and queue.is_pending for queue in queues)

    def _read(self, now: float) -> _Tick:
        recorder = self._recorder
        work = sum(each.count for each in recorder.stack.sections if each.kind == "work")
        return _Tick(now, recorder.step_count, work)


def place_of(stack: Sequence[Location]) -> Place | None:
    """What a thread with this stack pauses for. None if that is part of training."""
    location = own_line(stack)
    if location is None or any(_COMPILING.search(each.file) for each in stack):
        return None
    cause: Cause = "other"
    if any(_SAVING.search(each.file) for each in stack):
        cause = "save"
    elif any(_EVALUATING.match(each.function) for each in stack):
        return None
    elif any(each.file.endswith(_LOADER_FILE) for each in stack):
        cause = "loader"
    elif _COMPUTING.search(stack[-1].file):
        return None
    elif any(_SAVE_WORDS.search(each.function) for each in stack):
        cause = "save"
    return Place(cause, location, None if stack[-1] == location else stack[-1])


def _time_of(sample: Sample, on_gpu: bool) -> StepTime | None:
    wall = sample.gpu_wall if on_gpu else sample.wall
    sections = sample.gpu_seconds if on_gpu else sample.seconds
    if wall is None or sections is None:
        return None
    waits = sum(seconds for section, seconds in sections.items() if section.kind == "wait")
    return StepTime(sample.index, wall, wall - waits, sample.gc_seconds or 0)


class CpuWaits:
    """The time that the main thread has waited for a CPU. The file stays open, to read it fast."""

    def __init__(self) -> None:
        self._file: int | None = None
        with suppress(OSError):
            self._file = os.open("/proc/self/schedstat", os.O_RDONLY)

    def seconds(self) -> float:
        try:
            return 0.0 if self._file is None else int(os.pread(self._file, 99, 0).split()[1]) / 1e9
        except (OSError, IndexError, ValueError):
            return 0.0

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.close(self._file)
