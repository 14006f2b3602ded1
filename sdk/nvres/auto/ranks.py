"""Makes a rank of a process that some other launcher has started."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist

from nvres import api
from nvres.auto import ray, trainers
from nvres.auto.trainers.common import note_presence
from nvres.link.exec_socket import Call, ExecSettings, call_exec
from nvres.rank import faults
from nvres.rank.identity import Joining, Ticket
from nvres.rank.runtime import get_runtime
from nvres.wire.locations import own_line

_ranks: set[int] = set()
"""This process, once it is one. A forked child has another id."""


def on_group_creation(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], None] | None:
    """Takes the arguments of `init_process_group`. Returns what to call once that has returned."""
    runtime, settings = get_runtime(), ExecSettings.find() or ExecSettings("")
    given = inspect.signature(dist.init_process_group).bind(*args, **kwargs).arguments
    if given.get("backend") == "fake":
        return None  # Tools that only trace a model use it.
    is_launched = Ticket.find() is not None
    if (is_launched and runtime.link) or os.getpid() in _ranks:
        return None  # nvres-run has seen to all of this, or an earlier group's creation.
    if not is_launched:
        runtime.joining = runtime.joining or _joining(given)
    if not runtime.start_monitoring(ray.job_name()):
        return None
    _ranks.add(os.getpid())
    if not is_launched:
        _follow_the_end()
    call_exec(Call())
    if settings.watch:
        api.watch()
    if not (settings.watch or settings.keep_progress):
        return None
    keep_progress = settings.keep_progress and not ray.is_train_worker()
    trainers.recognise(keep_progress=keep_progress)
    return functools.partial(note_presence, keep_progress=keep_progress)


def _joining(given: dict[str, Any]) -> Joining | None:
    """None where the environment tells, or only the finished group can, as with MPI's back end."""
    url = urlsplit(given.get("init_method") or "env://")
    query = dict(parse_qsl(url.query))
    rank, size = (given.get(name, -1) for name in ("rank", "world_size"))
    rank = int(query.get("rank", os.environ.get("RANK", -1))) if rank == -1 else rank
    size = int(query.get("world_size", os.environ.get("WORLD_SIZE", -1))) if size == -1 else size
    if not 0 <= rank < size:
        return None
    master = (url.hostname, str(url.port)) if url.scheme == "tcp" and url.hostname else None
    return Joining(rank, size, master, ray.starter(master))


@functools.cache
def _follow_the_end() -> None:
    """No parent of ours sees how this process ends, so it has to say so itself."""
    if ray.is_train_worker():
        ray.follow_training_function()
    else:
        sys.exit = _noting_the_call(sys.exit)
        os._exit = _saying_goodbye(os._exit)  # type: ignore[assignment]


def _noting_the_call(exit: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
    runtime = get_runtime()

    @functools.wraps(exit)
    def noted(status: object = None, /) -> NoReturn:
        code = status & 0xFF if isinstance(status, int) else int(status is not None)
        error = sys.exc_info()[1]
        error = error if code and isinstance(error, Exception) else None
        line = own_line(faults.stack_of(sys._getframe()))
        runtime.exit_call = faults.ExitCall(code, error, line, runtime.recorder.completions)
        exit(status)

    return noted


def _saying_goodbye(exit: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    """Before Linux 6.15 the agent may not learn the exit code, and 0 would pass for a death."""
    rank = os.getpid()

    @functools.wraps(exit)
    def leave(status: int) -> NoReturn:
        try:
            if status == 0 and os.getpid() == rank:
                get_runtime().leave(0)
        finally:
            exit(status)

    return leave
