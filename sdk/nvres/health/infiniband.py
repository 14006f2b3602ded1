"""Reads InfiniBand and RoCE ports from sysfs."""

from pathlib import Path

from nvres.health.nic_record import Port

SYSFS = Path("/sys")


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
