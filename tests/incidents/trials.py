"""Runs one scenario under the real `nvres-run`, and notes what an operator would have seen."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil

from tests.incidents.scenarios import JOB, RANKS, SCENARIOS, Scenario
from tests.support.cli import nvres, status
from tests.support.jobs import processes_of
from tests.support.waiting import until
from tests.support.zygote import search_path

_FIRST_STEPS = range(20, 60)
_PATIENCE_SECONDS = 45
"""From the start of the fault."""
_SETTLE_SECONDS = 2
"""A finding is watched for this long, so that one that comes beside it or after it is seen."""
_POLL_SECONDS = 0.25


@dataclass
class Trial:
    name: str
    scenario: Scenario
    rank: int
    step: int
    folder: Path
    finding: dict | None = None
    """The last of the right kind that `status` showed."""
    seconds: float | None = None
    """From the fault until `status` first showed a finding of that kind with that culprit."""
    seen: dict = field(default_factory=dict)
    """The summary of each finding in any status or in the report, by kind and ranks."""
    reported: list = field(default_factory=list)

    @property
    def culprits(self):
        return [self.rank] if self.scenario.has_culprit else []

    @property
    def dumps(self):
        return self.folder / "dumps"

    @property
    def is_kind_right(self):
        if self.scenario.kind is None:
            return not self.seen
        return bool(self.finding) and self.scenario.reason in (None, self.finding["reason"])

    @property
    def is_culprit_right(self):
        return bool(self.finding) and self.finding["ranks"] == self.culprits

    @property
    def is_line_right(self):
        place = (self.finding and self.finding["location"]) or {}
        return (place.get("file"), place.get("line")) == (str(JOB), self.scenario.line)

    @property
    def innocents(self):
        return sorted({rank for _, ranks in self.seen for rank in ranks} - set(self.culprits))

    @property
    def mistakes(self):
        scenario, is_faulty = self.scenario, self.scenario.kind is not None
        in_report = any(each["kind"] == scenario.kind for each in self.reported)
        wrong = {
            "kind or reason": not self.is_kind_right,
            "culprit": is_faulty and not self.is_culprit_right,
            "line": scenario.line is not None and not self.is_line_right,
            "names an innocent rank": self.innocents,
            "not in the report": is_faulty and not in_report,
        }
        return [what for what, is_wrong in wrong.items() if is_wrong]

    def __str__(self):
        found = self.finding and (self.finding["reason"], self.finding["location"])
        return "\n".join(
            [
                f"{self.name} on rank {self.rank} at step {self.step}, line {self.scenario.line}",
                f"reason and line found: {found}",
                *(f"{kind} of {list(ranks)}: {text}" for (kind, ranks), text in self.seen.items()),
            ]
        )

    def note(self, findings):
        self.seen |= {(each["kind"], tuple(each["ranks"])): each["summary"] for each in findings}


def run_trial(name, seed, folder):
    """The seed and the name choose the rank and the step. The job's output is in FOLDER/log."""
    choose = random.Random(f"{name} {seed}")
    trial = Trial(
        name, SCENARIOS[name], choose.randrange(RANKS), choose.choice(_FIRST_STEPS), folder
    )
    with mock.patch.dict(os.environ, NVRES_HOME=str(folder / "home")):
        with _launched(trial) as launcher:
            _watch(trial, launcher)
            if trial.scenario.has_dumps and launcher.poll() is None:
                trial.dumps.mkdir()
                until(lambda: len(list(trial.dumps.iterdir())) == RANKS, "the dumps")
        code, report, error = nvres("report", "--json")
    assert code == 0, error + (folder / "log").read_text()
    trial.reported = json.loads(report)["findings"]
    trial.note(trial.reported)
    return trial


@contextmanager
def _launched(trial):
    scenario, folder = trial.scenario, trial.folder
    flags = ["--standalone", f"--nproc-per-node={RANKS}"]
    job = [JOB, scenario.fault, scenario.layout, str(trial.rank), str(trial.step), folder]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": search_path(), "TMPDIR": str(folder)}
    with (folder / "log").open("w") as log:
        launcher = subprocess.Popen(
            [Path(sys.executable).with_name("nvres-run"), *flags, *job],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield launcher
        launcher.terminate()
        launcher.wait(120)
        until(lambda: not status().get("live"), "the last status")
    finally:
        for process in processes_of(folder / "home"):
            with suppress(psutil.Error):
                process.kill()
        launcher.wait()


def _watch(trial, launcher):
    began = trial.folder / "began"
    until(lambda: began.exists() or launcher.poll() is not None, "the fault", seconds=240)
    deadline = time.monotonic() + _PATIENCE_SECONDS * (3 if trial.scenario.ends else 1)
    while time.monotonic() < deadline:
        has_exited, now = launcher.poll() is not None, status()
        trial.note(findings := now.get("findings", ()))
        found = next((each for each in findings if each["kind"] == trial.scenario.kind), None)
        if found and not (trial.finding and trial.finding["ranks"] == found["ranks"]):
            trial.seconds = time.monotonic() - float(began.read_text())
            if not trial.scenario.ends:
                deadline = time.monotonic() + _SETTLE_SECONDS
        # What explains why a job ended has to be in its last status.
        trial.finding = found if trial.scenario.ends else found or trial.finding
        if has_exited and not now.get("live"):
            return
        time.sleep(_POLL_SECONDS)
