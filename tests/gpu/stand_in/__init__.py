"""A stand-in for a GPU and NCCL, which runs on the CPU but as asynchronously as they do.

`install()` makes it torch's accelerator, with this module in the place that `torch.cuda` has.
"""

import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.gpu.stand_in import collectives, guard, tensors
from tests.gpu.stand_in.stream import STREAM, CUDAGraph, Event, graph

__all__ = ["CUDAGraph", "Event", "graph"]


def install():
    _setup_privateuseone_for_python_backend(tensors.NAME, sys.modules[__name__])
    guard.install()
    tensors.register()
    collectives.register()
    sys.setswitchinterval(0.0005)  # The stream's thread shares the GIL, which a GPU doesn't.


def work_for(seconds):
    STREAM.launch(lambda: time.sleep(seconds))


def is_available():
    return True


def is_initialized():
    return STREAM.is_started


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(index):
    STREAM.start()


def device(index):
    return nullcontext()


def memory_reserved(index):
    return int(STREAM.is_started)


def get_amp_supported_dtype():
    """Activation checkpointing asks for it, even with autocast off."""
    return [torch.bfloat16, torch.float16]


def empty_cache():
    pass


def current_stream(index=None):
    return STREAM


def Stream():
    return STREAM.bypassed


def stream(second):
    return second()


def cudart():
    return SimpleNamespace(cudaHostRegister=tensors.lock, cudaHostUnregister=tensors.unlock)


def is_current_stream_capturing():
    return STREAM.capture is not None


def synchronize(index=None):
    STREAM.synchronize()


def manual_seed(seed):
    tensors.GENERATOR.manual_seed(seed)


manual_seed_all = manual_seed


def initial_seed():
    return tensors.GENERATOR.initial_seed()


def get_rng_state(index=None):
    return tensors.GENERATOR.get_state()


def set_rng_state(state, index=None):
    tensors.GENERATOR.set_state(state)
