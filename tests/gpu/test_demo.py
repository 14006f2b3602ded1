"""The job of `nvres demo --device gpu`, with its faults brought forward."""

import os
from pathlib import Path

import pytest

from nvres_tui.demo.headless import run_headless
from nvres_tui.demo.processes import Demo, real_job
from tests.gpu import ON_STAND_IN
from tests.support.cli import status
from tests.support.waiting import until
from tests.support.zygote import search_path


@pytest.fixture(autouse=True)
def stand_in_for_the_demo(monkeypatch):
    if ON_STAND_IN:
        site = Path(__file__).with_name("demo_site")
        monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{search_path()}")


def test_the_demo_trains_names_its_slow_rank_and_recovers_from_its_crash_and_its_hang(capsys):
    device, backend = ("standin", "standin_ccl") if ON_STAND_IN else ("cuda", "nccl")
    with Demo(real_job(crash_after=5, hang_after=10, device="gpu")) as demo:
        assert f" {device} device" in demo.hardware
        assert demo.hardware.endswith(f"with {backend}")
        run_headless(demo, seconds=11)
        now = status()
        until(lambda: (status()["loss"] or 1) < 1, "the loss to fall")
    crash, hang = now["restarts"]
    assert (crash["cause"], crash["ranks"], crash["how"]) == ("exception", [1], "in_process")
    assert (hang["asked_by"], hang["how"]) == ("the demo", "in_process")
    assert "rank 3" in next(
        line for line in capsys.readouterr().out.split("\n") if "read_sh" in line
    )
