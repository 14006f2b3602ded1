"""What the memory cgroups of this process say, in version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMITS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""In each version. The last is what the kernel can take back."""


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
    free = [psutil.virtual_memory().available]
    for folder in _folders(membership, mounts):
        for limit, usage, cache in _LIMITS:
            with suppress(OSError, ValueError):  # Version 2 writes no limit as "max".
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                free.append(room + _counts(folder / "memory.stat").get(cache, 0))
    return max(min(free), 0)
