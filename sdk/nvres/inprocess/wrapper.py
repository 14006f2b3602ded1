"""The decorator that makes a training function restartable."""

import functools
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from nvres.inprocess.abort import AbortTorchDistributed
from nvres.inprocess.arguments import Duration
from nvres.inprocess.call import Call
from nvres.inprocess.call_wrapper import CallWrapper, bind
from nvres.inprocess.compose import Hook
from nvres.inprocess.options import Hooks, collector_of, policy_of, timeouts_of
from nvres.inprocess.process import prepared_process
from nvres.rank.identity import is_disabled

__all__ = ["Wrapper"]

_R = TypeVar("_R")


class Wrapper:
    """Runs a function on every rank, and runs it again on all of them when any one fails.

    The function creates its own process group. The call returns its value once all ranks have
    finished, and None on a spare. Durations are `timedelta`s or seconds.

    Args:
        soft_timeout: Restart after this long without progress.
        hard_timeout: End a process that has still not come back after this long.
        termination_grace_time: From TERM to KILL, when a process is ended.
        heartbeat_timeout: Give up on a silent host, once the job has stalled or failed.
        barrier_timeout: For all ranks to reach the Wrapper, and for a lost collector to return.
        completion_timeout: For all ranks to return, once the first has.
        last_call_wait: An extra wait for faults on other ranks.
        max_repeated_faults: How often to restart after the same fault at the same point.
        store_kwargs: Its `port` and `host_name` place the collector.

    `store_factory` and the options that begin with `monitor_` or `progress_` have no effect.
    """

    def __init__(
        self,
        *,
        initialize: Hook | None = None,
        abort: Hook | None = None,
        finalize: Hook | None = None,
        health_check: Hook | None = None,
        rank_assignment: Hook | None = None,
        completion: Hook | None = None,
        terminate: Hook | None = None,
        soft_timeout: Duration = timedelta(seconds=60),
        hard_timeout: Duration = timedelta(seconds=90),
        termination_grace_time: Duration = timedelta(seconds=5),
        heartbeat_interval: Duration = timedelta(seconds=1),
        heartbeat_timeout: Duration = timedelta(seconds=30),
        barrier_timeout: Duration = timedelta(seconds=120),
        completion_timeout: Duration = timedelta(seconds=120),
        last_call_wait: Duration = timedelta(0),
        max_repeated_faults: int = 5,
        store_kwargs: Mapping[str, Any] | None = None,
        enabled: bool = True,
        store_factory: object = None,
        monitor_thread_interval: object = None,
        monitor_process_interval: object = None,
        progress_watchdog_interval: object = None,
        monitor_process_logfile: object = None,
        monitor_process_pidfile: object = None,
    ) -> None:
        self._hooks = Hooks(
            initialize=initialize,
            abort=AbortTorchDistributed() if abort is None else abort,
            finalize=finalize,
            health_check=health_check,
            rank_assignment=rank_assignment,
            completion=completion,
            terminate=terminate,
        )
        timeouts = timeouts_of(
            soft_timeout=soft_timeout,
            hard_timeout=hard_timeout,
            termination_grace_time=termination_grace_time,
            heartbeat_interval=heartbeat_interval,
            heartbeat_timeout=heartbeat_timeout,
            barrier_timeout=barrier_timeout,
            completion_timeout=completion_timeout,
            last_call_wait=last_call_wait,
        )
        self._policy = policy_of(self._hooks, timeouts, max_repeated_faults)
        self._store_kwargs = store_kwargs
        self._enabled = enabled

    def __call__(self, function: Callable[..., _R]) -> Callable[..., _R | None]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> _R | None:
            body = bind(function, args, kwargs)
            if not self._enabled or is_disabled():
                result: _R | None = body(CallWrapper())
            else:
                with prepared_process(collector_of(self._store_kwargs), self._policy.timeouts):
                    result = Call(body, self._hooks, self._policy).run()
            return result

        return wrapped
