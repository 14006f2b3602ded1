"""Turns a fork of the keeper into a worker."""

import os
import signal
import sys
from pathlib import Path

from nvres.launch.keeper import kernel, warmth
from nvres.launch.keeper.messages import Start
from nvres.launch.worker import last_words
from nvres.launch.worker.program import Program

_CANNOT_EXECUTE = 127


def become_worker(start: Start, keeper: int, warm: bool) -> Program:
    """Returns only in a warm worker."""
    os.setsid()
    kernel.die_with(keeper)
    os.environ.update(start.environment)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        _redirect(1, start.stdout)
        _redirect(2, start.stderr)
        if start.cpus:
            os.sched_setaffinity(0, start.cpus)
        if not warm:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            command = start.program.command()
            os.execvp(command[0], command)
    except OSError as error:
        problem = f"cannot start {start.program.target}: {error}"
        print(f"nvres: {problem}", file=sys.stderr, flush=True)
        last_words.record(problem)
        os._exit(_CANNOT_EXECUTE)
    kernel.rename(Path(sys.executable).name)
    warmth.reseed()
    return start.program


def _redirect(descriptor: int, path: str) -> None:
    if path:
        # A replacement carries on with the log of the worker that it replaces.
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(opened, descriptor)
        os.close(opened)
