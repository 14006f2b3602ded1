"""Describes exceptions and stacks as text. An exception is never copied, pickled or trusted."""

import re
import traceback
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Literal, NamedTuple

from nvres.rank.errors import RankShouldRestart
from nvres.wire import limits
from nvres.wire.locations import Location, location, own_line
from nvres.wire.restarts import Fault
from nvres.wire.stacks import is_plumbing
from nvres.wire.text import clip

_COLLECTIVE_TYPES = {"DistBackendError", "DistNetworkError", "DistStoreError"}
_COLLECTIVE_WORDS = re.compile(
    r"gloo/transport|Connection (closed|reset) by peer|connectFullMesh|Application timeout caused"
    r"|NCCL (communicator was aborted|error)|Socket closed"
)


class ExitCall(NamedTuple):
    """The script's last call of `sys.exit`. It may have caught that, and gone on."""

    code: int
    error: BaseException | None
    """What it was handling. `mp.spawn` and Hydra turn every error into such a call."""
    line: Location | None
    completions: int
    """The recorder's, at that moment."""


def describe(
    error: BaseException,
    generation: int,
    *,
    point: str | None = None,
    cause: Literal["exception", "hang", "unhealthy", "membership"] = "exception",
    ends: Literal["rank", "job"] | None = None,
) -> Fault:
    """`point` says where in training the error came. Without one, it never counts as a repeat."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    summary = summarize(error)
    try:
        text = "".join(traceback.format_exception(type(error), error, _without_plumbing(error)))
    except Exception:
        text = "".join(frames.format()) + summary
    signature = "" if point is None else f"{type(error).__name__} at {where}, {point}"
    return Fault(
        generation=generation,
        cause=cause,
        summary=summary,
        traceback=clip(text, limits.TEXT_CHARS),
        signature=clip(signature, limits.LINE_CHARS),
        secondary=is_collective_error(error),
        ends=ends,
        location=origin(error),
    )


def locations(frames: Iterable[tuple[FrameType, int | None]]) -> list[Location]:
    """For what `traceback.walk_stack` or `walk_tb` gives. It reads no file."""
    return [location(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]


def stack_of(frame: FrameType | None) -> list[Location]:
    """The innermost frame comes last."""
    return locations(traceback.walk_stack(frame))[::-1] if frame else []


def origin(error: BaseException) -> Location | None:
    """The user's innermost line in its traceback."""
    return own_line(locations(traceback.walk_tb(error.__traceback__)))


def is_interrupt(error: BaseException) -> bool:
    return isinstance(error, RankShouldRestart | GeneratorExit | StopIteration)


def _without_plumbing(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_next and is_plumbing(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


def summarize(error: BaseException) -> str:
    name, message = type(error).__name__, message_of(error).strip().partition("\n")[0]
    return clip(f"{name}: {message}" if message else name, limits.LINE_CHARS)


def is_collective_error(error: BaseException) -> bool:
    """Such an error usually only echoes a fault on another rank."""
    if type(error).__name__ in _COLLECTIVE_TYPES:
        return True
    return isinstance(error, RuntimeError) and bool(_COLLECTIVE_WORDS.search(message_of(error)))


def message_of(error: BaseException) -> str:
    try:
        return clip(str(error), limits.LINE_CHARS)
    except Exception:
        return "(its message cannot be shown)"
