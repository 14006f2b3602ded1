"""`nvres doctor` checks this machine, and says how to fix what it finds.

It imports torch only inside its checks, since a torch that cannot be imported is one of the faults.
"""

import os
import re
import resource
import shlex
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal

import click
import zmq

from nvres.health import hardware, infiniband, nvml
from nvres.health.hardware import HARDWARE, GpuReport
from nvres.torch_private import gloo
from nvres.wire import codec, discovery
from nvres.wire.address import Address, until_resolved
from nvres.wire.background import BackgroundCall
from nvres.wire.discovery import home, private_folder
from nvres.wire.errors import NvresError
from nvres.wire.keys import Keys, load_keys
from nvres.wire.operator import Jobs, ListJobs
from nvres.wire.session import Refused
from nvres.wire.sockets import Dial
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import counted, plain

Status = Literal["ok", "warn", "fail", "unknown", "skip"]
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}
_STATUS_WIDTH, _TOPIC_WIDTH = 9, 13
_OLDEST_TORCH = (2, 8)
_CUDA_SECONDS = 60.0
_ENOUGH_DESCRIPTORS = 4096
ANSWER_SECONDS = 10.0
START_SECONDS = 12 * hardware.DEADLINE_SECONDS
"""Without persistence mode, the first call sets up every GPU."""
_RESET = "stop its jobs and reset it (`nvidia-smi --gpu-reset`) or reboot; if it recurs, replace it"
_THROTTLE_FIXES = {
    "thermal slowdown": "check its fans, heat sink and air flow",
    "power brake": "check its power supply and cables",
}
_OUTLIER_BELOW = 0.9
_IDLE_BYTES = 2 * 2**30
TEST_FURTHER = "keep jobs off it, and run NVIDIA's diagnostics on it (`dcgmi diag -r 3`)"


@dataclass(frozen=True)
class Result:
    """One line of the report."""

    status: Status
    topic: str
    text: str
    fix: str = ""
    is_hardware: bool = False
    """A failure that no setting or software of a job's would cause."""

    @classmethod
    def of_error(cls, status: Status, topic: str, error: NvresError | str) -> "Result":
        """Splits a message of the form "cause; fix"."""
        cause, _, fix = str(error).partition("; ")
        return cls(status, topic, cause, fix)

    def render(self) -> str:
        status = self.status.ljust(_STATUS_WIDTH)
        if self.status in _COLOURS and not os.environ.get("NO_COLOR"):
            status = click.style(status, fg=_COLOURS[self.status])
        line = f"{status}{self.topic:<{_TOPIC_WIDTH}}{plain(self.text)}"
        indent = " " * (_STATUS_WIDTH + _TOPIC_WIDTH)
        return f"{line}\n{indent}fix: {plain(self.fix)}" if self.fix else line


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Check this machine: torch, NCCL, gloo, the driver, each GPU, InfiniBand, the key, the
    descriptor limit and the way to the collector.

    With several idle GPUs, it runs a short matrix product on each and names an outlier.
    Exits 1 if a check fails; a warning, or having no GPU, is no failure.
    """
    counts: Counter[str] = Counter()
    for result in run_checks():
        counts[result.status] += 1
        click.echo(result.render())
    nouns = {"fail": "failure", "warn": "warning", "unknown": "unknown result"}
    totals = [counted(counts[status], noun) for status, noun in nouns.items() if counts[status]]
    click.echo(f"\n{', '.join(totals) or 'No problems found'}.")
    sys.exit(1 if counts["fail"] else 0)


def run_checks() -> Iterator[Result]:
    driver, cards = check_driver()
    visible = nvml.visible_devices(cards, os.environ)
    reports = [HARDWARE.gpu(selector) for selector in visible]
    readings = [report.reading for report in reports if report.reading]
    yield from check_torch(has_gpus=bool(visible))
    yield driver
    if len(visible) < len(cards):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        left_out = counted(len(cards) - len(visible), "GPU")
        yield Result("skip", "GPUs", f"CUDA_VISIBLE_DEVICES={listed} leaves out {left_out}")
    for selector, report in zip(visible, reports, strict=True):
        yield from check_gpu(selector, report, readings)
    if (torch := sys.modules.get("torch")) and torch.version.cuda:
        yield from check_speed(readings)
    yield from check_infiniband()
    yield check_home()
    key, keys = check_key()
    yield key
    yield check_descriptors()
    yield from check_collectors(keys)


def check_torch(*, has_gpus: bool) -> Iterator[Result]:
    try:
        import torch
    except Exception as error:
        yield Result("fail", "torch", f"cannot be imported: {error}", "install torch 2.8 or newer")
        return
    name = f"{torch.__version__}, " + (
        f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    )
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        yield Result("fail", "torch", f"{name}, is too old", "install torch 2.8 or newer")
    elif not torch.distributed.is_available():
        fix = "install an official build of torch"
        yield Result("fail", "torch", f"{name}, has no torch.distributed", fix)
    else:
        yield _check_cuda(name) if has_gpus else Result("ok", "torch", name)
        yield _check_nccl()
        yield _check_gloo(has_gpus)
        if not gloo.waits_are_shown():
            fix = "run under nvres-run with --max-restarts, which replaces such a rank"
            yield Result("warn", "restarts", gloo.UNSEEN, fix)


def _check_cuda(name: str) -> Result:
    import torch

    if not torch.version.cuda:
        fix = "install a CUDA build of torch"
        return Result("warn", "torch", f"{name}, so it cannot use this machine's GPUs", fix)
    try:
        if BackgroundCall(torch.cuda.is_available, "CUDA").result(_CUDA_SECONDS):
            return Result("ok", "torch", name)
    except TimeoutError:
        return Result("fail", "torch", f"{name}, hangs in starting CUDA", "reboot this host")
    fix = (
        "check CUDA_VISIBLE_DEVICES; if the driver's CUDA is older than torch's, "
        "update the driver or install a torch built for it"
    )
    return Result("fail", "torch", f"{name}, finds no usable GPU", fix)


def _check_nccl() -> Result:
    from nvres.torch_private.nccl_environment import version, version_problem

    if (found := version()) is None:
        return Result("skip", "NCCL", "not in this build of torch")
    if problem := version_problem(found):
        return Result.of_error("warn", "NCCL", problem)
    return Result("ok", "NCCL", ".".join(map(str, found)))


def _check_gloo(has_gpus: bool) -> Result:
    import torch

    from nvres.torch_private import gloo_setup

    if not torch.distributed.is_gloo_available():
        text = "not in this build of torch, and Resume needs it"
        return Result("warn", "gloo", text, "install an official build of torch")
    if problem := gloo_setup.interface_problem():
        return Result("fail", "gloo", problem, gloo_setup.FIX)
    address, is_loopback = gloo_setup.own_address()
    if not is_loopback:
        return Result("ok", "gloo", address)
    # Most laptops are set up so, and whoever names the loopback interface means it.
    if not has_gpus or os.environ.get(gloo_setup.VARIABLE):
        return Result("ok", "gloo", f"{address}, which is enough for one host")
    text = f"{address}, so Resume would fail in a job on several hosts"
    return Result("warn", "gloo", text, gloo_setup.FIX)


def check_driver() -> tuple[Result, list[nvml.Card]]:
    try:
        call = BackgroundCall(lambda: (nvml.describe_driver(), nvml.cards()), "NVML")
        driver, cards = call.result(START_SECONDS)
    except nvml.NoDriverError as error:
        if not _bus_has_a_gpu():
            return Result("skip", "driver", f"no NVIDIA GPU on this machine: {error}"), []
        fix = "install and load NVIDIA's driver; in a container, pass the GPUs in"
        return Result("warn", "driver", f"an NVIDIA GPU is on the bus, but {error}", fix), []
    except nvml.UnavailableError as error:
        fix = "reboot if the driver was updated, else install it again; `nvidia-smi` must work"
        return Result("fail", "driver", str(error), fix), []
    except TimeoutError as error:
        fix = "look for Xid in `dmesg`, and reboot"
        return Result("fail", "driver", str(error), fix, is_hardware=True), []
    return Result("ok", "driver", f"{driver}, with {counted(len(cards), 'GPU')}"), cards


def check_gpu(
    selector: str | int, report: GpuReport, all_gpus: Sequence[GpuReading]
) -> list[Result]:
    reading, health = report.reading, report.gpu
    topic = label(reading) if reading else f"GPU {selector}"[:12]
    if health.status == "fail":
        return [Result("fail", topic, health.detail, _RESET, is_hardware=True)]
    if health.status == "unknown" or reading is None:
        return [Result("unknown", topic, health.detail, "see what `nvidia-smi -q` says of it")]
    warnings = [Result("warn", topic, *warning) for warning in _warnings(reading, all_gpus)]
    return warnings or [Result("ok", topic, _describe(reading))]


def label(reading: GpuReading) -> str:
    """Names a GPU by the number that nvidia-smi shows."""
    return f"GPU {'?' if reading.index is None else reading.index}"


def _describe(gpu: GpuReading) -> str:
    parts = [
        gpu.name or gpu.uuid,
        gpu.memory_total and f"{gpu.memory_total / 2**30:.0f} GiB",
        gpu.temperature_c and f"{gpu.temperature_c} °C",
        gpu.pcie_width and f"PCIe x{gpu.pcie_width}",
        gpu.nvlinks_up and counted(gpu.nvlinks_up, "NVLink"),
        *gpu.routine_throttles,
    ]
    return ", ".join(part for part in parts if part)


def _warnings(gpu: GpuReading, all_gpus: Sequence[GpuReading]) -> Iterator[tuple[str, str]]:
    for reason in gpu.alarming_throttles:
        heat = f" at {gpu.temperature_c} °C" if gpu.temperature_c else ""
        yield f"{reason}{heat}", _THROTTLE_FIXES.get(reason, "check its cooling and power supply")
    if errors := gpu.uncorrected_ecc_errors:
        yield f"{counted(errors, 'uncorrectable ECC error')} since its last reset", _RESET
    if gpu.remap_pending:
        yield "has bad memory that only a reset sets aside", _RESET
    if gpu.pcie_width and gpu.pcie_width < (gpu.max_pcie_width or 0):
        text = f"PCIe runs at x{gpu.pcie_width} of x{gpu.max_pcie_width}"
        yield text, "reseat the card, unless its slot is that narrow"
    alike = [other for other in all_gpus if other.name == gpu.name]
    most = max(other.nvlinks_up or 0 for other in alike)
    if (gpu.nvlinks_up or 0) < most:
        text = f"has {counted(gpu.nvlinks_up or 0, 'NVLink')} up where others have {most}"
        yield text, "see `nvidia-smi nvlink --status`, and that the fabric manager runs"
    highest = max(other.power_limit_w or 0 for other in alike)
    if gpu.power_limit_w and gpu.power_limit_w < highest:
        text = f"is limited to {gpu.power_limit_w:.0f} W where others have {highest:.0f} W"
        yield text, f"nvidia-smi --id={gpu.index} --power-limit={highest:.0f}"


def _bus_has_a_gpu() -> bool:
    for device in infiniband.SYSFS.glob("bus/pci/devices/*"):
        with suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == "0x10de"
            if is_nvidia and (device / "class").read_text().startswith("0x03"):
                return True
    return False


def check_speed(gpus: Sequence[GpuReading]) -> Iterator[Result]:
    """Times a short matrix product on each idle GPU, in a process that may crash or hang."""
    if len(gpus) < 2:
        return
    idle = [gpu for gpu in gpus if is_idle(gpu)]
    if others := [label(gpu) for gpu in gpus if gpu not in idle]:
        yield Result("skip", "speed", f"leaves alone what may be in use: {', '.join(others)}")
    if len(idle) < 2:
        return
    from nvres.health.matmul import measure_in_subprocess

    with ThreadPoolExecutor(len(idle)) as pool:
        outcomes = {gpu: pool.submit(measure_in_subprocess, gpu.uuid) for gpu in idle}
    rates = {}
    for gpu, outcome in outcomes.items():
        try:
            rates[gpu] = outcome.result()
        except NvresError as error:
            yield Result("fail", "speed", f"{label(gpu)} {error}", TEST_FURTHER)
    yield from compare_speeds(rates)


def compare_speeds(
    rates: Mapping[GpuReading, float], outlier_below: float = _OUTLIER_BELOW
) -> Iterator[Result]:
    """Compares each GPU's operations per second with the others of its model."""
    for name in dict.fromkeys(gpu.name for gpu in rates):
        alike = {gpu: rate for gpu, rate in rates.items() if gpu.name == name}
        if len(alike) == 1:
            [(gpu, rate)] = alike.items()
            yield Result("skip", "speed", f"{label(gpu)} does {_tflops(rate)}, and has no peer")
            continue
        typical = statistics.median_high(alike.values())
        slow = {gpu: rate for gpu, rate in alike.items() if rate < outlier_below * typical}
        for gpu, rate in slow.items():
            text = (
                f"{label(gpu)} is an outlier: {_tflops(rate)}, "
                f"{1 - rate / typical:.0%} below its peers' {_tflops(typical)}"
            )
            fix = f"check its cooling and power; else {TEST_FURTHER}"
            yield Result("fail", "speed", text, fix, is_hardware=True)
        if not slow:
            spread = f"{min(alike.values()) / 1e12:,.0f} to {_tflops(max(alike.values()))}"
            yield Result("ok", "speed", f"{counted(len(alike), 'GPU')} ({name}) do {spread}")


def is_idle(gpu: GpuReading) -> bool:
    """False where NVML cannot tell, as under MIG, since the test might slow somebody's job."""
    if gpu.utilization is None or gpu.memory_used is None:
        return False
    return gpu.utilization < 0.1 and gpu.memory_used < _IDLE_BYTES


def _tflops(rate: float) -> str:
    return f"{rate / 1e12:,.0f} TFLOPS"


def check_home() -> Result:
    try:
        with tempfile.TemporaryFile(dir=private_folder(), buffering=0) as probe:
            probe.write(bytes(4096))
    except NvresError as error:
        return Result.of_error("fail", "home", error)
    except OSError as error:
        text = f"cannot write to {home()} ({error.strerror}), so jobs leave no journal"
        return Result("fail", "home", text, "set NVRES_HOME to a writable folder")
    return Result("ok", "home", str(home()))


def check_key() -> tuple[Result, Keys | None]:
    try:
        keys = load_keys()
    except NvresError as error:
        return Result.of_error("fail", "key", error), None
    path = None if os.environ.get("NVRES_KEY") else home() / "secret"
    if path and path.stat().st_mode & 0o077:
        text = f"{path} is open to other users, who could restart your jobs"
        return Result("fail", "key", text, f"chmod 600 {shlex.quote(str(path))}"), keys
    if keys.control is None:
        text = "view-only: it can watch jobs, but neither run nor restart them"
        return Result("warn", "key", text, "for those, use what `nvres key` prints"), keys
    return Result("ok", "key", str(path or "from NVRES_KEY")), keys


def check_descriptors() -> Result:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"{soft:,} a process" + (f", which can be raised to {hard:,}" if hard > soft else "")
    if hard >= _ENOUGH_DESCRIPTORS:
        return Result("ok", "descriptors", text)
    fix = "raise the hard limit (`ulimit -Hn`) in limits.conf, Slurm or the container's settings"
    return Result("warn", "descriptors", f"{text}; a collector needs one for each rank", fix)


def check_infiniband() -> Iterator[Result]:
    topic = "InfiniBand"
    try:
        found = BackgroundCall(infiniband.ports, "its driver").result(hardware.DEADLINE_SECONDS)
    except TimeoutError as error:
        yield Result("unknown", topic, str(error), "see `ibstat` and `dmesg`")
        return
    ports = [port for port in found if infiniband.is_allowed(port, os.environ)]
    if not ports:
        yield Result("skip", topic, "NCCL is set to use no port" if found else "no adapter")
    if up := [port.name for port in ports if port.active]:
        yield Result("ok", topic, f"up: {', '.join(up)}")
    if down := [port.name for port in ports if port.active is False]:
        fix = "check the cable and the subnet manager, or leave unused ports out of NCCL_IB_HCA"
        yield Result("warn", topic, f"down: {', '.join(down)}", fix)
    if unread := [port.name for port in ports if port.active is None]:
        yield Result("unknown", topic, f"cannot be read: {', '.join(unread)}", "see `ibstat`")


def check_collectors(keys: Keys | None) -> Iterator[Result]:
    """Asks them with the key, as a rank or the dashboard would."""
    try:
        if keys is None:
            yield Result("skip", "collector", "cannot be asked without a key")
        elif chosen := os.environ.get("NVRES_COLLECTOR"):
            yield _reach(Address.parse(chosen, "NVRES_COLLECTOR"), keys, "fail")
        elif addresses := list(dict.fromkeys(file.address for file in discovery.announced())):
            # A connection file may have outlived its collector on another host.
            with ThreadPoolExecutor(32) as pool:
                yield from pool.map(lambda address: _reach(address, keys, "warn"), addresses)
        else:
            yield _check_loopback()
    except NvresError as error:
        yield Result.of_error("fail", "collector", error)


def _check_loopback() -> Result:
    try:
        Address("127.0.0.1", 0).listen().close()
    except OSError as error:
        text = f"none could listen on 127.0.0.1 ({error.strerror})"
        return Result("fail", "collector", text, "bring the loopback interface up")
    return Result("ok", "collector", "none is running; each job starts its own")


def _reach(address: Address, keys: Keys, status_if_failed: Status) -> Result:
    try:
        numeric = until_resolved(address.resolved, ANSWER_SECONDS)
        with closing(Dial(zmq.Context.instance(), address, keys, numeric)) as dial:
            answer = _list_jobs(dial)
    except NvresError as error:
        return Result.of_error(status_if_failed, "collector", error)
    if isinstance(answer, Jobs):
        jobs = counted(len(answer.jobs), "job")
        return Result("ok", "collector", f"{address} answers, with {jobs}")
    reason = answer.reason if isinstance(answer, Refused) else type(answer).__name__
    return Result(status_if_failed, "collector", f"{address} refuses: {reason}")


def _list_jobs(dial: Dial) -> codec.FromCollector:
    deadline = time.monotonic() + ANSWER_SECONDS
    sent = accepted = False
    while not dial.socket.poll(20):
        news = dial.news()
        accepted |= "connected" in news
        if dial.key_is_wrong:
            raise NvresError(dial.wrong_key_advice())
        if "absent" in news and not accepted:
            raise NvresError(
                f"nothing listens at {dial.address}; correct the address, or start "
                f"`nvres collector --bind {dial.address}` there (a job's rank 0 there starts one)"
            )
        if time.monotonic() > deadline:
            raise NvresError(
                f"{dial.address} gave no answer in {ANSWER_SECONDS:g} s; "
                "check that it is a running nvres collector, and that no firewall is in the way"
            )
        sent = sent or dial.send(codec.encode(codec.Packet(ListJobs())))
    return codec.decode_answer(dial.socket.recv())


if __name__ == "__main__":
    main(prog_name="nvres doctor")
