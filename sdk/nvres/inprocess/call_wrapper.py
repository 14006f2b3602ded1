"""What the wrapped function is handed."""

import inspect
import re
import time
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nvres.rank.runtime import Runtime, get_runtime
from nvres.signatures import signature_of

__all__ = ["CallWrapper"]

_ANNOUNCE_SECONDS = 0.5
_ANNOTATION = re.compile(r"\bCallWrapper\b")


class CallWrapper:
    def __init__(self, iteration: int = 0) -> None:
        self._iteration = iteration

    @property
    def iteration(self) -> int:
        """How often the job has restarted."""
        return self._iteration

    def ping(self) -> None:
        """Report progress. From the first ping on, running bytecode alone is no progress."""
        get_runtime().progress.pings += 1

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """A block that no restart interrupts, and that cannot be entered once one has begun.

        Entering waits for the GPU, so that what the block saves holds no aborted collective.
        A restart waits up to `hard_timeout` for the block, or without limit inside
        `disable_hang_protection()`. If a peer has died or will never join, the block's collectives
        fail, or on a GPU the block is interrupted. Blocks nest.
        """
        runtime = get_runtime()
        progress = runtime.progress
        runtime.gate.wait()
        with runtime.interrupt.held():
            runtime.gate.check()
            outermost, progress.atomic = not progress.atomic, True
            try:
                yield
            finally:
                progress.atomic = not outermost
            progress.note_checkpoint()
        if outermost and runtime.save_wanted and not runtime.reports.capabilities.saves_on_request:
            _await_restart(runtime)

    @contextmanager
    def disable_hang_protection(self) -> Iterator[None]:
        """No rank is taken for hung while any rank is in such a block."""
        runtime = get_runtime()
        progress = runtime.progress
        progress.protections += 1
        try:
            if progress.protections == 1 and runtime.link:
                # The block may take the GIL at once and keep it, and the link's thread needs it.
                runtime.link.pulse_now(wait=_ANNOUNCE_SECONDS)
            yield
        finally:
            progress.protections = max(0, progress.protections - 1)
            if progress.protections == 0 and runtime.link:
                runtime.link.pulse_now()


def _await_restart(runtime: Runtime) -> None:
    """Whatever is trained from here on would be thrown away."""
    runtime.report_saved()
    while runtime.save_wanted and runtime.link and runtime.link.connected:
        time.sleep(0.05)


def bind(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[CallWrapper], Any]:
    """Call the function with these arguments, and a CallWrapper wherever it asks for one."""
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        return lambda _: function(*args, **kwargs)
    wanted = [name for name, p in signature.parameters.items() if _is_call_wrapper(p.annotation)]

    def arguments(handle: CallWrapper) -> inspect.BoundArguments:
        bound = signature.bind_partial(*args, **kwargs)
        bound.arguments.update(dict.fromkeys(wanted, handle))
        return bound

    # A wrong call is the caller's mistake, and no restart would help.
    trial = arguments(CallWrapper())
    if not hasattr(function, "__wrapped__"):
        signature.bind(*trial.args, **trial.kwargs)

    def call(handle: CallWrapper) -> Any:
        bound = arguments(handle)
        return function(*bound.args, **bound.kwargs)

    return call


def _is_call_wrapper(annotation: object) -> bool:
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return bool(_ANNOTATION.search(annotation))
    return annotation is CallWrapper or any(map(_is_call_wrapper, typing.get_args(annotation)))
