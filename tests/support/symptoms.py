"""Runs `symptom_job` under `nvres-run`."""

from pathlib import Path

from tests.support import symptom_job
from tests.support.cli import final_status, status

KINDS = ("stall", "memory_growth")
"""A busy machine rightly gets findings of other kinds."""


def _start(nvres_run, kind, steps, env=None):
    flags = ("--standalone", "--nproc-per-node", "2")
    return nvres_run(Path(symptom_job.__file__), *flags, args=(kind, str(steps)), env=env)


def final_findings(nvres_run, kind, steps, env=None):
    """And the whole last status."""
    job = _start(nvres_run, kind, steps, env)
    assert job.wait() == 0
    last = final_status(job)
    return [each for each in last["findings"] if each["kind"] in KINDS], last


def found_while_running(nvres_run, kind, finding):
    job = _start(nvres_run, kind, 1500)

    def found():
        return next((f for f in status().get("findings", ()) if f["kind"] == finding), None)

    return job.until(found)
