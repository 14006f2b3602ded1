"""Tests on real GPUs. They skip without CUDA: run them with `pytest tests/gpu`."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.zygote import ROOT


@pytest.fixture(scope="session")
def gpu_count():
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@pytest.fixture(autouse=True)
def one_gpu(gpu_count):
    if not gpu_count:
        pytest.skip("needs CUDA")


@pytest.fixture
def two_gpus(gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")


class FreshProcesses:
    """Starts what the zygote would fork, since CUDA may not survive a fork."""

    def start(self, argv, env, log, cwd):
        with log.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, argv)],
                env=env | {"PYTHONPATH": str(ROOT)},
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=self._note_exit, args=(process, log), daemon=True).start()
        return process.pid

    def _note_exit(self, process, log):
        code = process.wait()
        Path(f"{log}.part").write_text(str(code))
        Path(f"{log}.part").rename(f"{log}.code")


@pytest.fixture
def zygote():
    return FreshProcesses()
