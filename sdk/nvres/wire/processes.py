"""Looks at and signals processes on this host, which need not be our children."""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nvres.wire.termination import Termination

_STATE, _START_TIME, _EXIT_STATUS = 0, 19, 49
_ARGUMENTS, _ENVIRONMENT = slice(45, 47), slice(47, 49)
"""The addresses at which they begin and end."""


@dataclass(frozen=True)
class ProcessHandle:
    pid: int
    born: int | None
    """Tells the process from a later one with the same id. None where /proc cannot say."""

    @classmethod
    def of(cls, pid: int) -> "ProcessHandle":
        return cls(pid, birth_of(pid))

    @property
    def is_alive(self) -> bool:
        return self.born is not None and birth_of(self.pid) == self.born

    @property
    def is_stopped(self) -> bool:
        return self._stat_in("T") is not None

    @property
    def exit_code(self) -> int | None:
        """Known from its exit until its parent reaps it."""
        stat = self._stat_in("Z")
        return os.waitstatus_to_exitcode(int(stat[_EXIT_STATUS])) if stat else None

    def send_signal(self, number: int, *, to_group: bool = False) -> None:
        if self.born is not None and not self.is_alive:
            return
        with suppress(OSError):
            leads_group = to_group and os.getpgid(self.pid) == self.pid
            (os.killpg if leads_group else os.kill)(self.pid, number)

    def _stat_in(self, state: str) -> list[str] | None:
        stat = _stat_of(self.pid)
        return stat if stat and stat[_STATE] == state else None


def end_processes(processes: Iterable[ProcessHandle], grace: float) -> None:
    """Returns when all of them have exited or have been sent SIGKILL."""
    termination, living = Termination(time.monotonic() + grace), list(processes)
    while termination.killed_at is None and (living := [p for p in living if p.is_alive]):
        for number in termination.signals_due(time.monotonic()):
            for process in living:
                process.send_signal(number)
        time.sleep(0.01)


def birth_of(pid: int) -> int | None:
    """When a living process started, in the kernel's ticks."""
    stat = _stat_of(pid)
    return int(stat[_START_TIME]) if stat and stat[_STATE] != "Z" else None


def is_running(pid: int) -> bool:
    """Whether its main thread has a CPU or wants one."""
    stat = _stat_of(pid)
    return stat is not None and stat[_STATE] == "R"


def _stat_of(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat that follow the command's name."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None


def blank_in_proc(*, arguments: "re.Pattern[bytes]", environment: "re.Pattern[bytes]") -> None:
    """Overwrites each match's group in what /proc and `ps` show of this process, if it may."""
    stat = _stat_of(os.getpid()) or []
    with suppress(OSError, ValueError), Path("/proc/self/mem").open("r+b", 0) as memory:
        for pattern, fields in ((arguments, _ARGUMENTS), (environment, _ENVIRONMENT)):
            start, end = map(int, stat[fields])
            for found in pattern.finditer(os.pread(memory.fileno(), end - start, start)):
                os.pwrite(memory.fileno(), b"*" * len(found[1]), start + found.start(1))


def namespace(*kinds: str) -> str:
    """An id that processes share if they share these namespaces. Empty if /proc can't tell."""
    with suppress(OSError):
        own = Path("/proc/self")
        if "pid" not in kinds or own.readlink().name == str(os.getpid()):
            links = [own / "ns" / kind for kind in kinds]
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return " ".join([boot, *(str(link.readlink()) for link in links if link.exists())])
    return ""


def ignore_job_signals() -> None:
    """A scheduler signals every process of a job, and ours must outlast its ranks."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
