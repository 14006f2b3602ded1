"""Judges a GPU by all the readings that this process has taken of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nvres.wire.telemetry import GpuReading, Health

# What the driver's Xid error numbers mean for a job, after NVIDIA's Xid catalog.
_HARDWARE_XIDS = frozenset({46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})
"""The GPU needs a reset, or its host a reboot."""

_CONTAINED_XID = 94
_PROCESS_XIDS = frozenset({8, 11, 13, 25, 31, 32, 68, 69, _CONTAINED_XID})
"""Some process on the GPU is broken. Whether it is this one, only the CUDA check can tell."""

_AMBIGUOUS_XIDS = frozenset({74, 109, *range(144, 151), 154})
"""Fatal or not, as the recovery action says. A program that hangs the GPU causes 109 too."""

_XID_MEANINGS = {
    13: "exception in a kernel",
    31: "illegal memory access",
    43: "a kernel was stopped",
    45: "clean-up after another error",
    48: "double-bit ECC error",
    63: "memory row remapped",
    64: "memory row remapping failed",
    79: "fell off the bus",
    92: "many single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    109: "context switch timed out",
    119: "GSP firmware timed out",
    120: "GSP firmware error",
    140: "unrecovered ECC error",
    154: "recovery action changed",
    **dict.fromkeys((74, *range(144, 151)), "NVLink error"),
}

_FATAL_ACTIONS = ("reset", "reboot", "bus reset", "system reboot")
_MOST_XIDS = 16


@dataclass(frozen=True)
class GpuSample:
    """What NVML said of a GPU at one time."""

    reading: GpuReading
    """Its `xids` are those since the sample before."""
    links: Mapping[int, bool] = field(default_factory=dict)
    """Whether each NVLink that answered is up."""
    lost: str | None = None
    """Why the driver has given the GPU up."""


class GpuRecord:
    def __init__(self) -> None:
        self.reading: GpuReading | None = None
        self.gpu = Health("gpu", "unknown", "not read yet")
        self.nvlink: Health | None = None
        """None for a GPU that has never had an NVLink up."""
        self._first_errors: int | None = None
        self._remap_worked = False
        self._links: set[int] = set()
        self._xids: list[int] = []

    def add(self, sample: GpuSample) -> None:
        now = sample.reading
        if self._first_errors is None:
            self._first_errors = now.uncorrected_ecc_errors
        self._remap_worked |= now.remap_failed is False
        self._links |= {link for link, up in sample.links.items() if up}
        self._xids = list(dict.fromkeys([*self._xids, *now.xids]))
        self.reading = replace(
            now,
            xids=tuple(self._xids[-_MOST_XIDS:]),
            nvlinks_up=sum(sample.links.values()) if self._links and sample.links else None,
            nvlinks_expected=len(self._links) or None,
        )
        self._conclude(self._judge(sample))
        self.nvlink = self._judge_links(sample.links)

    def mark_unreadable(self, reason: str) -> None:
        """The GPU could not be read. Old numbers must not pass for new ones."""
        if last := self.reading:
            self.reading = GpuReading(last.uuid, last.name, last.index, xids=last.xids)
        self._conclude(Health("gpu", "unknown", reason))
        if self.nvlink:
            self.nvlink = Health("nvlink", "unknown", reason)

    def mark_lost(self, reason: str) -> None:
        """The driver would not even open the GPU."""
        self._conclude(Health("gpu", "fail", reason, "hardware"))

    def _conclude(self, verdict: Health) -> None:
        if self.gpu.broken is None:  # Broken hardware stays broken, with its first cause.
            self.gpu = verdict

    def _judge(self, sample: GpuSample) -> Health:
        now = sample.reading
        if fatal := list(self._fatal_signs(sample)):
            return Health("gpu", "fail", "; ".join(fatal), "hardware")
        if now.recovery_action not in (None, "none"):
            return Health("gpu", "fail", f"the driver asks for: {now.recovery_action}")
        if now.remap_failed:
            return Health("gpu", "fail", "a bad memory row could not be remapped")
        notes = [_describe_xid(xid) for xid in self._xids[-3:]]
        if now.recovery_action is None and _AMBIGUOUS_XIDS.intersection(self._xids):
            doubt = "this driver does not say whether the GPU needs a reset"
            return Health("gpu", "unknown", "; ".join([*notes, doubt]))
        if (now.temperature_c, now.sm_clock_mhz, now.memory_total) == (None, None, None):
            return Health("gpu", "unknown", "NVML tells nothing about this GPU")
        if now.remap_pending:
            notes.append("bad memory will be set aside at the next reset")
        return Health("gpu", "pass", "; ".join(notes))

    def _fatal_signs(self, sample: GpuSample) -> Iterator[str]:
        now = sample.reading
        yield from (_describe_xid(xid) for xid in self._xids if xid in _HARDWARE_XIDS)
        if sample.lost:
            yield sample.lost
        if now.recovery_action in _FATAL_ACTIONS:
            yield f"the driver asks for: {now.recovery_action}"
        if now.remap_failed and self._remap_worked:
            yield "a bad memory row could not be remapped"
        # A MIG slice sees the whole card's count, and a contained error costs only a process.
        is_exempt = now.uuid.startswith("MIG-") or _CONTAINED_XID in self._xids
        if not is_exempt and (now.uncorrected_ecc_errors or 0) > (self._first_errors or 0):
            yield "a new uncorrectable ECC error"

    def _judge_links(self, links: Mapping[int, bool]) -> Health | None:
        if not self._links:
            return None
        if down := sorted(link for link in self._links if links.get(link) is False):
            numbers = ", ".join(map(str, down))
            return Health("nvlink", "fail", f"NVLink {numbers} went down, of {len(self._links)}")
        if self._links - links.keys():
            return Health("nvlink", "unknown", "NVML no longer gives the state of every link")
        return Health("nvlink", "pass")


def _describe_xid(xid: int) -> str:
    meaning = _XID_MEANINGS.get(xid) or ("a program's error" if xid in _PROCESS_XIDS else None)
    return f"Xid {xid} ({meaning})" if meaning else f"Xid {xid}"
