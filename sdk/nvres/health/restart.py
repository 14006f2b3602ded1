"""The checks that run at every restart."""

from nvres.device import initialized
from nvres.health.checks import check_cuda
from nvres.health.hardware import HARDWARE
from nvres.wire.telemetry import Health


def check_all() -> list[Health]:
    """Called on the training thread. Bounded in time, and instant where there is no hardware.

    Bad hardware comes first in the list, since it also explains a broken process.
    """
    # The GPU is read after the wait for it, which may be what brings its fault to light.
    cuda = check_cuda() if initialized() else None
    gpu = HARDWARE.own_gpu()
    results = [*(gpu.results if gpu else ()), cuda, HARDWARE.nic(gpu)]
    return [result for result in results if result]
