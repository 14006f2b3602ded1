"""What the memory cgroups of this process say, in version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMITS = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
"""In each version. The last begins the names in `_STAT`."""
_STAT = "memory.stat"
_CACHES = ("active_file", "inactive_file")
"""What the kernel can take back."""
_RESERVE = 0.1
_FASTEST_BYTES_A_SECOND = 10e9


def _folders(membership: Path, mounts: Path) -> Iterator[Path]:
    """Its own and all above it, the innermost first. In a container only the last may exist."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(path.lstrip("/"))
                yield from (mounts / controller / each for each in (own, *own.parents))


def _counts(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def oom_kills(membership: Path = _MEMBERSHIP, mounts: Path = _MOUNTS) -> int | None:
    """How many of the cgroup's processes the kernel has killed for memory."""
    for folder in _folders(membership, mounts):
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError, ValueError, KeyError):
                return _counts(folder / name)["oom_kill"]
    return None


def free_memory(membership: Path = _MEMBERSHIP, mounts: Path = _MOUNTS) -> int:
    """The bytes that this process can still take, by its host and by each cgroup that it is in."""
    return max(min(free for _, free in _limits(membership, mounts)), 0)


def spare_memory(membership: Path = _MEMBERSHIP, mounts: Path = _MOUNTS) -> int:
    """The free bytes beyond a reserve. Negative once that has been broken into."""
    return min(free - int(_RESERVE * limit) for limit, free in _limits(membership, mounts))


def seconds_to_fill(spare: int) -> float:
    """How soon to look at the memory again, so as to act while the reserve lasts."""
    return min(max(spare / _FASTEST_BYTES_A_SECOND, 0.04), 1.0)


def _limits(membership: Path, mounts: Path) -> Iterator[tuple[int, int]]:
    """The host's memory and each cgroup's limit, with how much of it is free."""
    host = psutil.virtual_memory()
    yield host.total, host.available
    for folder in _folders(membership, mounts):
        for limit_file, usage_file, prefix in _LIMITS:
            with suppress(OSError, ValueError):  # Version 2 writes no limit as "max".
                if (limit := int((folder / limit_file).read_text())) < host.total:
                    used, counts = int((folder / usage_file).read_text()), _counts(folder / _STAT)
                    yield limit, limit - used + sum(counts.get(prefix + n, 0) for n in _CACHES)
