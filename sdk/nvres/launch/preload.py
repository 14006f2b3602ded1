"""Imports into the fork server what every worker would, and checks that it can still fork."""

import atexit
import ctypes
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from nvres.auto import trainers
from nvres.launch.leading_imports import leading_imports
from nvres.launch.program import Program, set_search_path
from nvres.log import log
from nvres.torch_private.startup import (
    await_listener_before_connecting,
    free_reducers_before_groups,
    import_what_training_will,
)

_EVERY_WORKER_NEEDS = (
    "encodings.idna",
    "nvres.api",
    "nvres.auto.trainers.common",
    "nvres.inprocess.wrapper",
    "nvres.rank.symptoms.numerics",
    "nvres.rank.timing.watcher",
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_CUDA_NOT_INITIALIZED = 3


def preload(program: Program, modules: Sequence[str]) -> bool:
    """False, after a warning, if this process has become unfit to fork workers from."""
    _unbuffer()
    set_search_path(program)
    # With this, a module that asks whether there is a GPU does not start CUDA.
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        import_what_training_will()
        for name in (*_EVERY_WORKER_NEEDS, *modules):
            importlib.import_module(name)
        if program.keep_progress and program.kind == "script":
            for statement in leading_imports(Path(program.target)):
                exec(statement, {})
        trainers.preload()
    except Exception as error:
        log.warning("workers start cold, because an import failed: %r", error)
        return False
    finally:
        if ours:
            del os.environ[_NVML_CHECK]
    if _cuda_was_started():
        log.warning("workers start cold, because an import started CUDA; check --preload")
        return False
    if not free_reducers_before_groups():
        return False
    await_listener_before_connecting()
    gc.freeze()  # Else each worker's collector walks, and so copies, all of torch's objects.
    if _reports_leaks():
        atexit.register(gc.unfreeze)
    return True


def reseed() -> None:
    """Forks would otherwise draw the same numbers. Python's `random` reseeds itself."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _reports_leaks() -> bool:
    """A Triton that is built with nanobind lists its frozen objects as leaks, at every exit."""
    bindings = getattr(sys.modules.get("triton._C.libtriton"), "__dict__", {})
    return any(type(thing).__module__ == "nanobind" for thing in bindings.values())


def _unbuffer() -> None:
    """As `python -u` does, with which torchrun starts its workers."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        raw = io.FileIO(descriptor, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _cuda_was_started() -> bool:
    if sys.modules["torch"].cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
