"""The functions that instrument a training script, as a thin layer over the process's Runtime."""

import copyreg
import functools
import operator
from numbers import Integral
from typing import Any, SupportsFloat, SupportsIndex

from nvres.log import warn_once
from nvres.rank.runtime import get_runtime
from nvres.rank.timing.sections import Section, untimed
from nvres.torch_private.dynamo import never_compiled, traced_as
from nvres.torch_private.fallback import nothing
from nvres.wire import limits
from nvres.wire.telemetry import SectionKind
from nvres.wire.text import clip

__all__ = ["init", "section", "shutdown", "step", "watch"]

_runtime = get_runtime()
_recorder = _runtime.recorder
_sections = _recorder.sections  # Looking it up once keeps `section` fast.


def init(job: str | None = None, group: str | int | None = None) -> None:
    """Connect now, and not at the first section or step. Optional and repeatable.

    `job` names the job on the dashboard. `group` names this rank's peers, the ranks that do the
    same work, such as a pipeline stage.
    """
    if group is not None:
        # A ProcessGroup prints with its address, so each rank would end up in a group of its own.
        if not isinstance(group, str | Integral):
            raise TypeError(
                f"group is a name or a number that peers share, not a {type(group).__name__}; "
                "for a process group, pass min(torch.distributed.get_process_group_ranks(group))"
            )
        _recorder.group = clip(str(group), limits.NAME_CHARS)
    _runtime.start_monitoring(None if job is None else str(job))


def watch() -> None:
    """Time data loading, forward, backward, the optimizer and collective waits, and count steps.

    It also looks for NaN and for replicas that differ. Call it once or many times, before or after
    the model is built. It changes no result.
    """
    if _runtime.start_monitoring():
        _watch_once()


@functools.cache
def _watch_once() -> None:
    # These import torch, which the rest of this module does without.
    from nvres.rank.symptoms.numerics import NumberWatcher
    from nvres.rank.timing.watcher import Watcher

    Watcher(_recorder).install()
    NumberWatcher(_runtime).install()


@traced_as(untimed)
@never_compiled(nor_callees=True)
def section(name: str, kind: SectionKind = "work") -> Section:
    """Time a block or a function. Sections nest, and each is charged only its own time.

    `kind` is "work", "input" for getting data, or "wait" for waiting on other ranks.

    Inside code that `torch.compile` traces, call it in the `with` itself: Dynamo can't enter a
    context manager that was made outside.
    """
    try:
        if (found := _sections[name]).kind == kind:
            return found
    except KeyError:
        pass
    return _recorder.section(name, kind)


# A section that is copied or pickled, say as a model's attribute, is looked up again by its name.
copyreg.pickle(Section, lambda kept: (section, (kept.name, kept.kind)))


@traced_as(nothing)
@never_compiled(nor_callees=True)
def step(
    work: SupportsFloat | None = None, number: SupportsIndex | None = None, loss: Any = None
) -> None:
    """End a step.

    `work` is its tokens or samples, and `number` the job's own step count. `loss` is a number or
    a tensor, which is never synchronised for.
    """
    _recorder.end_step(
        None if work is None else _checked_work(work),
        None if number is None else _checked_number(number),
        loss,
    )


def shutdown() -> None:
    """Send what is left and disconnect, within about a second. Optional.

    Only `init`, `watch`, `Detector.initialize` or a `Wrapper` connects again.
    """
    _runtime.stop_monitoring()


def _checked_work(work: SupportsFloat) -> float | None:
    try:
        if getattr(work, "is_cpu", True):
            return float(work)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    warn_once("work", "step(work=...) takes a number that is not on the GPU; it is left out")
    return None


def _checked_number(number: SupportsIndex) -> int | None:
    try:
        if getattr(number, "is_cpu", True) and 0 <= (count := operator.index(number)) <= 2**53:
            return count
    except TypeError:
        pass
    warn_once("number", "step(number=...) takes a whole number from 0 up; it is left out")
    return None
