import os
from contextlib import suppress

import psutil
import pytest
from hypothesis import settings

from tests.support.commands import command  # noqa: F401
from tests.support.jobs import Job, processes_of
from tests.support.launchers import nvres_run  # noqa: F401
from tests.support.ports import reservations
from tests.support.zygote import Zygote

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own secret, connection files and journals, and leaves nothing running."""
    for name in list(os.environ):
        if name.startswith(("NVRES_", "SLURM_")):
            monkeypatch.delenv(name)
    folder = tmp_path / "home"
    monkeypatch.setenv("NVRES_HOME", str(folder))
    yield folder
    if folder.exists():
        for process in processes_of(folder):
            with suppress(psutil.Error):
                process.kill()
        log = folder / "collector.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()


@pytest.fixture
def no_snapshots(monkeypatch):
    """For tests of what serves in their absence. When they are taken depends on the clock."""
    monkeypatch.setenv("NVRES_SNAPSHOT_EVERY", "0")


@pytest.fixture(autouse=True)
def reserved_ports():
    with reservations:
        yield


@pytest.fixture(scope="session")
def zygote():
    server = Zygote()
    yield server
    server.close()


@pytest.fixture
def start_job(zygote, tmp_path):
    """start_job(script, ranks=4, args=(), env=None) gives a `Job` of real processes."""
    jobs = []

    def start(script, ranks=4, args=(), env=None):
        jobs.append(Job(zygote, tmp_path / f"job{len(jobs)}", script, ranks, args, env))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        print(job.output[-20000:])
