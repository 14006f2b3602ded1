"""Checks the driver, and each GPU that CUDA would see."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from nvres.doctor.result import Result
from nvres.health import hardware, infiniband, nvml, placement
from nvres.health.hardware import HARDWARE, GpuReport
from nvres.health.placement import Card
from nvres.wire.background import BackgroundCall
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import counted

START_SECONDS = 12 * hardware.DEADLINE_SECONDS
"""Without persistence mode, the first call sets up every GPU."""
_RESET = "stop its jobs and reset it (`nvidia-smi --gpu-reset`) or reboot; if it recurs, replace it"
_THROTTLE_FIXES = {
    "thermal slowdown": "check its fans, heat sink and air flow",
    "power brake": "check its power supply and cables",
}


def check_driver() -> tuple[Result, list[Card]]:
    try:
        call = BackgroundCall(lambda: (nvml.driver(), nvml.cards()), "NVML")
        driver, cards = call.result(START_SECONDS)
    except nvml.NoDriverError as error:
        if not _bus_has_a_gpu():
            return Result("skip", "driver", f"no NVIDIA GPU on this machine: {error}"), []
        fix = "install and load NVIDIA's driver; in a container, pass the GPUs in"
        return Result("warn", "driver", f"an NVIDIA GPU is on the bus, but {error}", fix), []
    except nvml.UnavailableError as error:
        fix = "reboot if the driver was updated, else install it again; `nvidia-smi` must work"
        return Result("fail", "driver", str(error), fix), []
    except TimeoutError as error:
        return Result("fail", "driver", str(error), "look for Xid in `dmesg`, and reboot"), []
    text = driver.version or "of unknown version"
    if driver.cuda:
        text += f", for CUDA up to {driver.cuda[0]}.{driver.cuda[1]}"
    return Result("ok", "driver", f"{text}, with {counted(len(cards), 'GPU')}"), cards


def read(cards: Sequence[Card]) -> list[GpuReport]:
    return [HARDWARE.gpu(selector) for selector in placement.visible(cards, os.environ)]


def check(cards: Sequence[Card], reports: Sequence[GpuReport]) -> Iterator[Result]:
    if len(reports) < len(cards):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        left_out = counted(len(cards) - len(reports), "GPU")
        yield Result("skip", "GPUs", f"CUDA_VISIBLE_DEVICES={listed} leaves out {left_out}")
    readings = [report.reading for report in reports if report.reading]
    for selector, report in zip(placement.visible(cards, os.environ), reports, strict=True):
        reading, health = report.reading, report.gpu
        topic = label(reading) if reading else f"GPU {selector}"[:12]
        if health.status == "fail":
            yield Result("fail", topic, health.detail, _RESET)
        elif health.status == "unknown" or reading is None:
            yield Result("unknown", topic, health.detail, "see what `nvidia-smi -q` says of it")
        else:
            worries = [Result("warn", topic, *worry) for worry in _worries(reading, readings)]
            yield from worries or [Result("ok", topic, _describe(reading))]


def label(reading: GpuReading) -> str:
    """By the number that nvidia-smi shows."""
    return f"GPU {'?' if reading.index is None else reading.index}"


def _describe(gpu: GpuReading) -> str:
    parts = [
        gpu.name or gpu.uuid,
        gpu.memory_total and f"{gpu.memory_total / 2**30:.0f} GiB",
        gpu.temperature_c and f"{gpu.temperature_c} °C",
        gpu.pcie_width and f"PCIe x{gpu.pcie_width}",
        gpu.nvlinks_up and counted(gpu.nvlinks_up, "NVLink"),
        *gpu.routine_throttles,
    ]
    return ", ".join(part for part in parts if part)


def _worries(gpu: GpuReading, all_gpus: Sequence[GpuReading]) -> Iterator[tuple[str, str]]:
    for reason in gpu.alarming_throttles:
        heat = f" at {gpu.temperature_c} °C" if gpu.temperature_c else ""
        yield f"{reason}{heat}", _THROTTLE_FIXES.get(reason, "check its cooling and power supply")
    if errors := gpu.uncorrected_ecc_errors:
        yield f"{counted(errors, 'uncorrectable ECC error')} since its last reset", _RESET
    if gpu.remap_pending:
        yield "has bad memory that only a reset sets aside", _RESET
    if gpu.pcie_width and gpu.pcie_width < (gpu.max_pcie_width or 0):
        text = f"PCIe runs at x{gpu.pcie_width} of x{gpu.max_pcie_width}"
        yield text, "reseat the card, unless its slot is that narrow"
    alike = [other for other in all_gpus if other.name == gpu.name]
    most = max(other.nvlinks_up or 0 for other in alike)
    if (gpu.nvlinks_up or 0) < most:
        text = f"has {counted(gpu.nvlinks_up or 0, 'NVLink')} up where others have {most}"
        yield text, "see `nvidia-smi nvlink --status`, and that the fabric manager runs"
    highest = max(other.power_limit_w or 0 for other in alike)
    if gpu.power_limit_w and gpu.power_limit_w < highest:
        text = f"is limited to {gpu.power_limit_w:.0f} W where others have {highest:.0f} W"
        yield text, f"nvidia-smi --id={gpu.index} --power-limit={highest:.0f}"


def _bus_has_a_gpu() -> bool:
    for device in infiniband.SYSFS.glob("bus/pci/devices/*"):
        with suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == "0x10de"
            if is_nvidia and (device / "class").read_text().startswith("0x03"):
                return True
    return False
