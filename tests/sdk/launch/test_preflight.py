"""--preflight on one machine: real probes, and doubles for NVIDIA's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nvres.health import doctor
from nvres.launch import probe_server
from nvres.wire.telemetry import GpuReading
from tests.support.fake_gpus import H100, LOST, make_host  # noqa: F401
from tests.support.ports import free_port
from tests.support.zygote import search_path

SCRIPT = """
    import os, psutil, torch
    from tests.support.jobs import say

    launcher = psutil.Process().parent().parent()
    probes = [p.pid for p in launcher.children(recursive=True) if p.name() == "nvres-probe"]
    torch.manual_seed(0)
    say(probes=probes, variables=sorted(os.environ), drawn=torch.rand(1).item())
"""
ON_FAKE_GPUS = "from tests.support.on_fake_gpus import install; install()\n"


@pytest.fixture
def run_on(nvres_run, make_host, tmp_path):  # noqa: F811
    entry = tmp_path / "entry.py"
    entry.write_text(f"{ON_FAKE_GPUS}from nvres.launch.cli import main; main()")

    def run_on(cards, *flags):
        return nvres_run(SCRIPT, "--preflight", *flags, env=make_host(cards).env, entry=entry)

    return run_on


def test_a_bad_gpu_stops_the_job_before_any_worker(run_on):
    run = run_on([H100, H100 | LOST], "--nproc-per-node=2", "--node-timeout=1")
    assert run.wait() == 1 and not run.said("probes")
    assert "failed its preflight: GPU 1: " in run.output and "gpu-reset" in run.output


@pytest.mark.long
def test_a_bad_gpu_that_no_worker_uses_does_not_matter(run_on):
    run = run_on([H100, H100 | LOST])
    assert run.wait() == 0 and run.said("probes")


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--no-warm-start"]])
def test_workers_find_no_trace_of_it(nvres_run, flags):
    runs = [nvres_run(SCRIPT, *flags, *more) for more in ([], ["--preflight"])]
    assert [run.wait() for run in runs] == [0, 0]
    assert runs[0].said("probes") == runs[1].said("probes") != []
    assert ["1 host passed" in run.output for run in runs] == [False, True]


@pytest.mark.long
@pytest.mark.parametrize("fault", ["time.sleep(999)", "os.abort()"])
def test_a_probe_that_hangs_or_crashes_is_no_failure(nvres_run, tmp_path, fault):
    entry = tmp_path / "entry.py"
    entry.write_text(
        "import os, time; from nvres.health import doctor; from nvres.launch.cli import main\n"
        f"doctor.check_driver = lambda: {fault}\nmain()"
    )
    run = nvres_run(SCRIPT, "--preflight", entry=entry)
    assert run.wait() == 0 and run.said("probes")[0]["probes"] == []
    why = "its checks did not end in 20 s" if "sleep" in fault else "killed by SIGABRT"
    assert "could not be judged" in run.output and why in run.output


@pytest.mark.long
def test_a_signal_during_the_tests_leaves_no_probe(nvres_run):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    runs = [nvres_run(SCRIPT, "--preflight", *flags) for _ in range(2)]

    def probes():
        children = psutil.Process(runs[0].pid).children(recursive=True)
        found = [child for child in children if child.name() == "nvres-probe"]
        return found if len(found) > 1 else None

    running = runs[0].while_running(probes)
    for run in runs:
        run.signal(15)
    assert [run.wait() for run in runs] == [1, 1]
    assert psutil.wait_procs(running, 60)[1] == []


def test_only_a_gpu_far_below_its_peers_or_one_that_is_wrong_fails():
    gpus = [GpuReading(f"GPU-{index}", "H100", index) for index in range(5)]
    wrong = probe_server._Failure("got a matrix product wrong", is_fault=True, is_wrong=True)
    results = probe_server._judge_devices(gpus, [700e12, 600e12, 700e12, 400e12, wrong])
    problem = probe_server._summary(results).problem
    assert "GPU 4: got a matrix" in problem and "GPU 3 is an outlier" in problem
    assert "GPU 1" not in problem


def test_a_wrong_sum_is_not_hidden_by_another_gpus_timeout():
    gpus = [GpuReading(f"GPU-{index}", "H100", index) for index in range(3)]
    rates = [1e9, probe_server._Failure("no answer"), probe_server._Failure("wrong", is_wrong=True)]
    tested = probe_server._judge_link(1, gpus, rates, 4)
    assert (tested.rate, tested.problem, tested.is_wrong) == (None, "GPU 2: wrong", True)


@pytest.mark.long
def test_a_wrong_sum_in_one_round_reaches_the_jobs_output(nvres_run, tmp_path):
    entry = tmp_path / "entry.py"
    entry.write_text(
        "import torch; from nvres.health import probes; from nvres.launch.cli import main\n"
        "test_link = probes.DeviceProbe.test_link\n"
        "def corrupted(self, pair):\n"
        "    if pair.number == 1 and pair.leads:\n"
        "        torch.Tensor.fill_ = lambda data, _: data.zero_()\n"
        "    return test_link(self, pair)\n"
        "probes.DeviceProbe.test_link = corrupted\nmain()"
    )
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    runs = [nvres_run(SCRIPT, "--preflight", *flags, entry=entry) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert "gave a wrong sum); either end may be" in "".join(run.output for run in runs)


def test_only_what_no_software_would_cause_is_put_down_to_hardware(monkeypatch):
    def is_hardware(*speeds):
        gpus = [GpuReading(f"GPU-{index}", "H100", index) for index in range(len(speeds))]
        checked = probe_server._summary(probe_server._judge_devices(gpus, list(speeds)))
        assert checked.problem
        return checked.is_hardware

    error = probe_server._Failure("no kernel image is available", is_fault=True)
    wrong = probe_server._Failure("got a matrix product wrong", is_fault=True, is_wrong=True)
    assert is_hardware(wrong) and is_hardware(7e14, error) and is_hardware(7e14, 1e14)
    assert not is_hardware(error, error)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eht0")
    checked = probe_server._summary(list(doctor.check_torch(has_gpus=False)))
    assert "eht0" in checked.problem and not checked.is_hardware


@pytest.mark.long
@pytest.mark.parametrize("is_bad", [False, True])
def test_exec_checks_its_own_host_first_and_says_what_it_leaves_out(make_host, is_bad):  # noqa: F811
    host = make_host([H100 | LOST if is_bad else H100])
    variables = host.env | {"LD_PRELOAD": host.env["FAKE_NVML"], "PYTHONPATH": search_path()}
    words = [Path(sys.executable).with_name("nvres"), "exec", "--preflight", "--", "echo", "ran"]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == ((1, "") if is_bad else (0, "ran\n"))
    said = "the command is not run: GPU 0" if is_bad else "Links and other hosts are tested only"
    assert said in done.stderr


@pytest.mark.long
def test_exec_leaves_it_all_to_the_launcher_that_torchrun_becomes(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    nvres, torchrun = (Path(sys.executable).with_name(name) for name in ("nvres", "torchrun"))
    words = [nvres, "exec", "--preflight", "--", torchrun, "--standalone", "train.py"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert done.stderr.count("preflight") == 1 and "1 host passed" in done.stderr
