"""Runs `layout_job.py` under `nvres-run`, and says what was found."""

import json
import math
from pathlib import Path

from tests.support.cli import final_status, nvres, status

JOB = Path(__file__).with_name("layout_job.py")
_TRUE_OF_A_BUSY_MACHINE = ("job_slowdown", "uneven_work", "stall")


def start_layout(nvres_run, layout, *args):
    ranks = math.prod(int(dimension.partition("=")[2]) for dimension in layout.split(","))
    return nvres_run(JOB, "--standalone", f"--nproc-per-node={ranks}", args=(layout, *args))


def findings(view):
    found = view.get("findings", ())
    return [
        finding
        for finding in found
        if finding["kind"] not in _TRUE_OF_A_BUSY_MACHINE and not _is_starved(finding)
    ]


def _is_starved(finding):
    return "starved of CPU" in finding["summary"]


def reported():
    return findings(json.loads(nvres("report", "--json")[1]))


def until_slow(run, rank):
    """Waits until the rank is found slow. Gives that finding, and the other ranks named so far."""

    def naming_it():
        assert run.code is None, run.output
        found = status().get("findings", ())
        return next((f for f in found if (f["kind"], f["ranks"]) == ("slow_rank", [rank])), None)

    finding = run.until(naming_it)
    return finding, {other for each in reported() for other in each["ranks"]} - {rank}


def found_in_whole_run(run):
    assert run.wait() == 0
    final_status(run)
    return reported()
