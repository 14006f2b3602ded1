"""Real `nvres-run` processes for tests. Import the `nvres_run` fixture from here."""

import json
import os
import signal
import textwrap
from pathlib import Path

import pytest

from tests.support.jobs import Rank
from tests.support.waiting import until
from tests.support.zygote import search_path

_ENTRY = Path(__file__).with_name("launcher_entry.py")


class Launcher(Rank):
    """Has `pid`, `code`, `signal(number)` and `output`, which holds its workers' too."""

    def said(self, key):
        """What the workers passed to `say` along with this key."""
        lines = self.output.split("\n")[:-1]
        facts = (json.loads(line[5:]) for line in lines if line.startswith("SAID "))
        return [fact for fact in facts if key in fact]

    def until(self, condition, seconds=120):
        return until(
            condition, lambda: f"the launcher, which said:\n{self.output[-8000:]}", seconds
        )

    def while_running(self, condition):
        """Like `until`, but fails as soon as the launcher ends."""
        value = self.until(lambda: condition() or self.code is not None)
        assert self.code is None, self.output[-8000:]
        return value

    def wait(self, seconds=120):
        """The exit code."""
        self.until(lambda: self.code is not None, seconds)
        return self.code


@pytest.fixture
def nvres_run(zygote, tmp_path):
    """nvres_run(script, *flags, args=(), env=None) gives a `Launcher`, run in `tmp_path`.

    `script` is a path, or source text for train.py. With None, the flags are all there is.
    """
    launchers = []

    def start(script, *flags, args=(), env=None, entry=_ENTRY):
        if isinstance(script, str):
            source, script = textwrap.dedent(script), tmp_path / "train.py"
            if not script.exists() or script.read_text() != source:
                script.write_text(source)
        variables = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "PET_LOCAL_ADDR": "127.0.0.1",
            "PYTHONPATH": search_path(),
            "PET_LOG_DIR": str(tmp_path / "logs"),
            **(env or {}),
        }
        log = tmp_path / f"launcher{len(launchers)}.log"
        words = [entry, *flags, *([script] if script else []), *args]
        launchers.append(Launcher(zygote.start(words, variables, log, tmp_path), log))
        return launchers[-1]

    yield start
    for launcher in launchers:
        launcher.signal(signal.SIGKILL)
        print(f"--- {launcher.log.name}\n{launcher.output[-20000:]}")
