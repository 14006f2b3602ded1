"""Real jobs for tests: plain processes, the way srun starts them."""

import json
import os
import signal
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.ports import free_port
from tests.support.waiting import until


def say(**facts):
    """For a rank's script: tell the test something. See `Job.said`."""
    os.write(1, f"\nSAID {json.dumps(facts)}\n".encode())


def idle():
    """Python runs no handler during a sleep that began just after the signal came."""
    while True:
        time.sleep(0.05)


def take_peak():
    """For a rank's script: the most bytes that it has had resident since the last call."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def processes_of(home):
    """Every living process that a test started, known by the test's own NVRES_HOME."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("NVRES_HOME") == str(home):
                found.append(process)
    return found


class Rank:
    def __init__(self, pid, log):
        self.pid, self.log = pid, log

    @property
    def code(self):
        """None while it runs; negative for a signal."""
        path = Path(f"{self.log}.code")
        return int(path.read_text()) if path.exists() else None

    @property
    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def signal(self, number):
        if self.code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Job:
    """`script` is a path, or source text."""

    def __init__(self, zygote, folder, script, ranks, args=(), env=None):
        folder.mkdir(exist_ok=True)
        self.folder, self._zygote, self._args = folder, zygote, args
        self.script = script if isinstance(script, Path) else folder / "train.py"
        if isinstance(script, str):
            self.script.write_text(textwrap.dedent(script))
        self._env = {
            **os.environ,
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            **(env or {}),
        }
        self.ranks = []
        for rank in range(ranks):
            self.add(rank)

    def add(self, rank):
        """Start a further process with this rank."""
        env = self._env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        log = self.folder / f"process{len(self.ranks)}.log"
        pid = self._zygote.start([self.script, *self._args], env, log, self.folder)
        self.ranks.append(Rank(pid, log))
        return self.ranks[-1]

    @property
    def output(self):
        return "".join(f"--- process {n}\n{rank.output}" for n, rank in enumerate(self.ranks))

    def said(self, key):
        """What the scripts passed to `say` along with this key, plus the `process` that did."""
        return [
            facts | {"process": number}
            for number, rank in enumerate(self.ranks)
            for line in rank.output.split("\n")[:-1]
            if line.startswith("SAID ") and key in (facts := json.loads(line[5:]))
        ]

    def until(self, condition, seconds=120):
        return until(condition, lambda: f"the job, which said:\n{self.output[-8000:]}", seconds)

    def wait(self, seconds=120):
        """The exit codes."""
        self.until(lambda: all(rank.code is not None for rank in self.ranks), seconds)
        return [rank.code for rank in self.ranks]

    def kill(self):
        for rank in self.ranks:
            rank.signal(signal.SIGKILL)
