"""What /proc says of a process, and how our own outlast the signals that a job gets."""

import os
import signal
from contextlib import suppress
from pathlib import Path

_STATE, _START_TIME = 0, 19


def namespace(*kinds: str) -> str:
    """An id that processes share if they share these namespaces. Empty if /proc can't tell."""
    with suppress(OSError):
        own = Path("/proc/self")
        if "pid" not in kinds or own.readlink().name == str(os.getpid()):
            links = [own / "ns" / kind for kind in kinds]
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return " ".join([boot, *(str(link.readlink()) for link in links if link.exists())])
    return ""


def birth_of(pid: int) -> int | None:
    """When a living process started, in the kernel's ticks."""
    stat = stat_of(pid)
    return int(stat[_START_TIME]) if stat and not is_zombie(stat) else None


def is_zombie(stat: list[str]) -> bool:
    return stat[_STATE] == "Z"


def stat_of(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat that follow the command's name."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return None


def ignore_job_signals() -> None:
    """A scheduler signals every process of a job, and ours must outlast its ranks."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
