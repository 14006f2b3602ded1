"""Compares GPUs by a short matrix product, each in a process that may crash or hang."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nvres.doctor.gpus import label
from nvres.doctor.result import Result
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import counted

COMMAND = (sys.executable, "-m", "nvres.doctor.product")
PATIENCE_SECONDS = 120.0
_OUTLIER_BELOW = 0.9
_IDLE_BYTES = 2 * 2**30
_TOPIC = "speed"
_TEST_FURTHER = "keep jobs off it, and run NVIDIA's diagnostics on it (`dcgmi diag -r 3`)"


def check(gpus: Sequence[GpuReading]) -> Iterator[Result]:
    if len(gpus) < 2:
        return
    idle = [gpu for gpu in gpus if _is_idle(gpu)]
    if others := [label(gpu) for gpu in gpus if gpu not in idle]:
        yield Result("skip", _TOPIC, f"leaves alone what may be in use: {', '.join(others)}")
    if len(idle) < 2:
        return
    with ThreadPoolExecutor(len(idle)) as pool:
        outcomes = dict(zip(idle, pool.map(_measure, idle), strict=True))
    yield from (outcome for outcome in outcomes.values() if isinstance(outcome, Result))
    yield from compare({gpu: rate for gpu, rate in outcomes.items() if isinstance(rate, float)})


def compare(rates: Mapping[GpuReading, float]) -> Iterator[Result]:
    """Each GPU against the others of its model, in operations per second."""
    for name in dict.fromkeys(gpu.name for gpu in rates):
        alike = {gpu: rate for gpu, rate in rates.items() if gpu.name == name}
        if len(alike) == 1:
            [(gpu, rate)] = alike.items()
            yield Result("skip", _TOPIC, f"{label(gpu)} does {_tflops(rate)}, and has no peer")
            continue
        typical = statistics.median_high(alike.values())
        slow = {gpu: rate for gpu, rate in alike.items() if rate < _OUTLIER_BELOW * typical}
        for gpu, rate in slow.items():
            text = (
                f"{label(gpu)} is an outlier: {_tflops(rate)}, "
                f"{1 - rate / typical:.0%} below its peers' {_tflops(typical)}"
            )
            yield Result("fail", _TOPIC, text, f"check its cooling and power; else {_TEST_FURTHER}")
        if not slow:
            spread = f"{min(alike.values()) / 1e12:,.0f} to {_tflops(max(alike.values()))}"
            yield Result("ok", _TOPIC, f"{counted(len(alike), 'GPU')} ({name}) do {spread}")


def _is_idle(gpu: GpuReading) -> bool:
    """Where NVML can't tell, as under MIG, somebody's job might be slowed."""
    if gpu.utilization is None or gpu.memory_used is None:
        return False
    return gpu.utilization < 0.1 and gpu.memory_used < _IDLE_BYTES


def _measure(gpu: GpuReading) -> float | Result:
    def failure(what: str) -> Result:
        return Result("fail", _TOPIC, f"{label(gpu)} {what}", _TEST_FURTHER)

    child = subprocess.Popen(
        COMMAND,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, complaint = child.communicate(timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # One stuck in the driver does not die.
            child.communicate(timeout=1)
        return failure(f"did not finish a matrix product in {PATIENCE_SECONDS:g} s")
    if child.returncode:
        errors = [line for line in complaint.splitlines() if "Error" in line.partition(":")[0]]
        why = errors[-1] if errors else f"exit code {child.returncode}"
        return failure(f"could not run a matrix product: {why}")
    rate, is_right = json.loads(output.splitlines()[-1])
    return float(rate) if is_right else failure("got a matrix product wrong")


def _tflops(rate: float) -> str:
    return f"{rate / 1e12:,.0f} TFLOPS"
