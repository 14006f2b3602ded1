"""Reads InfiniBand and RoCE ports from sysfs, and judges them by how they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from nvres.wire import limits
from nvres.wire.telemetry import Health
from nvres.wire.text import clip

REMEMBER_SECONDS = 600.0
"""How long a port that has recovered still fails the check."""
_USED_BYTES = 16 * 2**20
"""More than an idle port's management traffic."""

SYSFS = Path("/sys")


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
        """Each port as it was when first seen up. A port that was never up is ignored."""
        self._last: dict[str, Port] = {}
        self._used: set[str] = set()
        self._incidents: dict[str, tuple[float, str]] = {}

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
                self._incidents[name] = now, "went down and came back"
            elif _growth(before.link_errors, port.link_errors):
                self._incidents[name] = now, "has link errors"
            self._last[name] = port

    def judge(self, gpu_path: tuple[str, ...], now: float) -> Health | None:
        """Judges the ports nearest to the GPU, or all if its place is unknown. None without any."""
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
        if (incident := self._incidents.get(name)) and now - incident[0] < REMEMBER_SECONDS:
            return incident[1]
        return None

    def _nearest(self, gpu_path: tuple[str, ...]) -> list[str]:
        candidates = self._used or self._first.keys()
        shared = {
            name: _common_prefix_length(self._first[name].pci_path, gpu_path) for name in candidates
        }
        return sorted(name for name, length in shared.items() if length == max(shared.values()))


def _growth(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else max(0, after - before)


def _common_prefix_length(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(one, other, strict=False))))


def is_present() -> bool:
    return any(SYSFS.glob("class/infiniband/*"))


def ports() -> list[Port]:
    return [_read_port(folder) for folder in sorted(SYSFS.glob("class/infiniband/*/ports/*"))]


def pci_path(address: str | None) -> tuple[str, ...]:
    """The bridges that lead to a PCI device; empty if unknown."""
    return _real_parts(SYSFS / "bus/pci/devices" / address) if address else ()


def _read_port(folder: Path) -> Port:
    adapter = folder.parents[1]
    state = _text(folder / "state")  # As in "4: ACTIVE".
    words_sent = _number(folder / "counters/port_xmit_data")
    errors = [
        _number(folder / "counters" / name)
        for name in ("link_error_recovery", "local_link_integrity_errors")
    ]
    return Port(
        name=f"{adapter.name}:{folder.name}",
        active=None if state is None else "ACTIVE" in state,
        bytes_sent=None if words_sent is None else 4 * words_sent,
        times_down=_number(folder / "counters/link_downed"),
        link_errors=None if errors == [None, None] else sum(filter(None, errors)),
        pci_path=_real_parts(adapter / "device"),
    )


def _real_parts(link: Path) -> tuple[str, ...]:
    try:
        return link.resolve(strict=True).parts
    except OSError:
        return ()


def _text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text and text.isdecimal() else None
