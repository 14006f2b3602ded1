"""Runs what --preflight asks of a node, in processes that are gone before the workers start.

The server is forked from the launcher when that has imported torch, and has neither threads nor
CUDA. So probes start at once, whatever the workers preload. The server itself only waits for them,
and answers in time however they hang or crash.
"""

import multiprocessing
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import msgspec

from nvres.agent import signals
from nvres.agent.supervisor import ProbeAnswer
from nvres.health import doctor
from nvres.health.doctor import Result
from nvres.health.probes import DeviceProbe, HostReport, WrongResultError, check_host
from nvres.rank.faults import summarize
from nvres.wire import limits
from nvres.wire.address import Address, reserved_port
from nvres.wire.errors import NvresError
from nvres.wire.nodes import Exited
from nvres.wire.preflight import LINK_SECONDS, HostChecked, LinkTested, Pair, Probe
from nvres.wire.telemetry import GpuReading
from nvres.wire.text import clip

_SLOW_GPU_BELOW = 0.75
"""Further from its peers than the doctor asks, since the test is shorter and costs a host."""
_SECONDS_TO_GET_READY = 1.0
_SECONDS_TO_EXIT = 2.0
_CHECK_THE_SOFTWARE = "check that this build of torch suits the GPUs and their driver"


@dataclass(frozen=True)
class _Request:
    probe: Probe | None
    workers: int | None = None
    address: str = ""


class ProbeServer:
    """The launcher's end. Make it in a process without threads."""

    def __init__(self) -> None:
        self._server: _Child | None = _Child(_serve)
        self._request = _Request(None)

    def describe(self, workers: int, address: str | None, collector: Address) -> None:
        """Unless this is called, all GPUs are checked. `address` is from --local-addr."""
        self._request = _Request(None, workers, address or _address_towards(collector))

    def descriptors(self) -> list[int]:
        return [self._server.pipe.fileno()] if self._server else []

    def obey(self, probe: Probe | None) -> None:
        """Starts the probe unless it has already. With None, the probes' processes end."""
        if self._server and probe != self._request.probe:
            self._request = replace(self._request, probe=probe)
            self._server.send(self._request)

    def answers(self) -> list[ProbeAnswer]:
        """Never blocks. If the server is lost, the collector finds that no answer comes."""
        answers = []
        while self._server and self._server.pipe.poll():
            if isinstance(answer := self._server.receive(), _Failure):
                self.close()
            else:
                answers.append(answer)
        return answers

    def close(self) -> None:
        """Returns when the probes have let go of their GPUs, unless one is stuck in the driver."""
        if self._server:
            self._server.pipe.close()
            self._server.process.join(2 * _SECONDS_TO_EXIT)
            self._server.process.kill()
            self._server = None


def _address_towards(collector: Address) -> str:
    """By which the other nodes reach this one. Only the first node's name has to resolve."""
    with suppress(OSError, NvresError):
        there = collector.resolved()
        with socket.socket(there.family, socket.SOCK_DGRAM) as route:
            route.connect((there.host, there.port))  # It picks a route, and sends nothing.
            own = Address(route.getsockname()[0], 0)
        return "" if own.is_loopback else own.host
    return ""


@dataclass(frozen=True)
class _Failure:
    """In place of a child's answer."""

    text: str
    is_fault: bool = False
    """The device is to blame, and not the probe or the time that it had."""
    is_wrong: bool = False
    """It gave a false result."""


class _Child:
    """A forked process that runs a function, with a pipe to it."""

    def __init__(self, function: Callable[[Connection], None]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = function, theirs, signals.dying_with_this_process()
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=arguments)
        self.process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` notices its death.
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(_SECONDS_TO_EXIT)
            return _Failure(f"its probe ended ({Exited(0, self.process.exitcode).in_words()})")

    def _run(
        self, function: Callable[[Connection], None], pipe: Connection, tie: Callable[[], None]
    ) -> None:
        tie()
        self.pipe.close()
        try:
            function(pipe)
        except Exception as error:
            is_fault = isinstance(error, NvresError)
            text = str(error) if is_fault else summarize(error)
            with suppress(OSError):
                pipe.send(_Failure(text, is_fault, isinstance(error, WrongResultError)))
        os._exit(0)  # Finalising would wait for a group that may hang.


def _serve(pipe: Connection) -> None:
    os.setsid()
    signals.prctl(signals.SET_NAME, b"nvres-probe", 0, 0, 0)
    for number in (*signals.STOPPING, *signals.FORWARDED):  # These are the launcher's to act on.
        signal.signal(number, signal.SIG_IGN)
    # What gloo and NCCL print is no part of the job's output, and a probe is no rank.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    os.environ["NVRES_DISABLE"] = "1"
    with reserved_port() as port:
        host = _Host(pipe, port)
        with suppress(EOFError, OSError):
            while True:
                host.obey(pipe.recv())
        host.end_probes()


def _probe_host(workers: int | None, pipe: Connection) -> None:
    pipe.send(check_host(workers))


def _probe_device(make: Callable[[], DeviceProbe], is_first: bool, pipe: Connection) -> None:
    """It stays for all rounds, since starting CUDA for each would take too long."""
    probe = make()
    speed = probe.speed() if is_first else None
    probe.warm_up()
    pipe.send(speed)
    while True:
        pipe.send(probe.test_link(pipe.recv()))


class _Superseded(Exception):
    """The launcher has another request."""


class _Host:
    """The server's side: this host's probes, one for each GPU or else one for the CPU."""

    def __init__(self, launcher: Connection, port: int) -> None:
        self._launcher, self._port = launcher, port
        self._gpus: list[GpuReading] = []
        self._probes: list[_Child] = []
        self._starting: list[_Child] = []

    def obey(self, request: _Request) -> None:
        if (probe := request.probe) is None:
            self.end_probes()
            return
        deadline = time.monotonic() + probe.seconds
        try:
            if probe.pair:
                self._launcher.send(self._test_link(probe.pair, deadline))
            else:
                self._launcher.send(self._check(request, deadline))
        except _Superseded:
            self.end_probes()

    def end_probes(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        for probe in self._probes:
            probe.process.kill()
        for probe in self._probes:
            probe.process.join(max(0.0, deadline - time.monotonic()))
            probe.pipe.close()
        self._probes, self._starting = [], []

    def _check(self, request: _Request, deadline: float) -> HostChecked:
        self.end_probes()
        self._probes = [_Child(partial(_probe_host, request.workers))]
        too_late = _Failure(f"its checks did not end in {deadline - time.monotonic():.0f} s")
        report = self._gather(self._probes, deadline).get(self._probes[0], too_late)
        self.end_probes()
        if not isinstance(report, HostReport):
            return _summary([Result("unknown", "", report.text)])
        if any(result.status == "fail" for result in report.results):
            return _summary(report.results)
        self._gpus = report.gpus
        self._start_probes(is_first=True)
        ready, self._starting = self._gather(self._probes, deadline), []
        speeds = [ready.get(probe, too_late) for probe in self._probes]
        results = [*report.results, *_judge_devices(self._gpus, speeds)]
        if any(isinstance(speed, _Failure) for speed in speeds):
            self.end_probes()
            return _summary(results)
        return _summary(results, gpus=len(self._gpus), address=request.address, port=self._port)

    def _test_link(self, pair: Pair, deadline: float) -> LinkTested:
        began = time.monotonic()
        if not self._get_ready(began + _SECONDS_TO_GET_READY):
            return LinkTested(pair.number, is_ready=self._get_ready(deadline))
        used = self._probes[: pair.gpus or 1]
        for probe in used:
            probe.send(pair)
        answers = self._gather(used, min(deadline, began + LINK_SECONDS))
        seconds = time.monotonic() - began
        rates = [answers.get(p, _Failure(f"no answer in {seconds:.0f} s")) for p in used]
        tested = _judge_link(pair.number, self._gpus, rates, seconds)
        if not tested.problem:
            return tested
        # Its collective may never end. The next round should find new probes ready.
        self.end_probes()
        return msgspec.structs.replace(tested, is_ready=self._get_ready(deadline))

    def _start_probes(self, *, is_first: bool) -> None:
        devices: Sequence[GpuReading | None] = self._gpus or [None]
        makers = [partial(DeviceProbe, slot, gpu, self._port) for slot, gpu in enumerate(devices)]
        self._probes = [_Child(partial(_probe_device, make, is_first)) for make in makers]
        self._starting = self._probes

    def _get_ready(self, deadline: float) -> bool:
        if not self._probes:
            self._start_probes(is_first=False)
        answers = self._gather(self._starting, deadline)
        self._starting = [probe for probe in self._starting if probe not in answers]
        if any(isinstance(answer, _Failure) for answer in answers.values()):
            self.end_probes()
        return bool(self._probes) and not self._starting

    def _gather(self, probes: list[_Child], deadline: float) -> dict[_Child, Any]:
        """The next answer of each probe that gives one in time."""
        answers, awaited = {}, {probe.pipe: probe for probe in probes}
        while awaited and (left := deadline - time.monotonic()) > 0:
            ready = wait([self._launcher, *awaited], left)
            if self._launcher in ready:
                raise _Superseded
            for pipe in awaited.keys() & ready:
                probe = awaited.pop(pipe)
                answers[probe] = probe.receive()
        return answers


def _judge_devices(gpus: list[GpuReading], speeds: list[float | _Failure | None]) -> list[Result]:
    results, rates = [], {}
    # Unless another GPU ran the product, torch may just not be built for this model.
    some_ran = any(isinstance(speed, float) for speed in speeds)
    for slot, speed in enumerate(speeds):
        topic = doctor.label(gpus[slot]) if gpus else ""
        if isinstance(speed, _Failure) and speed.is_fault:
            is_hardware = speed.is_wrong or some_ran
            fix = doctor.TEST_FURTHER if is_hardware else _CHECK_THE_SOFTWARE
            results.append(Result("fail", topic, speed.text, fix, is_hardware))
        elif isinstance(speed, _Failure):
            results.append(Result("unknown", topic, speed.text))
        elif speed:
            rates[gpus[slot]] = speed
    return [*results, *doctor.compare_speeds(rates, _SLOW_GPU_BELOW)]


def _judge_link(
    number: int, gpus: list[GpuReading], rates: list[float | _Failure], seconds: float
) -> LinkTested:
    failures = [(slot, rate) for slot, rate in enumerate(rates) if isinstance(rate, _Failure)]
    if not failures:
        return LinkTested(number, min(x for x in rates if isinstance(x, float)), seconds=seconds)
    slot, worst = max(failures, key=lambda each: each[1].is_wrong)
    where = f"{doctor.label(gpus[slot])}: " if gpus else ""
    problem = clip(where + worst.text, limits.LINE_CHARS)
    return LinkTested(number, problem=problem, seconds=seconds, is_wrong=worst.is_wrong)


def _summary(results: list[Result], **more: Any) -> HostChecked:
    def words(status: str) -> str:
        found = (each for each in results if each.status == status)
        lines = (f"{each.topic}: {each.text}" if each.topic else each.text for each in found)
        return clip("; ".join(lines), limits.LINE_CHARS)

    fix = next((each.fix for each in results if each.status == "fail"), "")
    is_hardware = any(each.is_hardware for each in results)
    return HostChecked(
        words("fail"), fix, words("unknown"), words("warn"), is_hardware=is_hardware, **more
    )
