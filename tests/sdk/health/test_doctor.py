import re
import socket
import subprocess
import sys

import pytest
import torch

from nvres.health import doctor as checks
from nvres.health import matmul
from nvres.wire import discovery
from nvres.wire.keys import load_keys, parse_key
from nvres.wire.telemetry import GpuReading
from tests.support.fake_gpus import H100, IDLE, LOST, OVERHEATED, RTX_4080
from tests.support.on_fake_gpus import uuid_of
from tests.support.ports import free_port
from tests.support.waiting import until

DOCTOR = """
    import os, torch
    from nvres.health import doctor, matmul
    from tests.support.on_fake_gpus import install

    if "FAKE_GPUS" in os.environ:
        install()
        doctor.START_SECONDS = float(os.environ.get("START_SECONDS", 120))
        torch.version.cuda = os.environ.get("TORCH_CUDA")
        torch.cuda.is_available = lambda: "NO_CUDA" not in os.environ
        matmul.COMMAND = ("sh", "-c", '. "$FAKE_GPUS/products/$CUDA_VISIBLE_DEVICES"')
    doctor.main(prog_name="nvres doctor")
"""
SPARE = H100 | IDLE


@pytest.fixture
def doctor(start_job):
    def run(machine=None, **env):
        job = start_job(DOCTOR, ranks=1, env=(machine.env if machine else {}) | env)
        [code] = job.wait()
        assert "Traceback" not in job.output
        return code, re.sub(r" +", " ", job.ranks[0].output)

    return run


def set_products(machine, *scripts):
    machine.set("products", **{uuid_of(slot): script for slot, script in enumerate(scripts)})


def doing(tflops, right="true"):
    return f"echo '[{tflops}e12, {right}]'"


@pytest.mark.usefixtures("no_driver")
def test_with_no_gpu_it_says_so_and_exits_0(doctor):
    code, report = doctor()
    assert code == 0
    assert "no NVIDIA GPU on this machine" in report or "is on the bus, but" in report
    for topic in ("torch", "NCCL", "gloo", "InfiniBand", "home", "key", "descriptors", "collector"):
        assert re.search(rf"^(ok|skip|warn) {topic} ", report, re.MULTILINE)
    assert "\x1b" not in report


def test_healthy_gpus_pass(doctor, make_host):
    machine = make_host([SPARE] * 3)
    machine.add_port("mlx5_0", beside_gpu=0)
    set_products(machine, doing(700), doing(1), doing(680))
    code, report = doctor(machine, TORCH_CUDA="12.8", CUDA_VISIBLE_DEVICES="2,0")
    assert code == 0
    assert "ok driver 590.48.01, for CUDA up to 13.1, with 3 GPUs" in report
    assert "ok GPU 2 NVIDIA H100 80GB HBM3, 80 GiB, 59 °C, PCIe x16, 18 NVLinks" in report
    assert "CUDA_VISIBLE_DEVICES=2,0 leaves out 1 GPU" in report
    assert "ok speed 2 GPUs (NVIDIA H100 80GB HBM3) do 680 to 700 TFLOPS" in report
    assert "ok InfiniBand up: mlx5_0:1" in report


def test_a_power_cap_is_shown_and_is_no_warning(doctor, make_host):
    code, report = doctor(make_host([SPARE | {"throttle": 0x4}]), TORCH_CUDA="12.8")
    assert code == 0
    assert re.search(r"^ok GPU 0 .*, power cap$", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("interface", "has_gpus", "status", "words"),
    [
        ("", True, "warn", "localhost resolves to"),
        ("", False, "ok", "enough for one host"),
        ("lo", True, "ok", "enough for one host"),
        ("lo,absent0", False, "fail", "names absent0"),
    ],
)
def test_gloo_must_be_able_to_leave_a_gpu_host(monkeypatch, interface, has_gpus, status, words):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface)
    [result] = [found for found in checks.check_torch(has_gpus=has_gpus) if found.topic == "gloo"]
    assert result.status == status and words in result.text
    assert ("GLOO_SOCKET_IFNAME" in result.fix) == (status != "ok")


def test_a_proc_that_hides_what_gloo_waits_on_is_a_warning(monkeypatch):
    def about_restarts():
        return [found for found in checks.check_torch(has_gpus=False) if found.topic == "restarts"]

    assert not about_restarts()
    monkeypatch.setattr("pathlib.Path.read_text", lambda *_, **__: "flags: 02")
    [result] = about_restarts()
    assert result.status == "warn" and "gVisor" in result.text


def test_each_fault_is_named_with_its_fix(doctor, make_host):
    worn = {"pcie_width": 8, "nvlinks": "1" * 16, "ecc_errors": 2, "power_limit_mw": 400_000}
    cards = [SPARE, SPARE | LOST, SPARE | OVERHEATED, H100 | worn, SPARE, SPARE, SPARE]
    machine = make_host([*cards, RTX_4080 | IDLE])
    machine.add_port("mlx5_1", beside_gpu=1, state="1: DOWN")
    crash = "echo 'RuntimeError: CUDA error: unknown error' >&2; echo advice >&2; exit 1"
    wrong = doing(700, "false")
    set_products(machine, doing(700), "", doing(400), "", doing(690), wrong, crash, doing(100))
    code, report = doctor(machine, TORCH_CUDA="12.8")
    assert code == 1
    for line in (
        "fail GPU 1 the GPU is lost",
        "warn GPU 2 thermal slowdown at 89 °C",
        "warn GPU 3 2 uncorrectable ECC errors since its last reset",
        "warn GPU 3 PCIe runs at x8 of x16",
        "warn GPU 3 has 16 NVLinks up where others have 18",
        "warn GPU 3 is limited to 400 W where others have 700 W",
        "fail speed GPU 2 is an outlier: 400 TFLOPS, 42% below its peers' 690 TFLOPS",
        "fail speed GPU 5 got a matrix product wrong",
        "fail speed GPU 6 could not run a matrix product: RuntimeError: CUDA error: unknown error",
        "warn InfiniBand down: mlx5_1:1",
    ):
        assert f"{line}\n fix: " in report
    assert "skip speed leaves alone what may be in use: GPU 3\n" in report
    assert "skip speed GPU 7 does 100 TFLOPS, and has no peer" in report
    assert "4 failures" in report


@pytest.mark.parametrize(
    ("start", "env", "code", "words"),
    [
        ("error 18", {}, 1, "fail driver libnvidia-ml and the loaded NVIDIA driver are of"),
        ("error 9", {}, 0, "warn driver an NVIDIA GPU is on the bus, but the NVIDIA driver is not"),
        ("hang", {"START_SECONDS": "0.2"}, 1, "fail driver NVML does not answer"),
        ("yes", {}, 0, "built without CUDA, so it cannot use this machine's GPUs"),
        ("yes", {"TORCH_CUDA": "14.0", "NO_CUDA": "1"}, 1, "CUDA 14.0, finds no usable GPU"),
    ],
)
def test_a_driver_or_torch_that_cannot_work(doctor, make_host, start, env, code, words):
    machine = make_host([SPARE])
    machine.set("host", start=start)
    outcome, report = doctor(machine, **env)
    assert outcome == code
    assert re.search(f"{re.escape(words)}.*\n fix: ", report)


def test_gpus_that_are_all_hidden_are_no_failure(doctor, make_host):
    env = {"TORCH_CUDA": "12.8", "NO_CUDA": "1", "CUDA_VISIBLE_DEVICES": ""}
    code, report = doctor(make_host([SPARE | LOST]), **env)
    assert code == 0
    assert "CUDA_VISIBLE_DEVICES= leaves out 1 GPU" in report


def test_a_product_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(matmul, "COMMAND", ("sleep", "1000"))
    monkeypatch.setattr(matmul, "_TIMEOUT_SECONDS", 0.1)
    idle = [GpuReading(f"GPU-{n}", index=n, utilization=0, memory_used=0) for n in (0, 1)]
    assert [result.text for result in checks.check_speed(idle)] == [
        f"GPU {n} did not finish a matrix product in 0.1 s" for n in (0, 1)
    ]


def test_the_product_is_timed_and_one_wrong_element_is_noticed():
    rate, is_right = matmul.measure(torch.device("cpu"), size=32, seconds=0)
    assert rate > 0
    assert is_right
    left, right = torch.randint(-1, 2, (2, 32, 32), dtype=torch.float16)
    spoilt = left @ right
    spoilt[5, 7] += 1
    assert not matmul.is_product(left, right, spoilt)


def test_the_key(home, monkeypatch):
    result, keys = checks.check_key()
    assert result.status == "ok"
    assert keys.text not in result.render()
    (home / "secret").chmod(0o644)
    assert checks.check_key()[0].fix == f"chmod 600 {home}/secret"
    monkeypatch.setenv("NVRES_KEY", keys.view_only_text)
    assert checks.check_key()[0].status == "warn"
    monkeypatch.setenv("NVRES_KEY", "nonsense")
    result, keys = checks.check_key()
    assert (result.status, result.fix, keys) == ("fail", "use what `nvres key` prints", None)


def test_an_unwritable_home_and_a_low_descriptor_limit(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NVRES_HOME", str(tmp_path / "file/home"))
    assert checks.check_home().status == "fail"
    monkeypatch.setattr(checks.resource, "getrlimit", lambda _: (256, 1024))
    assert checks.check_descriptors().status == "warn"
    monkeypatch.setattr(checks.resource, "getrlimit", lambda _: (1024, 524288))
    assert checks.check_descriptors().text == "1,024 a process, which can be raised to 524,288"


def test_reaching_a_real_collector(monkeypatch):
    keys, address = load_keys(), f"127.0.0.1:{free_port()}"
    command = "from nvres_tui.cli import main; main()"
    collector = subprocess.Popen([sys.executable, "-c", command, "collector", "--bind", address])
    try:
        until(discovery.announced)
        monkeypatch.setattr(checks, "ANSWER_SECONDS", 120)
        [found] = checks.check_collectors(keys)
        assert (found.status, found.text) == ("ok", f"{address} answers, with 0 jobs")
        monkeypatch.setenv("NVRES_COLLECTOR", address)
        [refused] = checks.check_collectors(parse_key(f"nvres1-secret-{'0' * 64}", "the test"))
        assert refused.status == "fail"
        assert "NVRES_KEY" in refused.fix
    finally:
        collector.kill()
        collector.wait()
    [absent] = checks.check_collectors(keys)
    assert (absent.status, absent.text) == ("fail", f"nothing listens at {address}")


def test_an_address_that_is_malformed_or_mute(monkeypatch):
    monkeypatch.setattr(checks, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        for address, words in {"x": "is not HOST:PORT", f"127.0.0.1:{port}": "no answer"}.items():
            monkeypatch.setenv("NVRES_COLLECTOR", address)
            [result] = checks.check_collectors(load_keys())
            assert result.status == "fail"
            assert words in result.text
            assert result.fix
