"""Decides which device is a rank's own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True)
class Card:
    """A GPU in NVML's list. One that is lost has only its index."""

    index: int
    uuid: str | None = None
    name: str | None = None


def local_rank(environment: Mapping[str, str]) -> int | None:
    text = environment.get("LOCAL_RANK") or environment.get("SLURM_LOCALID", "")
    return int(text) if text.isdecimal() else None


def own_index(in_use: Collection[int], local: int | None) -> int | None:
    """Among the CUDA devices on which the process has a context."""
    if local in in_use:
        return local
    # A context on device 0 beside another is usually an accident.
    return min(in_use, key=lambda index: (index == 0, index), default=None)


def visible(cards: Sequence[Card], environment: Mapping[str, str]) -> list[str | int]:
    """What CUDA's devices will be once it is initialised: UUIDs, or NVML's index of a lost card."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    entries = [str(card.index) for card in cards] if listed is None else listed.split(",")
    found = (_resolve(entry.strip(), cards) for entry in entries)
    # CUDA ignores everything from the first entry that names no device.
    return [each for each in takewhile(lambda each: each is not None, found) if each is not None]


def order_is_known(cards: Sequence[Card], environment: Mapping[str, str]) -> bool:
    """CUDA counts the fastest card first, and NVML counts along the bus."""
    return (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or environment.get("CUDA_VISIBLE_DEVICES", "").startswith(("GPU-", "MIG-"))
        or len({card.name for card in cards if card.name}) <= 1
    )


def _resolve(entry: str, cards: Sequence[Card]) -> str | int | None:
    if entry.startswith("MIG-"):
        return entry
    if entry.startswith("GPU-"):
        matches = [card for card in cards if card.uuid and card.uuid.startswith(entry)]
    else:
        matches = [card for card in cards if str(card.index) == entry]
    return (matches[0].uuid or matches[0].index) if len(matches) == 1 else None
