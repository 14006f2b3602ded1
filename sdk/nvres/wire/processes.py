"""Tells a process from a later one with the same id."""

from pathlib import Path

_STATE, _START_TIME = 0, 19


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
