"""Runs the kit's parts one after another, each within its time, and ends all that they started."""

import os
import secrets
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

PASSED, FAILED, CUT_SHORT, NOT_RUN = "passed", "failed", "cut short", "not run"
SECONDS_TO_END = 5.0
_MARK = "GPU_KIT_PART"


@dataclass
class Part:
    name: str
    outcome: str = NOT_RUN
    why: str = ""
    seconds: float = 0.0
    output: str = ""
    errors: str = ""


class Runner:
    """Nothing that it starts is alive `seconds` from now, unless the kernel cannot end it."""

    is_interrupted = False
    """For a signal handler to set."""

    def __init__(self, seconds, folder, cwd, env):
        self._deadline = time.monotonic() + seconds - SECONDS_TO_END
        self._folder, self._cwd, self._env = folder, cwd, env
        self.survivors = []

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def run(self, name, command, seconds, env=None):
        seconds = min(seconds, self.seconds_left)
        if self.is_interrupted or seconds <= 0:
            return Part(name, why="interrupted" if self.is_interrupted else "no time was left")
        began, mark = time.monotonic(), secrets.token_hex(8)
        output, errors = self._folder / f"{mark}.out", self._folder / f"{mark}.err"
        # Files, since a process that is left behind would hold a pipe open.
        with output.open("ab") as stdout, errors.open("ab") as stderr:
            process = subprocess.Popen(
                command,
                cwd=self._cwd,
                env=self._env | (env or {}) | {_MARK: mark},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        while (code := process.poll()) is None:
            if self.is_interrupted or time.monotonic() > began + seconds:
                break
            time.sleep(0.05)
        process.kill()
        self.survivors += _end_all(mark)
        process.poll()
        if code is None:
            outcome = CUT_SHORT
            why = "interrupted" if self.is_interrupted else f"its limit was {seconds:.0f} s"
        else:
            outcome, why = (FAILED, f"exit code {code}") if code else (PASSED, "")
        texts = (path.read_text(errors="replace") for path in (output, errors))
        return Part(name, outcome, why, time.monotonic() - began, *texts)


def _end_all(mark):
    """Ranks and collectors leave their parent and its session, but keep its environment."""
    deadline = time.monotonic() + SECONDS_TO_END
    dying = set()
    # A process loses its environment before it has let go of the GPU.
    while dying := set(filter(_is_alive, dying | _marked(mark))):
        if time.monotonic() > deadline:
            break
        for process in dying:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    return sorted(process.pid for process in dying)


def _marked(mark):
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(_MARK) == mark:
                found.add(process)
    return found


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
