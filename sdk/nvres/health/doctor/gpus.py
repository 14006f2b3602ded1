"""Checks the driver, and the health and speed of each GPU that CUDA would see."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nvres.health import hardware, infiniband, nvml
from nvres.health.doctor import Result
from nvres.health.hardware import HARDWARE, GpuReport
from nvres.health.nvml import Card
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

MATMUL_COMMAND = (sys.executable, "-m", "nvres.health.doctor.matmul")
MATMUL_SECONDS = 120.0
_OUTLIER_BELOW = 0.9
_IDLE_BYTES = 2 * 2**30
_TEST_FURTHER = "keep jobs off it, and run NVIDIA's diagnostics on it (`dcgmi diag -r 3`)"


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


def read_gpus(cards: Sequence[Card]) -> list[GpuReport]:
    return [HARDWARE.gpu(selector) for selector in nvml.visible_devices(cards, os.environ)]


def check_gpus(cards: Sequence[Card], reports: Sequence[GpuReport]) -> Iterator[Result]:
    if len(reports) < len(cards):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        left_out = counted(len(cards) - len(reports), "GPU")
        yield Result("skip", "GPUs", f"CUDA_VISIBLE_DEVICES={listed} leaves out {left_out}")
    readings = [report.reading for report in reports if report.reading]
    for selector, report in zip(nvml.visible_devices(cards, os.environ), reports, strict=True):
        reading, health = report.reading, report.gpu
        topic = _label(reading) if reading else f"GPU {selector}"[:12]
        if health.status == "fail":
            yield Result("fail", topic, health.detail, _RESET)
        elif health.status == "unknown" or reading is None:
            yield Result("unknown", topic, health.detail, "see what `nvidia-smi -q` says of it")
        else:
            warnings = [Result("warn", topic, *warning) for warning in _warnings(reading, readings)]
            yield from warnings or [Result("ok", topic, _describe(reading))]


def _label(reading: GpuReading) -> str:
    """Names a GPU by the number that nvidia-smi shows."""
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


def _warnings(gpu: GpuReading, all_gpus: Sequence[GpuReading]) -> Iterator[tuple[str, str]]:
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


def check_speed(gpus: Sequence[GpuReading]) -> Iterator[Result]:
    """Times a short matrix product on each idle GPU, in a process that may crash or hang."""
    if len(gpus) < 2:
        return
    idle = [gpu for gpu in gpus if _is_idle(gpu)]
    if others := [_label(gpu) for gpu in gpus if gpu not in idle]:
        yield Result("skip", "speed", f"leaves alone what may be in use: {', '.join(others)}")
    if len(idle) < 2:
        return
    with ThreadPoolExecutor(len(idle)) as pool:
        outcomes = dict(zip(idle, pool.map(_measure, idle), strict=True))
    yield from (outcome for outcome in outcomes.values() if isinstance(outcome, Result))
    yield from _compare_speeds(
        {gpu: rate for gpu, rate in outcomes.items() if isinstance(rate, float)}
    )


def _compare_speeds(rates: Mapping[GpuReading, float]) -> Iterator[Result]:
    """Compares each GPU's operations per second with the others of its model."""
    for name in dict.fromkeys(gpu.name for gpu in rates):
        alike = {gpu: rate for gpu, rate in rates.items() if gpu.name == name}
        if len(alike) == 1:
            [(gpu, rate)] = alike.items()
            yield Result("skip", "speed", f"{_label(gpu)} does {_tflops(rate)}, and has no peer")
            continue
        typical = statistics.median_high(alike.values())
        slow = {gpu: rate for gpu, rate in alike.items() if rate < _OUTLIER_BELOW * typical}
        for gpu, rate in slow.items():
            text = (
                f"{_label(gpu)} is an outlier: {_tflops(rate)}, "
                f"{1 - rate / typical:.0%} below its peers' {_tflops(typical)}"
            )
            yield Result(
                "fail", "speed", text, f"check its cooling and power; else {_TEST_FURTHER}"
            )
        if not slow:
            spread = f"{min(alike.values()) / 1e12:,.0f} to {_tflops(max(alike.values()))}"
            yield Result("ok", "speed", f"{counted(len(alike), 'GPU')} ({name}) do {spread}")


def _is_idle(gpu: GpuReading) -> bool:
    """False where NVML cannot tell, as under MIG, since the test might slow somebody's job."""
    if gpu.utilization is None or gpu.memory_used is None:
        return False
    return gpu.utilization < 0.1 and gpu.memory_used < _IDLE_BYTES


def _measure(gpu: GpuReading) -> float | Result:
    def failure(what: str) -> Result:
        return Result("fail", "speed", f"{_label(gpu)} {what}", _TEST_FURTHER)

    child = subprocess.Popen(
        MATMUL_COMMAND,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, stderr = child.communicate(timeout=MATMUL_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One stuck in the driver does not die.
            child.communicate(timeout=1)
        return failure(f"did not finish a matrix product in {MATMUL_SECONDS:g} s")
    if child.returncode:
        errors = [line for line in stderr.splitlines() if "Error" in line.partition(":")[0]]
        why = errors[-1] if errors else f"exit code {child.returncode}"
        return failure(f"could not run a matrix product: {why}")
    rate, is_right = json.loads(output.splitlines()[-1])
    return float(rate) if is_right else failure("got a matrix product wrong")


def _tflops(rate: float) -> str:
    return f"{rate / 1e12:,.0f} TFLOPS"
