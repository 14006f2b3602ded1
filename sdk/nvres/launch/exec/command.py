"""The command's processes: starting them, passing signals on, and ending them for a restart."""

import os
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from signal import Signals

import psutil

import nvres.auto
from nvres.agent import signals
from nvres.link.exec_socket import ExecSettings
from nvres.link.output import COPIER, DELIVERY_SECONDS, Ring
from nvres.wire.processes import ProcessHandle, end_processes
from nvres.wire.text import clip

SITE = str(Path(nvres.auto.__file__).with_name("site"))
_HELPERS = (["-m", "nvres_collector"], ["-m", "nvres.agent"], COPIER)
_SECONDS_FOR_WITNESS = 0.05


class Command:
    """It shares our terminal, descriptors and process group, as if it ran in our place."""

    def __init__(self, words: list[str]) -> None:
        self.code: int | None = None
        self._words, self._environment = words, dict(os.environ)
        # Orphans come to us, so that a restart can find them.
        signals.prctl(signals.SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._witness = _start_witness()

    def start(self, settings: ExecSettings) -> None:
        path = os.pathsep.join(filter(None, [SITE, self._environment.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            self._words,
            env=self._environment | settings.environment() | {"PYTHONPATH": path},
            close_fds=False,
            preexec_fn=signals.dying_with_this_process(),
        )
        self.code = None

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                known = {each.pid: each for each in (self._process, self._witness)}
                if (child := known.get(ended.si_pid)) and child.returncode is None:
                    child.wait()
                else:
                    os.waitpid(ended.si_pid, 0)
        self.code = self._process.returncode

    def pass_on(self, number: Signals) -> None:
        """Unless the command has it already: a terminal and Slurm signal every process."""
        with suppress(subprocess.TimeoutExpired):
            self._witness.wait(_SECONDS_FOR_WITNESS)
        had_it = self._witness.returncode == -number
        if self._witness.returncode is not None:
            self._witness = _start_witness()
        if not had_it:
            self._process.send_signal(number)

    def end_all(self, grace: float) -> None:
        """Whatever the command has started, daemons included."""
        deadline = time.monotonic() + 2 * grace  # One that is stuck in the kernel never goes.
        while (left := self.processes()) and time.monotonic() < deadline:
            end_processes([ProcessHandle.of(process.pid) for process in left], grace)
        self.reap()

    def await_output(self) -> None:
        """The copier of a rank that was killed may have yet to pass on its last words."""
        deadline = time.monotonic() + DELIVERY_SECONDS
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                for ring in Ring.held_by(child.pid) if _is_one_of(child, [COPIER]) else ():
                    ring.await_copier(deadline)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                is_ours = process.pid == self._witness.pid or _is_one_of(process, _HELPERS)
                if not is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def _is_one_of(process: psutil.Process, programs: Sequence[list[str]]) -> bool:
    words = process.cmdline()[1:]
    return any(words[: len(program)] == program for program in programs)


def _start_witness() -> "subprocess.Popen[bytes]":
    """An idle process beside the command. If a signal kills it, the command got that one too."""
    return subprocess.Popen(
        ["/bin/sh", "-c", "ulimit -c 0; read _"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def has_loaded_torch(process: psutil.Process) -> bool:
    with suppress(OSError):
        return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def why_out_of_reach(process: psutil.Process) -> str:
    """Why a Python has not run our `sitecustomize`. Empty if it seems to have."""
    with suppress(psutil.Error):
        words, variables = process.cmdline(), process.environ()
        name = f"`{clip(' '.join(words), 80)}`"
        # A process that has set its title, as Ray's do, shows no environment.
        if "PATH" in variables and SITE not in variables.get("PYTHONPATH", "").split(os.pathsep):
            return f"PYTHONPATH was replaced for {name}; add to it, as in PYTHONPATH=$PYTHONPATH:."
        for word in words[1:]:
            if not word.startswith("-") or word.startswith(("--", "-m", "-c", "-W", "-X")):
                break
            if ignoring := set(word) & set("IES"):
                return f"{name} has Python's -{min(ignoring)}; leave that out, or use nvres-run"
    return ""
