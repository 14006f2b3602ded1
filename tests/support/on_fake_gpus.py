"""For a process that runs on a `fake_gpus.Host`."""

import ctypes
import importlib
import os
import pickle
import sys
import threading
import uuid
from pathlib import Path

from nvres.health import infiniband
from nvres.health.hardware import HARDWARE


def uuid_of(slot, prefix="GPU"):
    return f"{prefix}-{uuid.UUID(int=(0xA0 + slot) << 120 | slot)}"


def serve():
    install()
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def install():
    """In a process on the host: put the doubles where the real things would be found."""
    if library := os.environ["FAKE_NVML"]:
        ctypes.CDLL(library)
    infiniband.SYSFS = Path(os.environ["FAKE_GPUS"], "sys")


def start_cuda(slots, *in_use):
    """Initialise CUDA with these slots as its devices, and create contexts on some of those."""
    cuda = ctypes.CDLL(os.environ["FAKE_CUDA"])
    for slot in slots:
        cuda.fakeAddDevice(uuid.UUID(uuid_of(slot).removeprefix("GPU-")).bytes)
    for index in in_use:
        cuda.fakeCreateContext(index)


def break_cuda(code):
    ctypes.CDLL(os.environ["FAKE_CUDA"]).fakeFail(code)


def tune(module, name, value):
    setattr(importlib.import_module(module), name, value)


def evaluate(expression):
    """For what has no function of its own to be called by."""
    return eval(expression, {"HARDWARE": HARDWARE, "sys": sys, "threading": threading})
