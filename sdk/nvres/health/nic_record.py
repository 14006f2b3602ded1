"""Judges the network ports that a rank depends on, by how they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from nvres.wire import limits
from nvres.wire.telemetry import Health
from nvres.wire.text import clip

REMEMBER_SECONDS = 600.0
"""How long a port that has recovered still fails the check."""
_USED_BYTES = 16 * 2**20
"""More than an idle port's management traffic."""


@dataclass(frozen=True)
class Port:
    name: str
    """As in `mlx5_0:1`."""
    active: bool | None
    bytes_sent: int | None = None
    times_down: int | None = None
    link_errors: int | None = None
    pci_path: tuple[str, ...] = ()


def is_allowed(port: Port, environment: Mapping[str, str]) -> bool:
    """Whether NCCL's settings let it use the port."""
    if environment.get("NCCL_IB_DISABLE") == "1":
        return False
    listed = environment.get("NCCL_IB_HCA", "")
    excludes, listed = listed.startswith("^"), listed.removeprefix("^")
    exact, listed = listed.startswith("="), listed.removeprefix("=")
    adapter, _, number = port.name.rpartition(":")
    entries = [entry.split(":") for entry in listed.split(",") if entry]
    named = any(
        (adapter == name if exact else adapter.startswith(name)) and rest[:1] in ([], [number])
        for name, *rest in entries
    )
    return not entries or named != excludes


class NicRecord:
    def __init__(self) -> None:
        self._first: dict[str, Port] = {}
        """Each port as it was when first seen up. One that never was is nobody's loss."""
        self._last: dict[str, Port] = {}
        self._used: set[str] = set()
        self._mishaps: dict[str, tuple[float, str]] = {}

    @property
    def has_ports(self) -> bool:
        return bool(self._first)

    def add(self, ports: Sequence[Port], now: float) -> None:
        present = {port.name: port for port in ports}
        self._first = {port.name: port for port in ports if port.active} | self._first
        for name, first in self._first.items():
            port = present.get(name, Port(name, active=False))
            before = self._last.get(name, port)
            if _growth(first.bytes_sent, port.bytes_sent) > _USED_BYTES:
                self._used.add(name)
            if _growth(before.times_down, port.times_down) or before.active is False:
                self._mishaps[name] = now, "went down and came back"
            elif _growth(before.link_errors, port.link_errors):
                self._mishaps[name] = now, "has link errors"
            self._last[name] = port

    def judge(self, gpu_path: tuple[str, ...], now: float) -> Health | None:
        """On the ports nearest to the GPU, or all if its place is unknown. None without any."""
        if not self.has_ports:
            return None
        failures, doubts = [], []
        for name in self._nearest(gpu_path):
            trouble = self._trouble(name, now)
            if self._last[name].active is None:
                doubts.append(f"the state of {name} cannot be read")
            elif trouble and name in self._used:
                failures.append(f"{name} {trouble}")
            elif trouble and self._first[name].bytes_sent is None:
                doubts.append(f"{name} {trouble}, and may not be in use")
        detail = clip("; ".join(failures or doubts), limits.LINE_CHARS)
        return Health("nic", "fail" if failures else "unknown" if doubts else "pass", detail)

    def _trouble(self, name: str, now: float) -> str | None:
        if not self._last[name].active:
            return "is down"
        if (mishap := self._mishaps.get(name)) and now - mishap[0] < REMEMBER_SECONDS:
            return mishap[1]
        return None

    def _nearest(self, gpu_path: tuple[str, ...]) -> list[str]:
        candidates = self._used or self._first.keys()
        shared = {name: _shared_steps(self._first[name].pci_path, gpu_path) for name in candidates}
        return sorted(name for name, steps in shared.items() if steps == max(shared.values()))


def _growth(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else max(0, after - before)


def _shared_steps(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))
