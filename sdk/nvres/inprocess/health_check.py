"""Hooks that decide whether this rank is fit to go on."""

import abc
from datetime import timedelta

from nvres.health import checks
from nvres.inprocess.arguments import Duration, optional_count, seconds
from nvres.inprocess.exception import HealthCheckError, RestartError
from nvres.inprocess.state import FrozenState
from nvres.rank.runtime import get_runtime
from nvres.wire.telemetry import Health

__all__ = [
    "ChainedGPUHealthCheck",
    "ChainedNVLHealthCheck",
    "ChainedNicHealthCheck",
    "CudaHealthCheck",
    "FaultCounter",
    "FaultCounterExceeded",
    "HealthCheck",
]


class HealthCheck(abc.ABC):
    """Runs before the function and after each fault, and raises if the rank is unhealthy.

    Before the function that restarts the job; after a fault it ends this rank.
    """

    @abc.abstractmethod
    def __call__(self, state: FrozenState) -> FrozenState: ...


class FaultCounterExceeded(RestartError):
    """This rank has caused more faults than `FaultCounter` allows."""


class FaultCounter(HealthCheck):
    """Ends a rank that has itself caused more than `max_rank_faults` faults."""

    def __init__(self, max_rank_faults: int | None = None) -> None:
        self.max_rank_faults = optional_count("max_rank_faults", max_rank_faults)
        self.faults_count = 0

    def __call__(self, state: FrozenState) -> FrozenState:
        if state.fn_exception is not None:
            self.faults_count += 1
            if self.max_rank_faults is not None and self.faults_count > self.max_rank_faults:
                raise FaultCounterExceeded(
                    f"fault {self.faults_count} on this rank is over "
                    f"max_rank_faults={self.max_rank_faults}"
                )
        return state


class HardwareCheck(HealthCheck):
    """Reports its own result to the collector. Only a failure raises: unknown never acts."""

    @abc.abstractmethod
    def _examine(self) -> Health: ...

    def __call__(self, state: FrozenState) -> FrozenState:
        result = self._examine()
        get_runtime().reports.health(result)
        if result.status == "fail":
            raise HealthCheckError(f"the {result.check} check failed: {result.detail}")
        return state


class CudaHealthCheck(HardwareCheck):
    """Synchronises this rank's device within `timeout`. Passes where CUDA is not initialised."""

    def __init__(self, timeout: Duration = timedelta(seconds=30)) -> None:
        self._seconds = seconds("timeout", timeout)
        self.timeout = timeout

    def _examine(self) -> Health:
        return checks.check_cuda(self._seconds)


class _DeviceCheck(HardwareCheck):
    def __init__(self, device_index: int | None = None) -> None:
        """`device_index` is CUDA's index; None is this rank's own device."""
        self.device_index = optional_count("device_index", device_index)


class ChainedGPUHealthCheck(_DeviceCheck):
    """Asks NVML whether the GPU is fit for use."""

    def _examine(self) -> Health:
        return checks.check_gpu(self.device_index)


class ChainedNVLHealthCheck(_DeviceCheck):
    """Asks NVML whether the GPU's NVLinks are up."""

    def _examine(self) -> Health:
        return checks.check_nvlink(self.device_index)


class ChainedNicHealthCheck(_DeviceCheck):
    """Reads the state of the GPU's InfiniBand link."""

    def _examine(self) -> Health:
        return checks.check_nic(self.device_index)
