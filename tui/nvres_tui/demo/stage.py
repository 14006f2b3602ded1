"""Puts a job and a collector in place for as long as the demo lasts."""

import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.home import home
from nvres.wire.keys import load_keys
from nvres.wire.operator import Frame, FrameAnswer, GetFrame, Jobs, ListJobs, Wanted
from nvres.wire.views import Cause
from nvres_tui.client import Client
from nvres_tui.demo.children import Child, own_environment
from nvres_tui.demo.simulation import Cluster, reserve_descriptors

_RANKS, _SLOW_RANK = 4, 2
_SECONDS_TO_START = 300.0
_T = TypeVar("_T")


@dataclass(frozen=True)
class Fault:
    name: str
    after: float
    """Seconds from the first step."""
    cause: Cause
    """Of the restart that ends it."""


@dataclass(frozen=True)
class Play:
    description: str
    command: tuple[str, ...]
    """A module and its arguments. It finds the collector in NVRES_COLLECTOR."""
    slow_rank: int | None
    faults: tuple[Fault, ...] = ()


def real_job(
    crash_after: float = 25,
    hang_after: float = 50,
    device: str = "auto",
    backend: str | None = None,
) -> Play:
    return Play(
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
        (Fault("crash", crash_after, "exception"), Fault("hang", hang_after, "operator")),
    )


def simulated_job(ranks: int) -> Play:
    reserve_descriptors(ranks)
    slow = Cluster(ranks).straggler
    return Play(
        f"{ranks} simulated ranks, of which rank {slow} overheats" if slow else "a simulated rank",
        ("nvres_tui.demo.simulation", str(ranks)),
        slow,
    )


class Stage:
    """Entering it returns once the job has taken a step. Leaving it leaves nothing running."""

    address: Address
    run: str
    client: Client

    def __init__(self, play: Play) -> None:
        self.play = play
        self._children: list[Child] = []

    def __enter__(self) -> "Stage":
        os.environ.pop("NVRES_KEY", None)  # It is another collector's, and may be view-only.
        keys = load_keys()
        with ExitStack() as self._cleanup:
            collector = self._start("collector", ("nvres_tui", "collector", "--bind=127.0.0.1:0"))
            files = self._until(
                lambda: [f for f in discovery.announced() if f.pid == collector.pid]
            )
            self.address = files[0].address
            self._job = self._start("job", self.play.command, NVRES_COLLECTOR=str(self.address))
            self.client = self._cleanup.enter_context(Client(self.address, keys))
            self.run = self._until(lambda: self.client.ask(ListJobs(), Jobs, 60).jobs)[0].run
            self._until(lambda: self.look().job.step)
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

    def look(self) -> Frame:
        self._check()
        return self.client.ask(GetFrame(self.run, Wanted(events=True)), FrameAnswer, 60).frame

    def _start(self, name: str, command: tuple[str, ...], **variables: str) -> Child:
        environment = {"GLOO_SOCKET_IFNAME": "lo"} | own_environment() | variables
        environment.update(NVRES_HOME=str(home()), NVRES_JOB="demo")
        environment.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        child = Child(name, command, environment)
        self._children.append(child)
        self._cleanup.callback(child.stop)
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
