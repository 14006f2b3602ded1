"""The demo's collector and job: what the job is to do, and the processes that run both."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

import psutil

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.discovery import home
from nvres.wire.errors import NvresError
from nvres.wire.keys import load_keys
from nvres.wire.operator import Frame, FrameAnswer, GetFrame, Jobs, ListJobs, Wanted
from nvres.wire.processes import ProcessHandle, end_processes
from nvres.wire.views import Cause
from nvres_tui.client import Client
from nvres_tui.demo.simulated_ranks import Cluster, reserve_descriptors

_RANKS, _SLOW_RANK = 4, 2
_SECONDS_TO_START = 300.0
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 10.0
_T = TypeVar("_T")


@dataclass(frozen=True)
class PlannedFault:
    name: str
    after: float
    """Seconds from the first step."""
    cause: Cause
    """The cause that its restart should name."""


@dataclass(frozen=True)
class Scenario:
    description: str
    command: tuple[str, ...]
    """A module and its arguments. It finds the collector in NVRES_COLLECTOR."""
    slow_rank: int | None
    faults: tuple[PlannedFault, ...] = ()
    seconds_to_finish: float = 0
    """What it may need to end well, beyond the usual."""


def real_job(
    crash_after: float = 25,
    hang_after: float = 50,
    device: str = "auto",
    backend: str | None = None,
) -> Scenario:
    return Scenario(
        f"{_RANKS} ranks of DDP training: rank {_SLOW_RANK} is slow, "
        f"one crashes after {crash_after:g} s, and one hangs after {hang_after:g} s",
        (
            "nvres.demo_job",
            f"--ranks={_RANKS}",
            f"--slow-rank={_SLOW_RANK}",
            f"--crash-after={crash_after}",
            f"--hang-after={hang_after}",
            f"--device={device}",
            *([f"--backend={backend}"] if backend else []),
        ),
        _SLOW_RANK,
        (
            PlannedFault("crash", crash_after, "exception"),
            PlannedFault("hang", hang_after, "operator"),
        ),
    )


def simulated_job(ranks: int) -> Scenario:
    reserve_descriptors(ranks)
    slow = Cluster(ranks).straggler
    return Scenario(
        f"{ranks} simulated ranks, of which rank {slow} overheats" if slow else "a simulated rank",
        ("nvres_tui.demo.simulation", str(ranks)),
        slow,
        seconds_to_finish=Cluster(ranks).seconds_to_finish,
    )


class ChildProcess:
    """A Python module as a process that cannot outlive the demo, however that ends.

    The kernel ends it with the thread that started it, so start it on the main thread.
    """

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = name
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [sys.executable, "-m", *command],
            env=environment,
            cwd="/",  # Or -m would import whatever the current folder calls `torch` or `nvres`.
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the demo, which stops its children in order.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        # No seek, which would also move the place where the child writes.
        descriptor = self._output.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def check(self) -> None:
        """Raises, with the last line of the child's output, if it has exited."""
        if (code := self._process.poll()) is not None:
            last_line = self.output.strip().rpartition("\n")[2].removeprefix("nvres: ")
            raise NvresError(
                f"the demo's {self._name} exited with code {code} "
                f"({last_line or 'no message'}); `nvres doctor` checks this machine"
            )

    def stop(self, more_seconds: float = 0) -> None:
        """Ask it to finish, then end whatever is left of it and of all that it started."""
        if self._process.poll() is None:
            descendants = []
            with suppress(psutil.Error):
                children = psutil.Process(self.pid).children(recursive=True)
                descendants = [ProcessHandle.of(child.pid) for child in children]
            end_processes([ProcessHandle.of(self.pid)], _SECONDS_TO_EXIT + more_seconds)
            end_processes(descendants, grace=0)
            self._process.wait()
        self._output.close()


def _own_environment() -> dict[str, str]:
    """This process's environment, less whatever would make the demo part of another job."""
    foreign = ("NVRES_", "SLURM_", "TORCHELASTIC_", "LOCAL_WORLD_SIZE")
    return {name: text for name, text in os.environ.items() if not name.startswith(foreign)}


class Demo:
    """Entering starts a collector and a job, and waits for its first step. Leaving ends both."""

    address: Address
    run: str
    client: Client

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._children: list[ChildProcess] = []

    def __enter__(self) -> "Demo":
        os.environ.pop("NVRES_KEY", None)  # It is another collector's, and may be view-only.
        os.environ.pop("NVRES_NOTIFY", None)  # Nobody is to be woken for a demo.
        keys = load_keys()
        with ExitStack() as self._cleanup:
            collector = self._start("collector", ("nvres_tui", "collector", "--bind=127.0.0.1:0"))
            files = self._until(
                lambda: [f for f in discovery.announced() if f.pid == collector.pid]
            )
            self.address = files[0].address
            self._job = self._start("job", self.scenario.command, NVRES_COLLECTOR=str(self.address))
            self.client = self._cleanup.enter_context(Client(self.address, keys))
            self.run = self._until(lambda: self.client.ask(ListJobs(), Jobs, 60).jobs)[0].run
            self._until(lambda: self.frame().job.step)
            cleanup = self._cleanup.pop_all()
        self._cleanup = cleanup
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def hardware(self) -> str | None:
        """What the job has said of its device and back end."""
        found = re.search("training on .*", self._job.output)
        return found[0] if found else None

    @property
    def output(self) -> str:
        return self._job.output

    def frame(self) -> Frame:
        self._check()
        return self.client.ask(GetFrame(self.run, Wanted(events=True)), FrameAnswer, 60).frame

    def _start(self, name: str, command: tuple[str, ...], **variables: str) -> ChildProcess:
        environment = {"GLOO_SOCKET_IFNAME": "lo"} | _own_environment() | variables
        environment.update(NVRES_HOME=str(home()), NVRES_JOB="demo")
        environment.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        child = ChildProcess(name, command, environment)
        self._children.append(child)
        self._cleanup.callback(child.stop, self.scenario.seconds_to_finish)
        return child

    def _check(self) -> None:
        for child in self._children:
            child.check()

    def _until(self, condition: Callable[[], _T]) -> _T:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not (value := condition()):
            self._check()
            if time.monotonic() > deadline:
                raise NvresError(
                    f"the demo's job took no step in {_SECONDS_TO_START:g} s; "
                    "`nvres doctor` checks this machine"
                )
            time.sleep(0.1)
        return value
