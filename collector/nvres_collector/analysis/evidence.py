"""What a detector is given, and the words and explanations that detectors share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nvres.wire.base import Symptom
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import clip, duration, plain
from nvres.wire.views import Finding
from nvres_collector.analysis.comparison import GC, StepProfile
from nvres_collector.analysis.measurements import Culprit, Measurements
from nvres_collector.analysis.shared_losses import Loss
from nvres_collector.analysis.statistics import Ints, mean, median, spread_out
from nvres_collector.control.status import Hang, ProcessStatus

_S = TypeVar("_S", bound=Symptom)
NO_RANK_AT_FAULT = "No rank is at fault, and a restart would not help."
_OF_HARDWARE = frozenset({"thermal slowdown", "power brake"})
"""The throttle reasons that neither a script nor a setting causes."""
_NAME_CHARS = 60
_ALIKE = 0.9
_PEERS_ASKED = 32
_LOWER_CLOCK = 0.93
_STARVED, _MORE_STARVED = 0.2, 0.1


@dataclass(frozen=True)
class Evidence:
    """A job at one moment. For a recorded run or a CSV there are only `measurements`."""

    measurements: Measurements
    """Who is slow, and where each rank's step goes."""
    gpus: Mapping[int, GpuReading]
    """By active rank."""
    ranks: tuple[ProcessStatus, ...] = ()
    """Each process, with its last pulse, health and stack. A spare's `rank` is None."""
    hang: Hang | None = None
    previous: tuple[Finding, ...] = ()
    """The findings of the pass before, about a second ago."""
    generation: int = 0
    verdict: Finding | None = None
    """The hang or the death that the job has failed of."""

    def symptoms(self, kind: type[_S]) -> dict[int, _S]:
        """The newest that each rank has sent in this generation. A rank that is out keeps its."""
        found = ((rank.label, rank.symptom(kind)) for rank in self.ranks if rank.symptoms)
        return {rank: one for rank, one in found if one and one.generation == self.generation}

    def are_all(self, ranks: Sequence[int]) -> bool:
        """Or nearly all. A rank that has died counts if it trained in this generation."""
        trained = sum(
            each.rank is not None or bool(each.pulse and each.pulse.step) for each in self.ranks
        )
        return len(ranks) >= _ALIKE * trained

    def held(self, kind: str, rank: int | None = None) -> bool:
        """Whether the pass before found this kind, and for this rank if one is given.

        A lower threshold for a finding that holds already keeps it from flickering.
        """
        return any(e.kind == kind and (rank is None or rank in e.ranks) for e in self.previous)


def percent(share: float) -> str:
    return f"{share:.0%}"


def slower(share: float) -> str:
    return f"{percent(share)} slower" if share < 0.995 else f"{1 + share:.1f}× as slow"


def name(text: str | None) -> str:
    return "(unnamed)" if text is None else plain(clip(text, _NAME_CHARS))


@dataclass(frozen=True)
class Explanation:
    """Why something is slow, where a GPU, a host or the interpreter gives the reason away."""

    words: str
    advice: str
    blames_host: bool = True
    is_hardware: bool = False


def explain_culprit(
    culprit: Culprit, profile: StepProfile, gpus: Mapping[int, GpuReading]
) -> Explanation | None:
    column = culprit.column
    group = spread_out(profile.peers.of(column), _PEERS_ASKED)
    peers = group[group != column]
    on_its_gpu = culprit.aspect.kind not in ("input", "untimed")
    return (
        (_throttled(column, peers, profile, gpus) if on_its_gpu else None)
        or _collecting(culprit, peers, profile)
        or _starved(column, peers, profile)
    )


def explain_job(profile: StepProfile, gpus: Mapping[int, GpuReading]) -> Explanation | None:
    """Looks for a reason that most ranks have in common."""
    asked = spread_out(np.arange(len(profile.ranks)), _PEERS_ASKED)
    throttled = [cause for c in asked if (cause := _throttled(c, asked[:0], profile, gpus))]
    if 2 * len(throttled) > len(asked):
        return Explanation(throttled[0].words, "Have the cooling and power of these hosts checked.")
    return shortage_of_cpu(profile)


def shortage_of_cpu(profile: StepProfile) -> Explanation | None:
    share = _cpu_wait(spread_out(np.arange(len(profile.ranks)), _PEERS_ASKED), profile)
    if not share >= _STARVED:
        return None
    return Explanation(
        f"ranks wait for a CPU {percent(share)} of the time",
        "Give each rank and its loader's workers cores of their own, or run fewer threads.",
    )


def describe_loss(who_waits: str, loss: Loss, measured: Measurements) -> str:
    clock = f", on the {'GPU' if loss.on_gpu else 'CPU'} clock" * measured.knows_clock
    return (
        f"{who_waits} {duration(loss.lost)} of a step of {duration(loss.step)}{clock}, "
        f"over {loss.samples} samples"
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
    column: int, peers: Ints, profile: StepProfile, gpus: Mapping[int, GpuReading]
) -> Explanation | None:
    gpu = gpus.get(profile.ranks[column].rank)
    if gpu is None or not gpu.throttle_reasons:
        return None
    theirs = [gpus.get(profile.ranks[peer].rank) for peer in peers]
    clocks = [other.sm_clock_mhz for other in theirs if other and other.sm_clock_mhz]
    if clocks and gpu.sm_clock_mhz is not None:
        explains = gpu.sm_clock_mhz < _LOWER_CLOCK * float(np.median(clocks))
    else:
        explains = bool(gpu.alarming_throttles)
    advice = "Have this GPU's cooling, power and clock settings checked."
    is_hardware = not _OF_HARDWARE.isdisjoint(gpu.throttle_reasons)
    return Explanation(describe_gpu(gpu), advice, is_hardware=is_hardware) if explains else None


def _collecting(culprit: Culprit, peers: Ints, profile: StepProfile) -> Explanation | None:
    pauses = mean(profile.window.sections[:, GC, [culprit.column, *peers]])
    own, theirs = float(pauses[0]), float(np.nan_to_num(median(pauses[1:])))
    if not own - theirs > culprit.excess / 2:
        return None
    return Explanation(
        f"garbage collection pauses it for {duration(own)} a step",
        "Call gc.freeze() once the model and data are loaded, or gc.disable() and then "
        "gc.collect() on the same step on all ranks.",
        blames_host=False,
    )


def _starved(column: int, peers: Ints, profile: StepProfile) -> Explanation | None:
    own = profile.ranks[column].cpu_wait_share or 0
    theirs = float(np.nan_to_num(_cpu_wait(peers, profile)))
    if own < max(_MORE_STARVED + theirs, 1.5 * theirs):
        return None
    return Explanation(
        f"starved of CPU, waiting for one {percent(own)} of the time",
        "Look for other busy processes on its host, and check the cores that it is bound to.",
    )


def _cpu_wait(columns: Ints, profile: StepProfile) -> float:
    return float(median(np.array([profile.ranks[c].cpu_wait_share for c in columns], float)))
