import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.gpu import ON_STAND_IN
from tests.gpu.scenarios import script, weights
from tests.support.zygote import search_path


@pytest.fixture(scope="session")
def gpu_count():
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() and not ON_STAND_IN else 0


@pytest.fixture(autouse=True)
def any_device(gpu_count):
    if not (gpu_count or ON_STAND_IN):
        pytest.skip("needs CUDA, or `make test-stand-in`")


@pytest.fixture(autouse=True)
def launchers_side_by_side(monkeypatch):
    """With torch 2.11, every launcher that is given no port takes 29500."""
    monkeypatch.setenv("PET_STANDALONE", "1")


@pytest.fixture
def one_gpu(gpu_count):
    if not gpu_count:
        pytest.skip("needs CUDA")


@pytest.fixture
def two_gpus(gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def undisturbed(start_job):
    """undisturbed(ranks, **settings) gives the weights after each step, as `weights` does."""

    def train(ranks, steps=12, **settings):
        job = start_job(script(steps=steps, saves=range(steps), seconds=0, **settings), ranks)
        assert job.wait() == [0] * ranks
        found = weights(job, "saved")
        assert len(set.union(*found.values())) == len(found) == steps
        return found

    return train


class FreshProcesses:
    """Starts what the zygote would fork, since CUDA may not survive a fork."""

    def start(self, argv, env, log, cwd):
        with log.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, argv)],
                env=env | {"PYTHONPATH": search_path()},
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


if not ON_STAND_IN:

    @pytest.fixture
    def zygote():
        return FreshProcesses()
