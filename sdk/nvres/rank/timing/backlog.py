"""Buffers finished steps, and packs them into batches for the collector.

The training thread appends and the link's thread takes, so no lock is needed.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from time import monotonic
from typing import TypeVar

from msgspec import Struct

from nvres.rank.timing.gpu_clock import Timed
from nvres.rank.timing.sections import Section, SectionRun
from nvres.wire import limits
from nvres.wire.telemetry import Step, Timings

STEPS_KEPT = 1024
_RUNS_BEFORE_SENDING = 3
"""With fewer runs, the sections may well belong to a first step that has yet to end."""
_T = TypeVar("_T")


class Sample(Struct):
    """One step. In a script that marks no steps, the run of each section with this index."""

    index: int
    seconds: dict[Section, float]
    wall: float | None = None
    gc_seconds: float | None = None
    number: int | None = None
    work: float | None = None
    loss: float | None = None
    gpu_seconds: dict[Timed, float] | None = None
    gpu_wall: float | None = None
    read_at: float | None = None
    """When the GPU was seen to have finished it."""


class Backlog:
    """Holds one generation's samples. Those that do not fit are dropped, and counted."""

    def __init__(self, sections: Iterable[Section] = (), dropped: int = 0) -> None:
        self.steps: deque[Sample] = deque(maxlen=STEPS_KEPT)
        self.left_out: tuple[range, ...] = ()
        """Steps that a profiler disturbs. They count as dropped."""
        self._dropped = dropped
        self._next_step = 0
        self._runs_before = {section: section.count for section in sections}
        self._next_run: dict[Section, int] = {}

    def unsent(self, steps: int) -> int:
        """How many of the first `steps` steps were neither sent nor reported as dropped."""
        return self._dropped + max(0, steps - self._next_step)

    def undisturbed(self, steps: list[Sample]) -> list[Sample]:
        for indices in self.left_out:
            steps = [step for step in steps if step.index not in indices]
        return steps

    def batch_of_steps(self) -> Timings | None:
        if not (steps := _take(self.steps)):
            return None
        stride = _stride([step.index for step in steps])
        kept = [step for step in self.undisturbed(steps) if step.index % stride == 0]
        due, self._next_step = steps[-1].index + 1 - self._next_step, steps[-1].index + 1
        if not kept:
            self._dropped += max(0, due)
            return None
        return self._batch(kept, due - len(kept))

    def batch_of_runs(self, sections: tuple[Section, ...]) -> Timings | None:
        before = self._runs_before
        if all(each.count - before.get(each, 0) < _RUNS_BEFORE_SENDING for each in sections):
            return None
        taken = {section: runs for section in sections if (runs := self._take_runs(section))}
        # A rare section keeps all its runs, however busy the others are.
        room = limits.STEPS_PER_BATCH
        samples: dict[int, Sample] = {}
        dropped = 0
        for place, section in enumerate(sorted(taken, key=lambda section: len(taken[section]))):
            runs = taken[section]
            share = (room - len(samples)) // (len(taken) - place)
            stride = _stride([run[0] for run in runs], share, free=samples)
            kept = [run for run in runs if run[0] % stride == 0]
            for index, seconds, gpu_seconds in kept:
                sample = samples.setdefault(index, Sample(index, {}))
                sample.seconds[section] = seconds
                if gpu_seconds is not None:
                    sample.gpu_seconds = (sample.gpu_seconds or {}) | {section: gpu_seconds}
            end = runs[-1][0] + 1
            dropped = max(dropped, end - self._next_run.get(section, 0) - len(kept))
            self._next_run[section] = end
        return self._batch([samples[n] for n in sorted(samples)], dropped) if samples else None

    def _take_runs(self, section: Section) -> list[SectionRun]:
        before = self._runs_before.get(section, 0)
        return [(n - before, cpu, gpu) for n, cpu, gpu in _take(section.runs) if n >= before]

    def _batch(self, samples: list[Sample], dropped: int) -> Timings:
        sections = list({section: None for sample in samples for section in sample.seconds})
        steps = tuple(
            Step(
                index=sample.index,
                seconds=tuple(map(sample.seconds.get, sections)),
                wall=sample.wall,
                number=sample.number,
                work=sample.work,
                loss=sample.loss,
                gpu_seconds=_in_order(sample.gpu_seconds, sections),
                gc_seconds=sample.gc_seconds,
                gpu_wall=sample.gpu_wall,
            )
            for sample in samples
        )
        dropped, self._dropped = max(0, dropped) + self._dropped, 0
        names = tuple((section.name, section.kind) for section in sections)
        read_at = samples[-1].read_at if samples else None
        age = 0.0 if read_at is None else monotonic() - read_at
        return Timings(names, steps, dropped=dropped, age=age)


def _in_order(
    seconds: dict[Timed, float] | None, sections: list[Section]
) -> tuple[float | None, ...] | None:
    return None if seconds is None else tuple(map(seconds.get, sections))


def _take(items: deque[_T]) -> list[_T]:
    return [items.popleft() for _ in range(len(items))]


def _stride(
    indices: Iterable[int],
    room: int = limits.STEPS_PER_BATCH,
    free: Mapping[int, object] | tuple[()] = (),
) -> int:
    """The least power of two whose multiples fit in `room`. Indices in `free` take no room.

    Thinning by a power of two leaves all ranks with samples of the same steps to compare.
    """
    stride, left = 1, [index for index in indices if index not in free]
    while len(left) > max(room, 1):
        stride *= 2
        left = [index for index in left if index % stride == 0]
    return stride
