"""The real command on a real terminal, against a real collector with simulated ranks."""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from nvres.wire.address import Address
from nvres.wire.keys import load_keys
from nvres_tui.live_jobs import pick_job, survey
from nvres_tui.sources.live import LiveSource
from tests.support.cli import status
from tests.support.dashboard import viewing
from tests.support.ports import free_port
from tests.support.terminal import Terminal
from tests.support.waiting import until


class Site:
    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.address = Address("127.0.0.1", free_port())
        self.start_collector()
        self.start_job()

    def start_collector(self):
        self.collector = self._start("nvres_tui", "collector", f"--bind={self.address}")

    def start_job(self):
        before = len(survey().jobs)
        self._start("nvres_tui.demo.simulation", "4")
        until(lambda: sum(job.summary.state == "running" for job in survey().jobs) > before)

    def _start(self, *command):
        line = ["env", f"NVRES_COLLECTOR={self.address}", sys.executable, "-m", *command]
        process = self._cleanup.enter_context(subprocess.Popen(line))
        self._cleanup.callback(process.kill)
        return process


@pytest.fixture
def site():
    with ExitStack() as cleanup:
        yield Site(cleanup)


def styles(terminal):
    """The first number of each style that was set, and of each colour within it."""
    found = set()
    for codes in re.findall(rb"\x1b\[([0-9;]+)m", terminal.output):
        found.update(map(int, re.sub(rb"([34]8);(5;\d+|2;\d+;\d+;\d+)", rb"\1", codes).split(b";")))
    return found


def test_any_terminal_is_readable_and_losing_it_leaves_the_job_alone(site):
    with Terminal("top", "--readonly", env={"NO_COLOR": "1"}) as terminal:
        terminal.sees("SIMULATED")
        terminal.sees("▶")
        assert styles(terminal) <= {0, 1, 7, 39, 49}
        terminal.type("Ry")
        terminal.sees("--readonly")
        terminal.hang_up()
        assert terminal.wait() == 0

    sparse = {"TERM": "screen", "PYTHONIOENCODING": "ascii"}
    with Terminal("top", env=sparse, controlling=False) as terminal:
        terminal.sees("sim0000")
        assert terminal.output.isascii()
        assert not styles(terminal) & {38, 48}
        terminal.type("R")
        terminal.sees("Cancel")
        terminal.hang_up()
        assert terminal.wait() in (0, 1)  # 1 if reading the dead terminal failed first.

    with Terminal("top", env={"NVRES_KEY": load_keys().view_only_text}) as terminal:
        terminal.sees("read-only")
        terminal.type("Ry")
        terminal.sees("view-only")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == 0
        assert b"\x1b[?1049l" in terminal.output  # It left the alternate screen.

    piped = subprocess.run([sys.executable, "-m", "nvres_tui", "top"], capture_output=True)
    assert (piped.returncode, b"\x1b" in piped.stdout) == (0, False)
    assert b"sim0000" in piped.stdout
    assert (status()["state"], status()["generation"]) == ("running", 0)


def test_several_jobs_open_the_picker_and_keys_typed_ahead_reach_their_dialog(site):
    site.start_job()
    with Terminal("top") as terminal:
        terminal.sees("Choose a job")
        terminal.type("\r")
        terminal.sees("sim0000")
        terminal.type("Ry")
        terminal.sees("Restarted")
        terminal.type("q")
        assert terminal.wait() == 0
    assert sorted(job.summary.generation for job in survey().jobs) == [0, 1]


async def test_the_collector_goes_away_and_comes_back(site):
    async with viewing(LiveSource(pick_job())) as viewer:
        await viewer.sees("RUNNING", "sim0000")
        site.collector.kill()
        await viewer.sees("STALE", "s old", "R restart (off)", "sim0000")
        await viewer.press("R", "y")
        await viewer.sees("No restart: the data is")
        site.start_collector()
        await viewer.loses("STALE")
        await viewer.sees("ranks 4/4", "restarts 0", "R restart Enter")
