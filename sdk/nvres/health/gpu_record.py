"""Judges a GPU by what has been seen of it since this process began to look."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nvres.health import xids
from nvres.wire.telemetry import GpuReading, Health

_FATAL_ACTIONS = ("reset", "reboot", "bus reset", "system reboot")
_MOST_XIDS = 16


@dataclass(frozen=True)
class Sample:
    """One look at a GPU."""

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

    def add(self, sample: Sample) -> None:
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

    def miss(self, reason: str) -> None:
        """The GPU could not be read. Old numbers must not pass for new ones."""
        if last := self.reading:
            self.reading = GpuReading(last.uuid, last.name, last.index, xids=last.xids)
        self._conclude(Health("gpu", "unknown", reason))
        if self.nvlink:
            self.nvlink = Health("nvlink", "unknown", reason)

    def lose(self, reason: str) -> None:
        """The driver would not even open the GPU."""
        self._conclude(Health("gpu", "fail", reason, "hardware"))

    def _conclude(self, verdict: Health) -> None:
        if self.gpu.broken is None:  # Hardware does not mend, and the first cause is the best.
            self.gpu = verdict

    def _judge(self, sample: Sample) -> Health:
        now = sample.reading
        if fatal := list(self._fatal_signs(sample)):
            return Health("gpu", "fail", "; ".join(fatal), "hardware")
        if now.recovery_action not in (None, "none"):
            return Health("gpu", "fail", f"the driver asks for: {now.recovery_action}")
        if now.remap_failed:
            return Health("gpu", "fail", "a bad memory row could not be remapped")
        notes = [xids.describe(xid) for xid in self._xids[-3:]]
        if now.recovery_action is None and xids.ASK_THE_DRIVER.intersection(self._xids):
            doubt = "this driver does not say whether the GPU needs a reset"
            return Health("gpu", "unknown", "; ".join([*notes, doubt]))
        if (now.temperature_c, now.sm_clock_mhz, now.memory_total) == (None, None, None):
            return Health("gpu", "unknown", "NVML tells nothing about this GPU")
        if now.remap_pending:
            notes.append("bad memory will be set aside at the next reset")
        return Health("gpu", "pass", "; ".join(notes))

    def _fatal_signs(self, sample: Sample) -> Iterator[str]:
        now = sample.reading
        yield from (xids.describe(xid) for xid in self._xids if xid in xids.HARDWARE)
        if sample.lost:
            yield sample.lost
        if now.recovery_action in _FATAL_ACTIONS:
            yield f"the driver asks for: {now.recovery_action}"
        if now.remap_failed and self._remap_worked:
            yield "a bad memory row could not be remapped"
        # A MIG slice sees the whole card's count, and a contained error costs only a process.
        spared = now.uuid.startswith("MIG-") or xids.CONTAINED in self._xids
        if not spared and (now.uncorrected_ecc_errors or 0) > (self._first_errors or 0):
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
