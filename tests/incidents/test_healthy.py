"""Healthy jobs get no finding of any kind. Run this alone: a busy core makes a rank slow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import nvres
from tests.support.zygote import ROOT

HERE, EXAMPLES = Path(__file__).parent, ROOT / "examples"
ENV = {
    # Else glibc may hand one rank's memory back after each step, which makes it truly slower.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "GLOO_SOCKET_IFNAME": "lo",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}
JOBS = {
    "transformers": (HERE / "transformers_job.py", [], 200),
    "lightning": (HERE / "lightning_job.py", [], 300),
    "the language model": (EXAMPLES / "language_model.py", ["--steps=600"], 600),
    "the detector": (EXAMPLES / "detector.py", ["--slow-rank=-1", "--steps=400"], 400),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_is_healthy_throughout_gets_no_finding(tmp_path, name):
    script, args, steps = JOBS[name]
    # Not forked as other tests' launchers are, since glibc reads its settings when it is loaded.
    command = [Path(sys.executable).with_name("nvres-run"), "--nproc-per-node=2", script, *args]
    subprocess.run(command, cwd=tmp_path, env=os.environ | ENV, check=True, timeout=240)
    assert json.loads(nvres("status", "--json")[1])["step"] >= steps - 1
    assert json.loads(nvres("report", "--json")[1])["findings"] == []
