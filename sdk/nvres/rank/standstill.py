"""Gathers the evidence about a training thread that stands still or has failed."""

import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from msgspec.structs import replace

from nvres.rank import faults
from nvres.torch_private import loaders
from nvres.wire import limits, stacks
from nvres.wire.hangs import Activity, Standstill
from nvres.wire.locations import own_line
from nvres.wire.telemetry import Stack
from nvres.wire.text import clip


def of_thread(thread: int, otherwise: Activity, *, with_worker: bool) -> Stack:
    """`otherwise` is what the thread does unless its stack says more."""
    frame = sys._current_frames().get(thread)
    stack = faults.stack_of(frame)
    text, found = stacks.format_stack(stack), stacks.standstill_of(stack, otherwise)
    found = _with_error(found, error_of(thread))
    if found.activity == "creating_group":
        found = _with_arguments(found, traceback.walk_stack(frame))
    elif worker := loaders.awaited_worker(frame):
        found = replace(found, worker=worker[0])
        if with_worker:
            return _with_worker(text, found, worker[1])
    return Stack(text, found)


def error_of(thread: int) -> BaseException | None:
    """The exception that the thread is handling, or else the one that has ended the script."""
    handled: object = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple until Python 3.12.
    if error is None and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)
    return error if isinstance(error, BaseException) else None


def of_failure(error: BaseException) -> Stack:
    """Where the rank was when a collective raised this."""
    stack = faults.locations(traceback.walk_tb(error.__traceback__))
    found = stacks.standstill_of(stack)
    if found.activity == "creating_group":
        found = _with_arguments(found, traceback.walk_tb(error.__traceback__))
    else:
        found = replace(found, activity="waiting")
    return Stack(stacks.format_stack(stack), _with_error(found, error))


def _with_error(found: Standstill, error: BaseException | None) -> Standstill:
    """Looks behind the errors of collectives for the one that the script was handling."""
    for _ in range(8):  # A chain of contexts can be circular.
        if error is None or not faults.is_collective_error(error):
            break
        error = error.__context__
    if error is None or faults.is_collective_error(error) or faults.is_interrupt(error):
        return found
    place = faults.origin(error)
    # A library that waits inside its own `except:` hides nothing of the user's.
    if place is None:
        return found
    return replace(found, raised=faults.summarize(error), raised_at=place)


def _with_arguments(found: Standstill, frames: Iterable[tuple[FrameType, int]]) -> Standstill:
    for each, _ in frames:
        if each.f_code.co_name == "init_process_group" and "/torch/" in each.f_code.co_filename:
            given = [each.f_locals.get(name) for name in ("world_size", "rank")]
            size, rank = (n if type(n) is int and 0 <= n < 2**53 else None for n in given)
            return replace(found, asked_size=size, asked_rank=rank)
    return found


def _with_worker(text: str, found: Standstill, pid: int) -> Stack:
    try:
        stack = stacks.read_from_outside(pid)
    except OSError as error:
        problem = clip(f"the worker's stack cannot be read: {error}", limits.LINE_CHARS)
        return Stack(text, replace(found, problem=problem))
    # A forked worker's outer frames are those of the rank that started it.
    start = max((n for n, each in enumerate(stack) if each.function == "_worker_loop"), default=0)
    text += f"Its loader's worker {found.worker}:\n{stacks.format_stack(stack[start:])}"
    location = own_line(stack[start:]) or found.location
    return Stack(clip(text, limits.TEXT_CHARS), replace(found, location=location))
