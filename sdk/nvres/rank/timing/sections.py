"""The hot path. At any moment one section is innermost, and the time that passes is its own.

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

from nvres.rank.timing.cuda import GpuClock
from nvres.torch_private.dynamo import never_compiled, traced_as
from nvres.wire.telemetry import SectionKind

RUNS_KEPT = 1024
Entry = list[Any]
"""An open section: the section, its own seconds so far, and the entry that it is nested in."""
Run = tuple[int, float, float | None]
"""How many came before it, and its own seconds on the CPU's clock and on the GPU's."""
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Ledger:
    """The training thread's open sections, and where the time of its step has gone so far."""

    __slots__ = ("claim", "gpu", "per_run", "sections", "since", "spanning", "thread", "top")

    def __init__(self, claim: Callable[[], bool]) -> None:
        self.claim = claim
        """Asked by any other thread than `thread`: whether it has now become the training one."""
        self.thread: int | None = None
        self.gpu: GpuClock | None = None
        self.sections: tuple[Section, ...] = ()
        self.per_run = True
        """No step was ever marked, so each run of a section is a sample."""
        self.clear()

    def clear(self) -> None:
        self.top: Entry = [None, 0.0, None]
        self._take_totals()
        self.spanning: list[Entry] = []
        self.since = perf_counter()

    def entries(self) -> list[Entry]:
        """The innermost first."""
        entry, found = self.top, []
        while entry[0] is not None:
            found.append(entry)
            entry = entry[2]
        return found

    def remove(self, entry: Entry) -> None:
        if self.top is entry:
            self.top = entry[2]
        for inner in self.entries():
            if inner[2] is entry:
                inner[2] = entry[2]

    def settle(self, now: float, is_marked: bool) -> "dict[Section, float]":
        """End the step. Sections that stay open give it the time that they have had.

        `is_marked` says that a section has just ended, so its event on the GPU can serve.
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
            # Open for a whole step in which it also ran again: an interrupt took its exit.
            if section in totals and any(entry is old for old in self.spanning):
                self.remove(entry)
            else:
                totals[section], entry[1] = totals.get(section, 0.0) + entry[1], 0.0
        self.spanning = self.entries()
        return totals

    def _take_totals(self) -> "dict[Section, float]":
        totals = {}
        for section in self.sections:
            if section.count != section.settled:
                total, section.total, section.settled = section.total, 0.0, section.count
                totals[section] = total
        return totals


class Section:
    """A named part of a step: a context manager, and a decorator."""

    __slots__ = ("_ledger", "count", "kind", "name", "runs", "settled", "total")

    def __init__(self, name: str, kind: SectionKind, ledger: Ledger) -> None:
        self.name = name
        self.kind = kind
        self.count = self.settled = 0
        """Its runs so far, and when the last step ended."""
        self.total = 0.0
        """Its own seconds since then."""
        self.runs: deque[Run] = deque(maxlen=RUNS_KEPT)
        self._ledger = ledger

    @never_compiled(nor_callees=True)
    def __enter__(self) -> None:
        ledger = self._ledger
        if ledger.thread == get_ident() or ledger.claim():
            top = ledger.top
            if ledger.gpu is not None:
                ledger.gpu.mark(top[0])
            now = perf_counter()
            top[1] += now - ledger.since
            ledger.since = now
            ledger.top = [self, 0.0, top]

    @never_compiled(nor_callees=True)
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = perf_counter()
        ledger = self._ledger
        if ledger.thread != get_ident():
            return
        top = ledger.top
        if top[0] is self:
            ledger.top = top[2]
            own = top[1] + now - ledger.since
        elif (own := self._leave_out_of_turn()) is None:
            return
        ledger.since = now
        self.total += own
        index = self.count
        self.count = index + 1
        if (gpu := ledger.gpu) is not None:
            gpu.mark(top[0])
            if ledger.per_run:
                gpu.then(functools.partial(self._keep_run, index, own))
        elif ledger.per_run:
            self.runs.append((index, own, None))

    def _leave_out_of_turn(self) -> float | None:
        """Close what is still open inside: a suspended generator's section, or a lost exit."""
        ledger = self._ledger
        for entry in ledger.entries():
            if entry[0] is self:
                ledger.top = entry[2]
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
    """Dynamo can resume after a graph break inside this context manager, and in few others."""
    return nullcontext()


@traced_as(untimed)
def unless_compiled(timer: AbstractContextManager[None]) -> AbstractContextManager[None]:
    return timer
