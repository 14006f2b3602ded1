"""The one adapter to NVML. Any call here may hang, so callers use a `BackgroundCall`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from nvres.health.gpu_record import GpuSample
from nvres.wire import limits
from nvres.wire.errors import NvresError
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import clip

_LOST = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU is lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the GPU needs a reset",
}
_ABSENT = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 was not found",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_THROTTLES = {
    "thermal slowdown": 0x20 | 0x40,
    "power brake": 0x80,
    "power cap": 0x4,
    "clock setting": 0x2,
    "sync boost": 0x10,
}
_HARDWARE_SLOWDOWN, _ITS_KNOWN_CAUSES = 0x8, 0x40 | 0x80
# Bindings older than the driver lack these names, though they can carry the numbers.
_RECOVERY_FIELD = 230
_RECOVERY_ACTIONS = (
    "none",
    "reset",
    "reboot",
    "drain peer-to-peer traffic",
    "drain and reset",
    "recover the IMEX domain",
    "bus reset",
    "system reboot",
)
_EVERY_INSTANCE = 0xFFFFFFFF
_EVENTS_PER_SAMPLE = 256


class UnavailableError(NvresError):
    """NVML can't say. That is no verdict on any GPU."""


class NoDriverError(UnavailableError):
    pass


class LostError(NvresError):
    pass


@dataclass(frozen=True)
class Card:
    """A GPU in NVML's list. One that is lost has only its index."""

    index: int
    uuid: str | None = None
    name: str | None = None


def describe_driver() -> str:
    _initialise()
    version = _optional("nvmlSystemGetDriverVersion") or "of unknown version"
    cuda = _optional("nvmlSystemGetCudaDriverVersion")
    return f"{version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}" if cuda else version


def cards() -> list[Card]:
    _initialise()
    found = []
    for index in range(_optional("nvmlDeviceGetCount") or 0):
        handle = _optional("nvmlDeviceGetHandleByIndex", index)
        uuid = handle and _optional("nvmlDeviceGetUUID", handle)
        name = handle and _optional("nvmlDeviceGetName", handle)
        found.append(Card(index, uuid or None, name or None))
    return found


def visible_devices(cards: Sequence[Card], environment: Mapping[str, str]) -> list[str | int]:
    """What CUDA's devices will be once it is initialised: UUIDs, or NVML's index of a lost card."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    entries = [str(card.index) for card in cards] if listed is None else listed.split(",")
    found: list[str | int] = []
    for entry in map(str.strip, entries):
        if entry.startswith("MIG-"):
            found.append(entry)
            continue
        if entry.startswith("GPU-"):
            matches = [card for card in cards if card.uuid and card.uuid.startswith(entry)]
        else:
            matches = [card for card in cards if str(card.index) == entry]
        if len(matches) != 1:
            break  # CUDA ignores everything from the first entry that names no device.
        found.append(matches[0].uuid or matches[0].index)
    return found


def order_is_known(cards: Sequence[Card], environment: Mapping[str, str]) -> bool:
    """CUDA counts the fastest card first, and NVML counts along the bus."""
    return (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or environment.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
        or len({card.name for card in cards if card.name}) <= 1
    )


class Gpu:
    """A card or a MIG slice, by its UUID or NVML's index."""

    def __init__(self, selector: str | int) -> None:
        _initialise()
        self._lost: str | None = None
        self._own = self._card = _find(selector)  # They differ for a MIG slice.
        self._instance: int | None = None
        if self._ask("IsMigDeviceHandle"):
            self._instance = self._ask("GetGpuInstanceId")
            self._card = self._ask("GetDeviceHandleFromMigDeviceHandle") or self._own
        uuid = self._ask("GetUUID", of=self._own) or str(selector)
        name = self._ask("GetName", of=self._own)
        self._uuid = clip(uuid, limits.NAME_CHARS)
        self._name = name and clip(name, limits.NAME_CHARS)
        self._index = self._ask("GetIndex")
        pci = self._ask("GetPciInfo")
        self.pci_address = pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self._links = list(self._link_states(range(pynvml.NVML_NVLINK_MAX_LINKS)))
        self._events = self._subscribe()

    def sample(self) -> GpuSample:
        ask, sm, die = self._ask, pynvml.NVML_CLOCK_SM, pynvml.NVML_TEMPERATURE_GPU
        memory = ask("GetMemoryInfo", pynvml.nvmlMemory_v2, of=self._own)
        memory = memory or ask("GetMemoryInfo", of=self._own)
        busy = ask("GetUtilizationRates", of=self._own)
        rows = ask("GetRemappedRows")
        pending = rows[2] if rows else ask("GetRetiredPagesPendingStatus")
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        reading = GpuReading(
            uuid=self._uuid,
            name=self._name,
            index=self._index,
            utilization=busy.gpu / 100 if busy and busy.gpu <= 100 else None,
            memory_used=_count(memory and memory.used),
            memory_total=_count(memory and memory.total),
            sm_clock_mhz=ask("GetClockInfo", sm),
            max_sm_clock_mhz=ask("GetMaxClockInfo", sm),
            temperature_c=_count(self._ask_with_fallback("GetTemperatureV", "GetTemperature", die)),
            power_w=_watts(ask("GetPowerUsage")),
            power_limit_w=_watts(ask("GetEnforcedPowerLimit")),
            throttle_reasons=self._throttle_reasons(),
            uncorrected_ecc_errors=_count(ask("GetTotalEccErrors", *uncorrected)),
            remapped_rows=rows[0] + rows[1] if rows else None,
            remap_pending=None if pending is None else bool(pending),
            remap_failed=bool(rows[3]) if rows else None,
            pcie_width=ask("GetCurrPcieLinkWidth"),
            max_pcie_width=ask("GetMaxPcieLinkWidth"),
            recovery_action=self._recovery_action(),
            xids=self._new_xids(),  # Last, so that they explain whatever was read above.
        )
        return GpuSample(reading, self._link_states(self._links), self._lost)

    def _ask(self, query: str, *arguments: object, of: Any = None) -> Any:
        """None for whatever this card, driver or binding does not offer."""
        name = f"nvmlDevice{query}"
        return _optional(name, of or self._card, *arguments, on_error=self._note_if_lost)

    def _note_if_lost(self, code: int) -> None:
        self._lost = self._lost or _LOST.get(code)

    def _ask_with_fallback(self, query: str, older_query: str, *arguments: object) -> Any:
        answer = self._ask(query, *arguments)
        return self._ask(older_query, *arguments) if answer is None else answer

    def _link_states(self, links: Sequence[int]) -> dict[int, bool]:
        states = {link: self._ask("GetNvLinkState", link) for link in links}
        return {link: bool(state) for link, state in states.items() if state is not None}

    def _throttle_reasons(self) -> tuple[str, ...] | None:
        bits = self._ask_with_fallback(
            "GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"
        )
        if bits is None:
            return None
        words = tuple(word for word, mask in _THROTTLES.items() if bits & mask)
        unexplained = bits & _HARDWARE_SLOWDOWN and not bits & _ITS_KNOWN_CAUSES
        return ("hardware slowdown", *words) if unexplained else words

    def _recovery_action(self) -> str | None:
        fields = self._ask("GetFieldValues", [_RECOVERY_FIELD])
        # An unsupported field raises nothing and reads 0, which would mean healthy.
        if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        action: int = fields[0].value.uiVal
        return dict(enumerate(_RECOVERY_ACTIONS)).get(action, f"recovery action {action}")

    def _subscribe(self) -> Any:
        events = _optional("nvmlEventSetCreate")
        if events:
            try:
                pynvml.nvmlDeviceRegisterEvents(
                    self._card, pynvml.nvmlEventTypeXidCriticalError, events
                )
            except pynvml.NVMLError:
                _optional("nvmlEventSetFree", events)
                return None
        return events

    def _new_xids(self) -> tuple[int, ...]:
        found = []
        for _ in range(_EVENTS_PER_SAMPLE if self._events else 0):
            # Its errors are not noted: a wait reports the loss of any GPU of the host.
            event = _optional("nvmlEventSetWait_v2", self._events, 0)
            if event is None:
                break
            concerned = event.gpuInstanceId
            ours = self._instance in (None, concerned) or concerned == _EVERY_INSTANCE
            if ours and _count(event.eventData):
                found.append(event.eventData)
        return tuple(found)


def _initialise() -> None:
    """Never undone. NVML counts its users, so NCCL's and the script's own use are unaffected."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            raise NoDriverError(_ABSENT[error.value]) from None
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise UnavailableError(
                "libnvidia-ml and the loaded NVIDIA driver are of different versions"
            ) from None
        raise UnavailableError(f"NVML cannot start: {error}") from None


def _find(selector: str | int) -> Any:
    if isinstance(selector, int):
        try:
            return pynvml.nvmlDeviceGetHandleByIndex(selector)
        except pynvml.NVMLError as error:
            if error.value in _LOST:
                raise LostError(_LOST[error.value]) from None
            raise UnavailableError(f"NVML cannot open GPU {selector}: {error}") from None
    bare = not selector.startswith(("GPU-", "MIG-"))
    uuids = [f"GPU-{selector}", f"MIG-{selector}"] if bare else [selector]
    for uuid in uuids:
        if handle := _optional("nvmlDeviceGetHandleByUUID", uuid):
            return handle
    # The search by UUID gives up at the first lost GPU, which may be somebody else's.
    for card in cards():
        if card.uuid in uuids:
            return _find(card.index)
    raise UnavailableError(f"NVML does not find the GPU {selector}")


def _optional(name: str, *arguments: object, on_error: Callable[[int], None] | None = None) -> Any:
    try:
        return getattr(pynvml, name)(*arguments) if hasattr(pynvml, name) else None
    except pynvml.NVMLError as error:
        if on_error:
            on_error(error.value)
        return None
    except UnicodeDecodeError:  # Some drivers give a name that is no text.
        return None


def _count(value: int | None) -> int | None:
    """Drivers mark a missing value with all bits set, which the wire would refuse."""
    return value if value is not None and 0 <= value <= 2**53 else None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000
