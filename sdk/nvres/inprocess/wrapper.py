"""The decorator that makes a training function restartable, and calls its hooks."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypeVar

from nvres.inprocess.abort import AbortTorchDistributed
from nvres.inprocess.arguments import Duration, count, seconds
from nvres.inprocess.call_wrapper import CallWrapper, bind
from nvres.inprocess.compose import Hook, call_hook, leaves
from nvres.inprocess.health_check import HardwareCheck
from nvres.inprocess.initialize import RetryController
from nvres.inprocess.placement import is_builtin, keys_of, limits_of, place
from nvres.inprocess.state import Mode, State
from nvres.log import log
from nvres.rank.errors import HealthCheckError
from nvres.rank.faults import summarize
from nvres.rank.identity import is_disabled
from nvres.rank.protocol import Assign, RunFunction
from nvres.rank.restart.call import Call
from nvres.rank.restart.process import prepared_process
from nvres.rank.runtime import Runtime, get_runtime
from nvres.wire import limits
from nvres.wire.address import Address
from nvres.wire.restarts import Numbering, Placement, Policy, Timeouts
from nvres.wire.telemetry import Health
from nvres.wire.text import clip

__all__ = ["Wrapper"]

_LONGEST_SECONDS = 1e9
_PULSES_PER_SOFT_TIMEOUT = 4
_R = TypeVar("_R")


class Wrapper:
    """Runs a function on every rank, and runs it again on all of them when any one fails.

    The function creates its own process group. The call returns its value once all ranks have
    finished, and None on a spare. Durations are `timedelta`s or seconds.

    Args:
        soft_timeout: Restart after this long without progress.
        hard_timeout: End a process that has still not come back after this long. It also bounds
            the abort, finalize and health-check hooks.
        termination_grace_time: From TERM to KILL, when a process is ended. Also how long a restart
            waits for a hung GPU or a silent rank.
        heartbeat_interval: How often a rank reports; at least four times in a `soft_timeout`.
        heartbeat_timeout: Give up on a silent host, once the job has stalled or failed.
        barrier_timeout: For all ranks to reach the Wrapper, and for a lost collector to return.
        completion_timeout: For all ranks to return, once the first has.
        last_call_wait: An extra wait for faults on other ranks.
        max_repeated_faults: How often to restart after the same fault at the same point. Where
            steps have no number, an `atomic()` block after a step or ping counts as moving on.
        store_kwargs: Its `port` and `host_name` place the collector.
        enabled: If false, the function is just called.

    A `BaseException` that is no `Exception` ends only its own rank, which after `sys.exit(0)` is
    not replaced. To ask for a restart, raise `monitor_thread.RankShouldRestart`.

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
        self._hooks = _WrapperHooks(
            initialize=initialize,
            abort=AbortTorchDistributed() if abort is None else abort,
            finalize=finalize,
            health_check=health_check,
            rank_assignment=rank_assignment,
            completion=completion,
            terminate=terminate,
        )
        timeouts = _timeouts_of(
            soft_timeout=soft_timeout,
            hard_timeout=hard_timeout,
            termination_grace_time=termination_grace_time,
            heartbeat_interval=heartbeat_interval,
            heartbeat_timeout=heartbeat_timeout,
            barrier_timeout=barrier_timeout,
            completion_timeout=completion_timeout,
            last_call_wait=last_call_wait,
        )
        self._policy = _policy_of(self._hooks, timeouts, max_repeated_faults)
        self._store_kwargs = store_kwargs
        self._enabled = enabled

    def __call__(self, function: Callable[..., _R]) -> Callable[..., _R | None]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> _R | None:
            body = bind(function, args, kwargs)
            if not self._enabled or is_disabled():
                result: _R | None = body(CallWrapper())
            else:
                runtime, collector = get_runtime(), _collector_of(self._store_kwargs)
                with prepared_process(runtime, collector, self._policy.timeouts):
                    hooked = _HookedFunction(runtime, body, self._hooks)
                    result = Call(runtime, hooked, self._policy).run()
            return result

        return wrapped


@dataclass(frozen=True)
class _WrapperHooks:
    initialize: Hook | None
    abort: Hook
    finalize: Hook | None
    health_check: Hook | None
    rank_assignment: Hook | None
    completion: Hook | None
    terminate: Hook | None

    def __post_init__(self) -> None:
        for field in fields(self):
            hook = getattr(self, field.name)
            if isinstance(hook, type):
                raise TypeError(f"{field.name} takes an instance: write {hook.__name__}()")
            if hook is not None and not callable(hook):
                raise TypeError(f"{field.name} must be a hook or None, not {hook!r}")


class _HookedFunction:
    """The `Restartable` of one call of a `Wrapper`. It gives the hooks NVRx's `State`."""

    def __init__(
        self, runtime: Runtime, body: Callable[[CallWrapper], Any], hooks: _WrapperHooks
    ) -> None:
        assert runtime.identity
        self._reports, self._body, self._hooks = runtime.reports, body, hooks
        self._state = State(runtime.identity.rank, runtime.identity.world_size)
        self.keeps_placement = is_builtin(hooks.rank_assignment)
        self.has_finalizer = hooks.finalize is not None

    def assignment_keys(self) -> tuple[str, ...]:
        return keys_of(self._hooks.rank_assignment, self._state)

    def place(self, action: Assign) -> Placement | Numbering:
        self._state.iteration = action.iteration
        return place(self._hooks.rank_assignment, self._state, action.roster, action.rank)

    def prepare(self, action: RunFunction) -> None:
        state, placement = self._state, action.placement
        state.rank, state.world_size = placement.rank, placement.world_size
        state.active_rank = placement.active_rank
        state.active_world_size = placement.active_world_size
        state.mode = Mode.INACTIVE if placement.active_rank is None else Mode.ACTIVE
        state.iteration = action.iteration

    def run(self) -> Any:
        state = self._state
        call_hook(self._hooks.initialize, state.freeze())
        self._check_health()
        return self._body(CallWrapper(state.iteration)) if state.mode is Mode.ACTIVE else None

    def blame(self, error: BaseException) -> None:
        self._state.fn_exception = error

    def abort(self) -> None:
        for part in leaves(self._hooks.abort):
            try:
                call_hook(part, self._state.freeze())
            except Exception:
                log.exception("the abort hook failed; the restart goes on")

    def finalize(self) -> None:
        call_hook(self._hooks.finalize, self._state.freeze())

    def check_after_fault(self) -> None:
        try:
            self._check_health()
        except HealthCheckError:
            raise
        except Exception as error:
            raise HealthCheckError(summarize(error)) from error
        self._state.fn_exception = None

    def complete(self) -> None:
        call_hook(self._hooks.completion, self._state.freeze())

    def terminate(self) -> None:
        self._state.mode = Mode.TERMINATED
        call_hook(self._hooks.terminate, self._state.freeze())

    def _check_health(self) -> None:
        """Runs the script's checks, and tells the collector of each result."""
        state = self._state.freeze()
        for part in leaves(self._hooks.health_check):
            if isinstance(part, HardwareCheck):
                call_hook(part, state)  # It reports its own result, in more detail.
                continue
            name = clip(getattr(part, "__name__", type(part).__name__), limits.NAME_CHARS)
            try:
                call_hook(part, state)
            except Exception as error:
                self._reports.health(Health(name, "fail", summarize(error)))
                raise
            self._reports.health(Health(name, "pass"))


def _timeouts_of(**given: Duration) -> Timeouts:
    last_call = given.pop("last_call_wait")
    s = {name: min(seconds(name, value), _LONGEST_SECONDS) for name, value in given.items()}
    if s["soft_timeout"] >= s["hard_timeout"]:
        raise ValueError("soft_timeout must be shorter than hard_timeout; set both")
    if s["heartbeat_interval"] >= s["heartbeat_timeout"]:
        raise ValueError("heartbeat_interval must be shorter than heartbeat_timeout; set both")
    return Timeouts(
        soft=s["soft_timeout"],
        hard=s["hard_timeout"],
        grace=s["termination_grace_time"],
        heartbeat_interval=min(
            s["heartbeat_interval"], s["soft_timeout"] / _PULSES_PER_SOFT_TIMEOUT
        ),
        heartbeat=s["heartbeat_timeout"],
        barrier=s["barrier_timeout"],
        completion=s["completion_timeout"],
        last_call=0.0 if last_call in (0, timedelta(0)) else seconds("last_call_wait", last_call),
    )


def _policy_of(hooks: _WrapperHooks, timeouts: Timeouts, max_repeated_faults: int) -> Policy:
    retries = [part for part in leaves(hooks.initialize) if isinstance(part, RetryController)]
    iterations = [r.max_iterations for r in retries if r.max_iterations is not None]
    limits = limits_of(hooks.rank_assignment)
    return Policy(
        timeouts=timeouts,
        max_repeated_faults=min(count("max_repeated_faults", max_repeated_faults), 2**53),
        max_iterations=min([*iterations, 2**53]) if iterations else None,
        min_world_size=max((r.min_world_size for r in retries), default=1),
        min_active_world_size=max((r.min_active_world_size for r in retries), default=1),
        divisible_by=limits.divisible_by,
        may_shrink=hooks.rank_assignment is not None,
        group_sizes=limits.group_sizes,
    )


def _collector_of(store_kwargs: Mapping[str, Any] | None) -> Address | None:
    if not store_kwargs or store_kwargs.get("port") is None:
        return None
    host = store_kwargs.get("host_name") or os.environ.get("MASTER_ADDR") or "localhost"
    text = f"[{host}]" if ":" in host else host
    return Address.parse(f"{text}:{store_kwargs['port']}", "the address in store_kwargs")
