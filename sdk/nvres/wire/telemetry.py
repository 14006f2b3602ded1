"""What a rank observes about itself."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import astuple

from nvres.wire import limits
from nvres.wire.base import Amount, Count, Line, Message, Name, Record, Seconds, Text
from nvres.wire.hangs import Standstill

SectionKind = Literal["work", "input", "wait"]
DeviceState = Literal["idle", "working", "waiting"]
"""A GPU is "idle" with no collective queued, "working" on what comes before a queued one, and
"waiting" if it may be inside one."""
PerSection = Annotated[tuple[float | None, ...], Meta(max_length=limits.SECTIONS)]
_ROUTINE_THROTTLES = frozenset({"power cap", "clock setting", "sync boost"})
"""Healthy GPUs show these under load, or because their owner set them so."""


class Step(Record, frozen=True, array_like=True):
    """One step of one rank. Its numbers are unchecked here: the scorer counts the bad ones."""

    index: Count
    """Counts from 0 in each generation, so it lines up across ranks."""
    seconds: PerSection
    """Each section's own time, less the sections nested in it; None where it did not run."""
    wall: float | None = None
    """None if the job marks no steps. Run n of a section then has index n, and one index may
    arrive in several parts."""
    number: Count | None = None
    """The job's own step count."""
    work: float | None = None
    loss: float | None = None
    gpu_seconds: PerSection | None = None
    gc_seconds: float | None = None
    gpu_wall: float | None = None
    """The whole step on the GPU's clock. `wall` is on the CPU's, which may be steps ahead."""


class Timings(Record, frozen=True, array_like=True):
    """A batch of steps that can be read without any earlier batch."""

    sections: Annotated[tuple[tuple[Name, SectionKind], ...], Meta(max_length=limits.SECTIONS)]
    steps: Annotated[tuple[Step, ...], Meta(max_length=limits.STEPS_PER_BATCH)]
    group: Name | None = None
    """The peers that do the same work."""
    cpu_wait_share: Amount | None = None
    """The share of this batch's time that the training thread was runnable but had no CPU."""
    dropped: Count = 0
    """How many steps were lost since the last batch."""
    age: Seconds = 0.0
    """The time since the rank saw that its GPU had finished the last of these steps."""
    layers: Count | None = None
    """A checksum that is equal for pipeline stages that are made of the same layers."""
    prefetches: bool = False
    """The rank's loader has workers."""


class GpuReading(Record, frozen=True, omit_defaults=False):
    """What NVML says of the rank's own device. None is unknown.

    Under MIG, the UUID, name, memory and Xids are the slice's, and clocks, temperature and power
    the whole card's.
    """

    uuid: Name
    name: Name | None = None
    index: Count | None = None
    utilization: Amount | None = None
    """From 0 to 1."""
    memory_used: Count | None = None
    """In bytes, by all processes on the device."""
    memory_total: Count | None = None
    sm_clock_mhz: Count | None = None
    max_sm_clock_mhz: Count | None = None
    temperature_c: Count | None = None
    power_w: Amount | None = None
    power_limit_w: Amount | None = None
    throttle_reasons: Annotated[tuple[Name, ...], Meta(max_length=16)] | None = None
    """In words, such as "thermal slowdown" or "power cap". Idling is not one."""
    uncorrected_ecc_errors: Count | None = None
    """Since the driver was loaded or the GPU was reset."""
    remapped_rows: Count | None = None
    remap_pending: bool | None = None
    """Before Ampere, whether pages wait to be retired."""
    remap_failed: bool | None = None
    pcie_width: Count | None = None
    max_pcie_width: Count | None = None
    nvlinks_up: Count | None = None
    nvlinks_expected: Count | None = None
    """The links that this process has seen up."""
    recovery_action: Name | None = None
    """What the driver asks for, such as "none", "reset" or "reboot". It needs driver 570."""
    xids: Annotated[tuple[Count, ...], Meta(max_length=16)] = ()

    @property
    def routine_throttles(self) -> list[str]:
        return [reason for reason in self.throttle_reasons or () if reason in _ROUTINE_THROTTLES]

    @property
    def alarming_throttles(self) -> list[str]:
        return [each for each in self.throttle_reasons or () if each not in _ROUTINE_THROTTLES]


class PackedGpuReading(GpuReading, frozen=True, array_like=True):
    """A reading in a pulse. Its field names would double the cost of decoding that."""

    @classmethod
    def of(cls, reading: GpuReading) -> "PackedGpuReading":
        return cls(*astuple(reading))


class StepRange(Record, frozen=True, array_like=True):
    """The job's own numbers of the first and last step that a rank has ended in a generation."""

    generation: Count
    first: Count | None = None
    last: Count | None = None


class Pulse(Message, frozen=True):
    """A rank's heartbeat, with whatever timings are due. It may be lost."""

    generation: Count
    step: Count | None = None
    """The job's own step count if it gives one, else the steps of this generation."""
    section: Name | None = None
    collectives: Annotated[dict[Name, Count], Meta(max_length=limits.PROCESS_GROUPS)] | None = None
    """How many this rank has issued, by process group. On a GPU, how many the GPU has started."""
    still: Seconds = 0
    """The time since the last step, section, ping or collective."""
    idle: Seconds = 0
    """The time without progress, for timeouts. Until a ping or step, any bytecode is progress."""
    under_way: bool = False
    """The rank has pinged or ended a section in this generation, though it may mark no steps."""
    in_collective: bool = False
    protected: bool = False
    atomic: bool = False
    recovering: bool = False
    """The rank is out of the function, and in the hooks that follow a fault."""
    first_step: Seconds | None = None
    """The time from the start of this generation to the end of its first step."""
    timings: Timings | None = None
    gpu: PackedGpuReading | None = None
    device: DeviceState | None = None
    """None unless the rank has collectives that run on a GPU."""
    copied: Count = 0
    """Bytes of state that this process has copied to the host, which is progress too."""
    steps: StepRange | None = None
    exiting: bool = False
    """The script has ended, and the interpreter waits for its threads or runs its exit handlers."""


class Health(Message, frozen=True, omit_defaults=False):
    """The result of one check. An unknown result never causes a restart."""

    check: Name
    status: Literal["pass", "fail", "unknown"]
    detail: Line = ""
    broken: Literal["process", "hardware"] | None = None
    """What must be replaced after a failure."""


class StackWanted(Message, frozen=True):
    """Asks a rank for its `Stack`."""

    with_evidence: bool = False
    """Read the flight recorder and the loader's workers too, which takes about 0.1 s."""


class Stack(Message, frozen=True):
    """The training thread's stack, innermost frame last."""

    text: Text
    standstill: Standstill | None = None
    has_evidence: bool = False
    """It answers a request for that, or is the last of a rank whose collective has failed."""
