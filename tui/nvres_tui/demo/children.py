"""Child processes that cannot outlive the demo, however it ends."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from nvres.wire.errors import NvresError

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 10.0


class Child:
    """A Python module as a process. Make it on a thread that outlives it, such as the main one."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = name
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [sys.executable, "-m", *command],
            env=environment,
            cwd="/",  # Or -m would import whatever the current folder calls `torch` or `nvres`.
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the demo, which stops its children in order.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        # No seek, which would also move the place where the child writes.
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def check(self) -> None:
        """Raises, with the child's last words, if it has exited."""
        if (code := self._process.poll()) is not None:
            last_line = self.output.strip().rpartition("\n")[2].removeprefix("nvres: ")
            raise NvresError(
                f"the demo's {self._name} exited with code {code} "
                f"({last_line or 'no message'}); `nvres doctor` checks this machine"
            )

    def stop(self) -> None:
        """Ask it to finish, then end whatever is left of it and of all that it started."""
        family = []
        if self._process.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(self.pid).children(recursive=True)
            self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.wait()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        self._output.close()


def own_environment() -> dict[str, str]:
    """This process's environment, less whatever would make the demo part of another job."""
    foreign = ("NVRES_", "SLURM_", "TORCHELASTIC_", "LOCAL_WORLD_SIZE")
    return {name: text for name, text in os.environ.items() if not name.startswith(foreign)}
