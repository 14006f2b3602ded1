"""Hooks that clean up after a fault, once the function has been interrupted."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nvres.device import initialized
from nvres.inprocess import exception
from nvres.inprocess.arguments import Duration, seconds
from nvres.inprocess.state import FrozenState
from nvres.log import log
from nvres.wire.background import BackgroundCall

__all__ = ["Finalize", "ThreadedFinalize"]


class Finalize(abc.ABC):
    """An exception from it ends this rank, and the others go on."""

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class ThreadedFinalize(Finalize):
    """Runs `fn(*args, **kwargs)` on a thread, and raises `TimeoutError` if it outlasts `timeout`.

    An exception from `fn` is logged, and the restart goes on.
    """

    def __init__(
        self,
        timeout: Duration,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn must be the function to run, not {fn!r}")
        self._seconds = seconds("timeout", timeout)
        self.timeout = timeout
        self.fn = fn
        self.args = tuple(args or ())
        self.kwargs = dict(kwargs or {})

    def __call__(self, state: FrozenState) -> FrozenState:
        # A new thread starts on device 0, where it would make a context on another rank's GPU.
        cuda = initialized()
        device = cuda.current_device() if cuda else None
        name = getattr(self.fn, "__qualname__", type(self.fn).__name__)

        def run() -> None:
            try:
                if cuda:
                    cuda.set_device(device)
                self.fn(*self.args, **self.kwargs)
            except Exception:
                log.exception("the finalizer %s failed; the restart goes on", name)

        if not BackgroundCall(run, "finalize").wait(self._seconds):
            raise exception.TimeoutError(f"the finalizer {name} outlasted {self._seconds:g} s")
        return state
