"""The invented numbers: hosts of 8 GPUs, a pipeline, and one GPU that overheats."""

import random

from nvres.wire import limits
from nvres.wire.telemetry import GpuReading, SectionKind, Step, Timings

GPUS_PER_HOST = 8
CHECKPOINT_EVERY = 10
_SECTIONS: tuple[tuple[str, SectionKind], ...] = (
    ("data", "input"),
    ("forward", "work"),
    ("backward", "work"),
    ("optimizer", "work"),
    ("collectives", "wait"),
)
_DATA, _COMPUTE = 0.02, (0.27, 0.54, 0.07)
"""Shares of a healthy step. The rest is spent in collectives."""
_FULL_MHZ, _THROTTLED_MHZ = 1980, 1320
_GIB = 2**30


class Cluster:
    """All ranks step together, at the pace of the slowest. A rank here is an initial rank."""

    def __init__(self, size: int, healthy_step_seconds: float = 0.5) -> None:
        self.size = size
        self.straggler = size * 5 // 8 if size > 1 else None
        self.generation: int | None = None
        self.step_seconds = self._healthy_step = healthy_step_seconds
        self._stages = 4 if size >= 4 * GPUS_PER_HOST else 1
        self._began = 0.0
        self._first_number = 0
        self._random = random.Random(0)
        self._throttled = self.straggler is not None

    def host(self, rank: int) -> str:
        return f"sim{rank // GPUS_PER_HOST:04}"

    def lose(self, rank: int) -> None:
        self._throttled &= rank != self.straggler

    def begin(self, generation: int, now: float) -> None:
        """Start a generation, from the last checkpoint."""
        if self.generation is not None:
            done = self.number(self.steps(now))
            self._first_number = done - done % CHECKPOINT_EVERY
        self.generation, self._began = generation, now
        slowdown = _FULL_MHZ / _THROTTLED_MHZ if self._throttled else 1
        self.step_seconds = self._healthy_step * (1 + sum(_COMPUTE) * (slowdown - 1))

    def steps(self, now: float) -> int:
        """Those finished in this generation."""
        return int((now - self._began) / self.step_seconds)

    def number(self, steps: int) -> int:
        """The job's own step count after so many steps of this generation."""
        return self._first_number + steps

    def timings(self, rank: int, indices: range) -> Timings | None:
        kept = indices[-limits.STEPS_PER_BATCH :]
        if not kept:
            return None
        stage = rank * self._stages // self.size
        return Timings(
            _SECTIONS,
            tuple(self._step(rank, index) for index in kept),
            group=f"stage {stage}" if self._stages > 1 else None,
            dropped=len(indices) - len(kept),
        )

    def gpu(self, rank: int) -> GpuReading:
        hot, jitter = rank == self.straggler, self._random.random()
        return GpuReading(
            uuid=f"GPU-simulated-{rank}",
            name="simulated GPU",
            index=rank % GPUS_PER_HOST,
            utilization=0.95 + 0.05 * jitter,
            memory_used=(60 + rank % 3) * _GIB,
            memory_total=80 * _GIB,
            sm_clock_mhz=_THROTTLED_MHZ if hot else _FULL_MHZ,
            max_sm_clock_mhz=_FULL_MHZ,
            temperature_c=round((88 if hot else 58 + rank * 7 % 11) + 2 * jitter),
            power_w=(430 if hot else 600) + 50 * jitter,
            power_limit_w=700,
            throttle_reasons=("thermal slowdown",) if hot else (),
            uncorrected_ecc_errors=0,
        )

    def _step(self, rank: int, index: int) -> Step:
        noise, number = self._random.random, self.number(index + 1)
        scale = self._healthy_step * (_FULL_MHZ / _THROTTLED_MHZ if rank == self.straggler else 1)
        busy = [self._healthy_step * _DATA * (0.9 + 0.2 * noise())]
        busy += [scale * share * (0.985 + 0.03 * noise()) for share in _COMPUTE]
        seconds = (*busy, self.step_seconds - sum(busy))
        return Step(
            index,
            seconds,
            wall=self.step_seconds,
            number=number,
            loss=2 + 9 / (1 + number / 40) ** 0.5 + 0.05 * noise(),
            gpu_seconds=(0.0, *seconds[1:]),
            gpu_wall=self.step_seconds,
        )
