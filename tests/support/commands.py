"""Real commands for tests of `nvres exec`, each a new interpreter. Import the `command` fixture."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.launchers import Launcher
from tests.support.ports import free_port
from tests.support.zygote import ROOT

JOBS = ROOT / "tests" / "launchers" / "jobs"


def said(folder, key):
    """What the jobs in `JOBS` passed to `trouble.say` along with this key."""
    path = folder / "said"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [facts for facts in map(json.loads, lines) if key in facts]


def job_environment(folder):
    return {
        "TROUBLE_FOLDER": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hf"),
    }


class Command(Launcher):
    def __init__(self, words, folder, log, env, **options):
        self.folder, self.log = folder, log
        variables = {
            **os.environ,
            **job_environment(folder),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TEST_PORT": str(free_port()),
            **env,
        }
        with log.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, words)),
                cwd=folder,
                env=variables,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
            )

    @property
    def code(self):
        return self.process.poll()

    def said(self, key):
        return said(self.folder, key)

    def order(self, name):
        (self.folder / name).touch()

    def withdraw(self, name):
        (self.folder / name).unlink()


@pytest.fixture
def command(tmp_path):
    """command(*words, env={}, **popen_options) gives a `Command`, run in `tmp_path`."""
    commands = []

    def start(*words, env=None, **options):
        log = tmp_path / f"command{len(commands)}.log"
        commands.append(Command(words, tmp_path, log, env or {}, **options))
        return commands[-1]

    yield start
    for each in commands:
        if each.code is None:
            with suppress(ProcessLookupError):
                os.killpg(each.process.pid, signal.SIGKILL)
            each.process.wait()
        print(each.output[-20000:])
