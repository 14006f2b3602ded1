"""With several GPUs in the host, of which the current one is another rank's."""

import sys
from types import SimpleNamespace

import pytest
import torch

from nvres import device
from nvres.training.state.values import ObjectState
from tests.support.fake_cuda import FakeCuda


@pytest.fixture
def cuda(monkeypatch):
    cuda = FakeCuda(own_device=2, current_device=0)
    cuda.waited = []
    cuda.current_stream = lambda index: SimpleNamespace(
        synchronize=lambda: cuda.waited.append(index)
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    yield cuda
    assert cuda.violations == []


def test_only_the_rank_s_own_device_is_waited_for(cuda):
    device.wait()
    assert cuda.waited == [2]


def test_where_the_allocator_keeps_no_count_the_driver_is_asked(cuda, monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    cuda.memory_reserved = refuse
    devices = [SimpleNamespace(index=index, in_use=index == 2) for index in range(4)]
    monkeypatch.setattr("nvres.device.cuda_devices", lambda: devices)
    device.wait()
    assert cuda.waited == [2]


def test_a_capture_is_not_broken_by_waiting(cuda):
    cuda.is_current_stream_capturing = lambda: True
    device.wait()
    assert cuda.waited == []


def test_kept_state_goes_back_to_the_rank_s_own_device(cuda, monkeypatch):
    loaded = {}
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, place: place)
    part = ObjectState(
        {"average": ("nvres.tensor", "average", "cuda")}, {"average": torch.ones(1)}, {}
    )
    part.load_into(SimpleNamespace(load_state_dict=loaded.update))
    assert loaded == {"average": torch.device("cuda", 2)}
