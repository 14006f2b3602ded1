"""A wrapped function with its hooks, which are called with NVRx's `State`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from nvres.inprocess.call_wrapper import CallWrapper
from nvres.inprocess.compose import Hook, call_hook, leaves
from nvres.inprocess.health_check import HardwareCheck
from nvres.inprocess.rank_assignment import is_builtin, keys_of, place
from nvres.inprocess.state import Mode, State
from nvres.log import log
from nvres.rank.errors import HealthCheckError
from nvres.rank.faults import summarize
from nvres.rank.protocol import Assign, Run
from nvres.rank.runtime import Runtime
from nvres.wire import limits
from nvres.wire.restarts import Placement
from nvres.wire.telemetry import Health
from nvres.wire.text import clip


@dataclass(frozen=True)
class WrapperHooks:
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


class HookedFunction:
    """The `Restartable` of one call of a `Wrapper`."""

    def __init__(
        self, runtime: Runtime, body: Callable[[CallWrapper], Any], hooks: WrapperHooks
    ) -> None:
        assert runtime.identity
        self._reports, self._body, self._hooks = runtime.reports, body, hooks
        self._state = State(runtime.identity.rank, runtime.identity.world_size)
        self.keeps_placement = is_builtin(hooks.rank_assignment)

    def assignment_keys(self) -> tuple[str, ...]:
        return keys_of(self._hooks.rank_assignment, self._state)

    def place(self, action: Assign) -> Placement:
        self._state.iteration = action.iteration
        return place(self._hooks.rank_assignment, self._state, action.roster, action.rank)

    def prepare(self, action: Run) -> None:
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
