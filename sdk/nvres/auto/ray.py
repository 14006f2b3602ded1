"""Ray Train's workers. Ray starts and restarts them, and runs the user's function on a thread.

This is all that nvres uses of Ray's private parts.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from nvres.rank.runtime import get_runtime
from nvres.torch_private.fallback import Feature, nothing
from nvres.wire.restarts import Starter

RAY_TRAIN = Feature(
    "following Ray Train",
    of="ray",
    instead="Each of its restarts is a new run, and a hang may get no line",
)
_CONTEXT = "ray.train.v2._internal.execution.context"
_UNLIMITED = 2**31


@RAY_TRAIN.or_else(nothing)
def _context() -> Any:
    """None in any process but a worker of Ray Train."""
    try:
        return sys.modules[_CONTEXT].get_train_context() if _CONTEXT in sys.modules else None
    except RuntimeError:
        return None


def is_train_worker() -> bool:
    return _context() is not None


@RAY_TRAIN.or_else(nothing)
def job_name() -> str | None:
    context = None if "NVRES_JOB" in os.environ else _context()
    return context and str(context.get_experiment_name())


@RAY_TRAIN.or_else(nothing)
def starter(master: tuple[str, str] | None) -> Starter | None:
    """Ray gives each new set of workers another port to meet on."""
    if (context := _context()) is None:
        return None
    run = context.train_run_context
    allowed = run.run_config.failure_config.max_failures
    port = master[1] if master else os.environ["MASTER_PORT"]
    return Starter("ray", run.run_id, port, _UNLIMITED if allowed < 0 else allowed)


@RAY_TRAIN.guard()
def follow_training_function() -> None:
    """The rank's part ends with that function, since Ray catches its errors and kills workers."""
    runner = _context().execution_context.training_thread_runner
    run = runner.run
    runner.run = lambda target: run(_followed(target))


def _followed(function: Callable[[], Any]) -> Callable[[], Any]:
    runtime = get_runtime()

    @functools.wraps(function)
    def followed() -> Any:
        runtime.progress.follow_this_thread()
        try:
            result = function()
        except BaseException as error:
            runtime.leave(1, error)
            raise
        runtime.leave(0)
        return result

    return followed
