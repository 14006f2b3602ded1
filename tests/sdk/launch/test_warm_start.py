"""Workers that are forks, and workers that are not."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import status

TRAINING = """
import os, sys
warm = "torch" in sys.modules
os.environ["OMP_NUM_THREADS"] = "3"
import torch
from tests.support.jobs import say

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(5):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
say(warm=warm, threads=torch.get_num_threads())
"""
DRIVER = """
static int started;
int cuInit(unsigned flags) { return started = 1, 0; }
int cuDeviceGetCount(int *count) { return *count = 0, started ? 0 : 3; }
"""


@pytest.mark.parametrize(
    ("flags", "warm", "step"),
    [([], True, 5), (["--no-watch"], True, None), (["--no-warm-start"], False, 5)],
)
def test_an_unmodified_script_is_watched(nvres_run, flags, warm, step):
    run = nvres_run(TRAINING, *flags, env={"MKL_DYNAMIC": "FALSE"})
    assert run.wait() == 0
    [said], ended = run.said("warm"), status()
    assert said["warm"] == warm
    assert (said["threads"] == 3) != warm, "only a cold worker's torch reads the script's variables"
    assert (ended["job"], ended["state"], ended["ranks"][0]["step"]) == ("train", "finished", step)


def test_the_real_command_forks_workers_that_have_nothing_slow_left_to_import(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "before = set(sys.modules)\n"
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "model(torch.ones(2)).sum().backward()\n"
        "torch.optim.AdamW(model.parameters()).step()\n"
        "os.write(1, b'<%d %d>' % (len(sys.modules.keys() - before), torch.get_num_threads()))\n"
        "torch.distributed.barrier()\n"
    )
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "nvres.launch", "--nproc-per-node=2", "train.py"]
    env["TMPDIR"] = str(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    imported, threads = map(int, re.findall(r"<(\d+) (\d+)>", done.stdout)[0])
    assert imported < 20 and threads == 1


def test_a_warm_worker_can_spawn_and_pickle_from_its_main(nvres_run):
    script = """
        import atexit, multiprocessing, pickle

        class Result:
            pass

        def work():
            return Result()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert type(pool.apply(work)) is Result
            atexit.register(lambda: print("pickled at exit", len(pickle.dumps(Result()))))
    """
    run = nvres_run(script)
    assert run.wait() == 0 and "pickled at exit" in run.output


@pytest.mark.skipif(not shutil.which("gcc"), reason="builds a double of the CUDA driver")
@pytest.mark.parametrize(
    ("afterwards", "warning"),
    [("", None), (".cuInit(0)", "an import started CUDA"), (".absent", "an import failed")],
)
def test_workers_are_never_forked_from_a_process_that_started_cuda(
    nvres_run, tmp_path, afterwards, warning
):
    build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", "driver.so"]
    subprocess.run(build, input=DRIVER, text=True, cwd=tmp_path, check=True)
    (tmp_path / "heavy.py").write_text(f"import ctypes; ctypes.CDLL('./driver.so'){afterwards}")
    run = nvres_run("import sys; print('forked', 'heavy' in sys.modules)", "--preload=heavy")
    assert run.wait() == 0
    assert f"forked {warning is None}" in run.output
    assert warning in run.output if warning else "start cold" not in run.output
