"""Works out where each rank's time went, and where one rank loses it against another.

An operator is charged its own time, without the operators that it calls. Waiting is set apart,
since the rank that waits longest is the one that is not slow.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec import Struct

from nvres_tui.profiling.traces import GPU_WORK, Event, Trace

_CALLS = ("cpu_op", "cuda_runtime", "cuda_driver")
_COLLECTIVE = re.compile(r"_?c10d(_functional)?::|record_param_comms")
_WAITS_FOR_GPU = re.compile(r"cu(da)?(\w*Synchronize|Memcpy)|Command Buffer Full")
_COLLECTIVE_KERNEL = re.compile(r"nccl", re.IGNORECASE)
_OUTSIDE = "(outside any operator)"
_CLOSE, _SECTION, _OPEN = range(3)


class Loss(Struct, frozen=True):
    """The figures are for one step. Those of the peer are None if only one rank was profiled."""

    name: str
    seconds: float
    peer_seconds: float | None
    lost_seconds: float | None
    calls: float | None
    """None for the time outside any operator."""
    peer_calls: float | None


@dataclass
class Costs:
    """By name, for one step."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass
class Breakdown:
    """Of a mean step."""

    step_seconds: float
    waiting_seconds: float
    """For other ranks: in the GPU's collectives if it ran any kernel, and else on the CPU."""
    operators: Costs
    kernels: Costs
    knows_waits: bool
    """Else all the time from a collective to the next operator or section was taken for waiting."""


def break_down(trace: Trace) -> Breakdown:
    boundaries = trace.notes.boundaries
    steps, end = len(boundaries) - 1, boundaries[-1]
    knows_waits = any(section and section[1] == "wait" for _, section in trace.notes.sections)
    operators, kernels, cpu_waiting, gpu_waiting = Costs(), Costs(), 0.0, 0.0
    for name, nanoseconds in _own_times(trace, knows_waits):
        if name is None:
            cpu_waiting += nanoseconds / 1e9 / steps
        else:
            operators.seconds[name] += nanoseconds / 1e9 / steps
    calls = Counter(e.name for e in trace.events if e.cat in _CALLS and e.ph == "X")
    operators.calls.update({name: number / steps for name, number in calls.items()})
    for event in (e for e in trace.events if e.cat in GPU_WORK and e.ph == "X"):
        began, ended = trace.span(event)
        end, seconds = max(end, ended), (ended - began) / 1e9 / steps
        if _COLLECTIVE_KERNEL.search(event.name):
            gpu_waiting += seconds
        else:
            kernels.seconds[event.name] += seconds
            kernels.calls[event.name] += 1 / steps
    waiting = gpu_waiting if kernels.seconds else cpu_waiting
    has_collectives = any(map(_COLLECTIVE.match, calls))
    step_seconds = (end - boundaries[0]) / 1e9 / steps
    return Breakdown(step_seconds, waiting, operators, kernels, knows_waits or not has_collectives)


def _own_times(trace: Trace, knows_waits: bool) -> Iterator[tuple[str | None, int]]:
    """Each stretch of the recorded steps, with what the CPU spent it on. None is waiting."""
    first, last = trace.notes.boundaries[0], trace.notes.boundaries[-1]
    open_calls: dict[object, list[Event]] = defaultdict(list)
    outside, in_wait, after_collective = _OUTSIDE, False, False
    changes = [(first, _SECTION, 0, None), *_changes(trace), (last, _SECTION, 0, None)]
    changes.sort(key=lambda change: change[:3])
    for (now, kind, _, what), (then, *_) in pairwise(changes):
        if not isinstance(what, Event):
            outside = f"(outside any operator, in {what[0]})" if what else _OUTSIDE
            in_wait, after_collective = bool(what and what[1] == "wait"), False
        elif kind == _OPEN:
            stack = open_calls[what.tid]
            is_collective = bool(_COLLECTIVE.match(what.name))
            after_collective = is_collective or (after_collective and bool(stack))
            stack.append(what)
        else:
            open_calls[what.tid] = [each for each in open_calls[what.tid] if each is not what]
        if (length := min(then, last) - max(now, first)) <= 0:
            continue
        names = [stack[-1].name for stack in open_calls.values() if stack]
        if in_wait or (not names and after_collective and not knows_waits):
            yield None, length
        else:
            for name in names or [outside]:
                waits = _COLLECTIVE.match(name) or _WAITS_FOR_GPU.match(name)
                yield None if waits else name, length


def _changes(trace: Trace) -> Iterator[tuple[int, int, int, Event | tuple[str, str] | None]]:
    """When, what happens, the order among equals, and to what."""
    for place, (at, section) in enumerate(trace.notes.sections, 1):
        yield at, _SECTION, place, section
    for event in trace.events:
        if event.cat in _CALLS and event.ph == "X":
            start, end = trace.span(event)
            if start < end:
                yield start, _OPEN, -end, event
                yield end, _CLOSE, 0, event


def losses(own: Costs, peer: Costs | None) -> list[Loss]:
    """The greatest loss first, or without a peer the greatest cost."""
    found = []
    for name, seconds in own.seconds.items():
        theirs = peer.seconds.get(name, 0.0) if peer else None
        calls = own.calls.get(name)
        peer_calls = peer.calls.get(name, 0.0) if peer and calls is not None else None
        lost = None if theirs is None else seconds - theirs
        found.append(Loss(name, seconds, theirs, lost, calls, peer_calls))
    found.sort(key=lambda loss: (loss.peer_seconds or 0) - loss.seconds)
    return [loss for loss in found if loss.seconds > (loss.peer_seconds or 0)]
