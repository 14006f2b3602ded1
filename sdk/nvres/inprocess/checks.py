"""Runs health checks, and tells the collector of each result."""

from typing import NoReturn

from nvres.health.checks import check_all
from nvres.inprocess.compose import Hook, call_hook, leaves
from nvres.inprocess.exception import HealthCheckError
from nvres.inprocess.health_check import HardwareCheck
from nvres.inprocess.state import FrozenState
from nvres.rank.faults import summarize
from nvres.rank.runtime import get_runtime
from nvres.wire import limits
from nvres.wire.telemetry import Health
from nvres.wire.text import clip


def run_user_checks(hook: Hook | None, state: FrozenState) -> None:
    for part in leaves(hook):
        if isinstance(part, HardwareCheck):
            call_hook(part, state)  # It reports itself, in more detail.
            continue
        name = clip(getattr(part, "__name__", type(part).__name__), limits.NAME_CHARS)
        try:
            call_hook(part, state)
        except Exception as error:
            get_runtime().reports.health(Health(name, "fail", summarize(error)))
            raise
        get_runtime().reports.health(Health(name, "pass"))


def fail_process(check: str, error: Exception) -> NoReturn:
    """Bad hardware may be what is behind it, and is then the better answer."""
    _check_hardware()
    get_runtime().reports.health(Health(check, "fail", summarize(error), "process"))
    raise HealthCheckError(f"the {check} failed: {summarize(error)}") from error


def _check_hardware() -> None:
    results = check_all()
    for result in results:
        get_runtime().reports.health(result)
    if broken := next((r for r in results if r.status == "fail" and r.broken), None):
        raise HealthCheckError(f"the {broken.check} check failed: {broken.detail}")


def check_after_fault(hook: Hook | None, state: FrozenState) -> None:
    _check_hardware()
    try:
        run_user_checks(hook, state)
    except HealthCheckError:
        raise
    except Exception as error:
        raise HealthCheckError(summarize(error)) from error
