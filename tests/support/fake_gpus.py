"""A host with GPUs and InfiniBand ports, made of C doubles of NVIDIA's libraries and a fake sysfs.

The values follow the nvidia-smi captures in utkuozdemir/nvidia_gpu_exporter (MIT).
"""

import ctypes.util
import functools
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.on_fake_gpus import uuid_of

HERE = Path(__file__).parent
MIB = 2**20
H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "utilization": 100,
    "memory_used": 19818 * MIB,
    "memory_total": 81559 * MIB,
    "sm_clock": 1980,
    "max_sm_clock": 1980,
    "temperature": 59,
    "power_mw": 629_450,
    "power_limit_mw": 700_000,
    "throttle": 0,
    "ecc_errors": 0,
    "remapped_rows": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "pcie_width": 16,
    "max_pcie_width": 16,
    "nvlinks": "1" * 18,
    "recovery": 0,
    "xids": "",
}
RTX_4080 = H100 | {
    "name": "NVIDIA GeForce RTX 4080 SUPER",
    "memory_used": 1474 * MIB,
    "memory_total": 16376 * MIB,
    "sm_clock": 2805,
    "max_sm_clock": 3165,
    "temperature": 45,
    "power_mw": 84_030,
    "power_limit_mw": 320_000,
    **dict.fromkeys(["ecc_errors", "remapped_rows", "remap_pending", "remap_failed", "nvlinks"]),
}
IDLE = {"utilization": 0, "memory_used": 0, "throttle": 0x1}
OVERHEATED = {"throttle": 0x8 | 0x20 | 0x40, "sm_clock": 1110, "temperature": 89}
LOST = {"everything": "error 15"}


@functools.cache
def _build(folder, source, soname, *flags):
    if not shutil.which("gcc"):
        pytest.skip("the doubles of NVIDIA's libraries need gcc")
    library = folder / "".join((soname, *flags))
    command = ["gcc", "-shared", "-fPIC", "-w", f"-Wl,-soname,{soname}", *flags, "-o", library]
    subprocess.run([*command, HERE / source], check=True)
    return str(library)


class Host:
    """The test's side: it changes what the doubles answer, while processes use them."""

    def __init__(self, folder, builds, cards, old_driver=False):
        self.folder, self.sysfs, self._processes = folder, folder / "sys", []
        flags = ["-DOLD_DRIVER"] if old_driver else []
        self.env = {
            "FAKE_GPUS": str(folder),
            "FAKE_NVML": _build(builds, "fake_nvml.c", "libnvidia-ml.so.1", *flags),
            "FAKE_CUDA": _build(builds, "fake_cuda.c", "libcuda.so.1"),
        }
        self.set("host", start="yes", driver="590.48.01", cuda=13010, count=len(cards))
        for slot, card in enumerate(cards):
            self.set(slot, **card, uuid=uuid_of(slot), index=slot, bus=0x10 + slot)
            address = f"0000:{0x10 + slot:02x}:00.0"
            self._plug(f"bus/pci/devices/{address}", slot, address, vendor="0x10de")

    def set(self, slot, **fields):
        """None takes a field away."""
        _write(self.folder / str(slot), fields)

    def xid(self, slot, number, instance=0xFFFFFFFF):
        with (self.folder / str(slot) / "xids").open("a") as events:
            events.write(f"{number} {instance}\n")

    def add_port(self, adapter, beside_gpu, state="4: ACTIVE"):
        self._plug(f"class/infiniband/{adapter}/device", beside_gpu, adapter, vendor="0x15b3")
        self.set_port(adapter, state=state, port_xmit_data=10**12, link_downed=3)

    def set_port(self, adapter, state=None, **counters):
        port = self.sysfs / "class/infiniband" / adapter / "ports/1"
        _write(port, {"state": f"{state}\n"} if state else {})
        _write(port / "counters", counters)

    def _plug(self, link, switch, name, vendor):
        device = self.sysfs / f"devices/pci0000:00/0000:00:0{switch}.0" / name
        _write(device, {"vendor": f"{vendor}\n", "class": "0x030200\n"})
        (self.sysfs / link).parent.mkdir(parents=True, exist_ok=True)
        (self.sysfs / link).symlink_to(device)

    def process(self, **env):
        self._processes.append(Process(self.env | env))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            process.close()


def _write(folder, fields):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in fields.items():
        if value is None:
            (folder / name).unlink(missing_ok=True)
        else:
            (folder / ".draft").write_text(str(value))
            (folder / ".draft").rename(folder / name)


@pytest.fixture
def make_host(tmp_path, tmp_path_factory, monkeypatch):
    """make_host(cards, old_driver=False) gives a `Host`."""
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCAL_RANK", "NCCL_IB_HCA"):
        monkeypatch.delenv(name, raising=False)
    hosts = []

    def make(cards, **options):
        folder = tmp_path / f"host{len(hosts)}"
        hosts.append(Host(folder, tmp_path_factory.getbasetemp(), cards, **options))
        return hosts[-1]

    yield make
    for host in hosts:
        host.close()


class Process:
    """A process on the host, without torch. A library can't be unloaded, so tests keep it here."""

    def __init__(self, env):
        self._child = subprocess.Popen(
            [sys.executable, "-c", "import tests.support.on_fake_gpus as it; it.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | env,
            cwd=HERE.parents[1],
        )

    def __call__(self, function, *arguments):
        pickle.dump((function, arguments), self._child.stdin)
        self._child.stdin.flush()
        return pickle.load(self._child.stdout)

    def close(self):
        self._child.kill()
        self._child.communicate()


@pytest.fixture
def no_driver():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVIDIA's driver")
