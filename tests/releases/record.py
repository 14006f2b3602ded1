"""Keeps what a release wrote, printed and offered. A release is recorded once, and never again.

With that release installed: python tests/releases/record.py ITS_EXAMPLES tests/releases/COMMIT
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import surface


def nvres(*words):
    return subprocess.check_output([sys.executable, "-m", "nvres_tui", *words], text=True)


def wait_for(condition):
    while not (found := condition()):
        time.sleep(0.1)
    return found


def record(examples, target, home):
    (target / "examples").mkdir(parents=True)
    for example in examples.glob("*.py"):
        shutil.copy(example, target / "examples")
    script = Path(__file__).with_name("job.py").resolve()
    command = ["-m", "nvres.launch", "--nproc-per-node=2", script, "checkpoints", "120", "0.02"]
    job = subprocess.Popen([sys.executable, *command], cwd=target, stdout=subprocess.PIPE)
    [connection_file] = wait_for(lambda: list(home.glob("collectors/*.json")))
    shutil.copy(connection_file, target / "connection.json")
    (target / "trained.json").write_bytes(job.communicate()[0])
    wait_for(lambda: not list(home.glob("journals/*-wal")))
    for older in sorted(target.glob("checkpoints/step-*"))[:-1]:
        shutil.rmtree(older)

    [journal] = home.glob("journals/*.sqlite")
    shutil.copy(journal, target / "journal.sqlite")
    for name in ("status", "report", "events"):
        (target / f"{name}.json").write_text(nvres(name, str(journal), "--json"))
    (target / "timings.csv").write_text(nvres("report", str(journal), "--csv"))
    shutil.copy(home / "secret", target / "sample-secret")
    (target / "sample-view-key").write_text(nvres("key", "--view-only"))
    public = {"names": surface.names(), "flags": surface.flags()}
    (target / "surface.json").write_text(json.dumps(public))


with tempfile.TemporaryDirectory() as scratch:
    os.environ["NVRES_HOME"] = scratch
    record(Path(sys.argv[1]), Path(sys.argv[2]), Path(scratch))
