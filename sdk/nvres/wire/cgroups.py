"""What the memory cgroups of this process say, in version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def folders(membership: Path = _MEMBERSHIP, mounts: Path = _MOUNTS) -> Iterator[Path]:
    """Its own and all above it, the innermost first. In a container only the last may exist."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(path.lstrip("/"))
                yield from (mounts / controller / each for each in (own, *own.parents))


def counts(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}


def oom_kills(membership: Path = _MEMBERSHIP, mounts: Path = _MOUNTS) -> int | None:
    """How many of the cgroup's processes the kernel has killed for memory."""
    for folder in folders(membership, mounts):
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError, ValueError, KeyError):
                return counts(folder / name)["oom_kill"]
    return None
