"""Which of a GPU's `throttle_reasons` are a sign of trouble."""

from nvres.wire.telemetry import GpuReading

_ROUTINE = frozenset({"power cap", "clock setting", "sync boost"})
"""Healthy GPUs show these under load, or because their owner set them so."""


def routine(gpu: GpuReading) -> list[str]:
    return [reason for reason in gpu.throttle_reasons or () if reason in _ROUTINE]


def alarming(gpu: GpuReading) -> list[str]:
    return [reason for reason in gpu.throttle_reasons or () if reason not in _ROUTINE]
