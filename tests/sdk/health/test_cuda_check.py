import sys
import threading
from types import SimpleNamespace

import pytest

from nvres.device import CudaDevice
from nvres.health import checks, hardware
from nvres.health.hardware import GpuReport, Hardware
from nvres.wire.telemetry import Health

ASSERT = RuntimeError("CUDA error: device-side assert triggered\nCompile with TORCH_USE_CUDA_DSA")


@pytest.fixture
def cuda(monkeypatch):
    """A double of torch.cuda, in a process with a context on device 2 alone."""

    def synchronize(index):
        double.synchronised.append(index)
        double.free.wait()
        if double.errors:
            raise double.errors.pop()

    double = SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        current_device=lambda: 0,
        synchronize=synchronize,
        synchronised=[],
        errors=[],
        free=threading.Event(),
        devices=[CudaDevice(index, str(index), index == 2) for index in range(4)],
        hardware=Hardware(),
    )
    double.free.set()
    monkeypatch.setitem(sys.modules, "torch.cuda", double)
    monkeypatch.setattr(hardware, "cuda_is_loaded", lambda: True)
    monkeypatch.setattr(hardware, "cuda_devices", lambda: double.devices)
    monkeypatch.setattr(checks, "HARDWARE", double.hardware)
    monkeypatch.setenv("LOCAL_RANK", "1")
    yield double
    double.free.set()


def test_only_a_device_with_a_context_is_touched(cuda):
    assert checks.check_cuda() == Health("cuda", "pass")
    assert cuda.synchronised == [2, 2]
    cuda.devices = [CudaDevice(0, "0", in_use=False)]
    assert checks.check_cuda() == Health("cuda", "pass")
    cuda.devices, cuda.is_initialized = [CudaDevice(0, "0", in_use=True)], lambda: False
    assert checks.check_cuda() == Health("cuda", "pass")
    assert cuda.synchronised == [2, 2]


def test_torch_s_device_serves_where_the_driver_cannot_be_asked(cuda):
    cuda.devices = None
    assert checks.check_cuda() == Health("cuda", "pass")
    assert cuda.synchronised == [0, 0]


def test_only_an_error_that_sticks_needs_a_new_process(cuda):
    cuda.errors = [RuntimeError("CUDA error: out of memory")]
    assert checks.check_cuda() == Health("cuda", "pass")
    cuda.errors = [ASSERT, ASSERT]
    detail = "CUDA error: device-side assert triggered"
    assert checks.check_cuda() == Health("cuda", "fail", detail, "process")


def test_a_kernel_that_never_ends_needs_a_new_process(cuda):
    cuda.free.clear()
    detail = "the GPU's work did not end in 0.05 s"
    assert checks.check_cuda(0.05) == Health("cuda", "fail", detail, "process")


def test_bad_hardware_is_named_before_the_process_that_it_broke(cuda):
    cuda.errors = [ASSERT, ASSERT]
    cuda.hardware.gpu = lambda _: GpuReport(Health("gpu", "fail", "Xid 79", "hardware"))
    assert [result.broken for result in checks.check_all()][:2] == ["hardware", "process"]
