"""Sections, the hot path of timing. Time is charged to whichever open section is innermost.

An interrupt may land anywhere in here. Each change of the stack is therefore a single store, and a
section whose exit was cut short is closed by whatever comes later.
"""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from nvres.rank.timing.gpu_clock import GpuClock
from nvres.torch_private.dynamo import never_compiled, traced_as
from nvres.wire.telemetry import SectionKind

RUNS_KEPT = 1024
Entry = list[Any]
"""An open section: the section, its own seconds so far, and the entry that it is nested in."""
SectionRun = tuple[int, float, float | None]
"""One run of a section: its index, and its own seconds on the CPU's clock and on the GPU's."""
_P = ParamSpec("_P")
_R = TypeVar("_R")


class SectionStack:
    """The training thread's open sections, and where the time of its step has gone so far."""

    __slots__ = (
        "carried_over",
        "claim",
        "gpu",
        "on_change",
        "per_run",
        "sections",
        "since",
        "thread",
        "top",
    )

    def __init__(self, claim: Callable[[], bool]) -> None:
        self.claim = claim
        """Any thread but `thread` calls this, and learns whether it is now the training thread."""
        self.thread: int | None = None
        self.gpu: GpuClock | None = None
        self.on_change: Callable[[Section | None], None] | None = None
        """While a profile is taken, it hears of each new innermost section."""
        self.sections: tuple[Section, ...] = ()
        self.per_run = True
        """True until a step ends. Without steps, each run of a section is a sample of its own."""
        self.clear()

    def clear(self) -> None:
        self.top: Entry = [None, 0.0, None]
        """The innermost entry. The one at the bottom has no section."""
        self._take_totals()
        self.carried_over: list[Entry] = []
        """The entries that were open when the last step ended."""
        self.since = perf_counter()
        """When time was last charged."""

    def entries(self) -> list[Entry]:
        """The open entries, innermost first."""
        entry, found = self.top, []
        while entry[0] is not None:
            found.append(entry)
            entry = entry[2]
        return found

    def remove(self, entry: Entry) -> None:
        if self.top is entry:
            self.top = entry[2]
            if self.on_change is not None:
                self.on_change(self.top[0])
        for inner in self.entries():
            if inner[2] is entry:
                inner[2] = entry[2]

    def end_step(self, now: float, is_marked: bool) -> "dict[Section, float]":
        """Return each section's seconds in this step, including sections that are still open.

        `is_marked` says that a section has just ended, so its CUDA event can end the step too.
        """
        totals = self._take_totals()
        since, self.since = self.since, now
        top = self.top
        if self.gpu and (top[0] is not None or not is_marked):
            self.gpu.mark(top[0], reads=False)
        if top[0] is None:
            return totals
        top[1] += now - since
        for entry in self.entries():
            section = entry[0]
            # An entry that stayed open while its section ran again lost its exit to an interrupt.
            if section in totals and any(entry is old for old in self.carried_over):
                self.remove(entry)
            else:
                totals[section], entry[1] = totals.get(section, 0.0) + entry[1], 0.0
        self.carried_over = self.entries()
        return totals

    def _take_totals(self) -> "dict[Section, float]":
        totals = {}
        for section in self.sections:
            if section.count != section.count_at_step_end:
                total, section.total, section.count_at_step_end = section.total, 0.0, section.count
                totals[section] = total
        return totals


class Section:
    """A named part of a step: a context manager, and a decorator."""

    __slots__ = ("_stack", "count", "count_at_step_end", "kind", "name", "runs", "total")

    def __init__(self, name: str, kind: SectionKind, stack: SectionStack) -> None:
        self.name = name
        self.kind = kind
        self.count = self.count_at_step_end = 0
        """How many runs have ended so far, and how many had at the end of the last step."""
        self.total = 0.0
        """This section's own seconds since the end of the last step."""
        self.runs: deque[SectionRun] = deque(maxlen=RUNS_KEPT)
        self._stack = stack

    @never_compiled(nor_callees=True)
    def __enter__(self) -> None:
        stack = self._stack
        if stack.thread == get_ident() or stack.claim():
            top = stack.top
            if stack.gpu is not None:
                stack.gpu.mark(top[0])
            now = perf_counter()
            top[1] += now - stack.since
            stack.since = now
            stack.top = [self, 0.0, top]
            if stack.on_change is not None:
                stack.on_change(self)

    @never_compiled(nor_callees=True)
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = perf_counter()
        stack = self._stack
        if stack.thread != get_ident():
            return
        top = stack.top
        if top[0] is self:
            stack.top = top[2]
            own = top[1] + now - stack.since
        elif (own := self._exit_out_of_order()) is None:
            return
        stack.since = now
        if stack.on_change is not None:
            stack.on_change(stack.top[0])
        self.total += own
        index = self.count
        self.count = index + 1
        if (gpu := stack.gpu) is not None:
            gpu.mark(top[0])
            if stack.per_run:
                gpu.when_read(functools.partial(self._keep_run, index, own))
        elif stack.per_run:
            self.runs.append((index, own, None))

    def _exit_out_of_order(self) -> float | None:
        """Also close the sections inside this one: a suspended generator's, or interrupted ones."""
        stack = self._stack
        for entry in stack.entries():
            if entry[0] is self:
                stack.top = entry[2]
                return float(entry[1])
        return None

    def _keep_run(self, index: int, own: float, gpu: GpuClock) -> None:
        self.runs.append((index, own, gpu.take(self)))

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        @never_compiled(nor_callees=False)
        def timed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with unless_compiled(self):
                return function(*args, **kwargs)

        return timed


def untimed(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    """Stands in for a section in compiled code. Dynamo can resume a `nullcontext` after a break."""
    return nullcontext()


@traced_as(untimed)
def unless_compiled(timer: AbstractContextManager[None]) -> AbstractContextManager[None]:
    return timer
