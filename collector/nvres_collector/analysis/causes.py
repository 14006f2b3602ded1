"""Why a rank is slow, where its GPU, its host or its interpreter gives the reason away."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nvres.wire.telemetry import GpuReading
from nvres.wire.text import duration
from nvres_collector.analysis.arrays import Ints, mean, median, spread_out
from nvres_collector.analysis.culprits import Culprit
from nvres_collector.analysis.phrases import percent
from nvres_collector.analysis.standing import Standing
from nvres_collector.analysis.window import GC

_PEERS_ASKED = 32
_LOWER_CLOCK = 0.93
_STARVED, _HUNGRIER = 0.2, 0.1


@dataclass(frozen=True)
class Cause:
    words: str
    advice: str


def of_culprit(
    culprit: Culprit, standing: Standing, gpus: Mapping[int, GpuReading]
) -> Cause | None:
    column = culprit.column
    group = spread_out(standing.peers.of(column), _PEERS_ASKED)
    peers = group[group != column]
    on_its_gpu = culprit.aspect.kind not in ("input", "untimed")
    return (
        (_throttled(column, peers, standing, gpus) if on_its_gpu else None)
        or _collecting(culprit, peers, standing)
        or _starved(column, peers, standing)
    )


def of_job(standing: Standing, gpus: Mapping[int, GpuReading]) -> Cause | None:
    """What most ranks have in common."""
    asked = spread_out(np.arange(len(standing.seats)), _PEERS_ASKED)
    throttled = [cause for c in asked if (cause := _throttled(c, asked[:0], standing, gpus))]
    if 2 * len(throttled) > len(asked):
        return Cause(throttled[0].words, "Have the cooling and power of these hosts checked.")
    return shortage_of_cpu(standing)


def shortage_of_cpu(standing: Standing) -> Cause | None:
    share = _cpu_wait(spread_out(np.arange(len(standing.seats)), _PEERS_ASKED), standing)
    if not share >= _STARVED:
        return None
    return Cause(
        f"ranks wait for a CPU {percent(share)} of the time",
        "Give each rank and its loader's workers cores of their own, or run fewer threads.",
    )


def describe_gpu(gpu: GpuReading) -> str:
    """As in "thermal slowdown, 1,110 of 1,980 MHz, 89 °C"."""
    parts = list(gpu.throttle_reasons or ())
    if gpu.sm_clock_mhz is not None:
        most = f" of {gpu.max_sm_clock_mhz:,}" if gpu.max_sm_clock_mhz else ""
        parts.append(f"{gpu.sm_clock_mhz:,}{most} MHz")
    if gpu.temperature_c is not None:
        parts.append(f"{gpu.temperature_c} °C")
    return ", ".join(parts)


def _throttled(
    column: int, peers: Ints, standing: Standing, gpus: Mapping[int, GpuReading]
) -> Cause | None:
    gpu = gpus.get(standing.seats[column].rank)
    if gpu is None or not gpu.throttle_reasons:
        return None
    theirs = [gpus.get(standing.seats[peer].rank) for peer in peers]
    clocks = [other.sm_clock_mhz for other in theirs if other and other.sm_clock_mhz]
    if clocks and gpu.sm_clock_mhz is not None:
        explains = gpu.sm_clock_mhz < _LOWER_CLOCK * float(np.median(clocks))
    else:
        explains = bool(gpu.alarming_throttles)
    advice = "Have this GPU's cooling, power and clock settings checked, or go on without its host."
    return Cause(describe_gpu(gpu), advice) if explains else None


def _collecting(culprit: Culprit, peers: Ints, standing: Standing) -> Cause | None:
    pauses = mean(standing.window.sections[:, GC, [culprit.column, *peers]])
    own, theirs = float(pauses[0]), float(np.nan_to_num(median(pauses[1:])))
    if not own - theirs > culprit.excess / 2:
        return None
    return Cause(
        f"garbage collection pauses it for {duration(own)} a step",
        "Call gc.freeze() once the model and data are loaded, or gc.disable() and then "
        "gc.collect() on the same step on all ranks.",
    )


def _starved(column: int, peers: Ints, standing: Standing) -> Cause | None:
    own = standing.seats[column].cpu_wait_share or 0
    theirs = float(np.nan_to_num(_cpu_wait(peers, standing)))
    if own < max(_HUNGRIER + theirs, 1.5 * theirs):
        return None
    return Cause(
        f"starved of CPU, waiting for one {percent(own)} of the time",
        "Look for other busy processes on its host, and check the cores that it is bound to.",
    )


def _cpu_wait(columns: Ints, standing: Standing) -> float:
    return float(median(np.array([standing.seats[c].cpu_wait_share for c in columns], float)))
