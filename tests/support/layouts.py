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
    return [finding for finding in found if finding["kind"] not in _TRUE_OF_A_BUSY_MACHINE]


def reported():
    return findings(json.loads(nvres("report", "--json")[1]))


def until_found(run, kind):
    """The first finding of this kind, in a job that goes on. Also all ranks named so far."""

    def of_this_kind():
        assert run.code is None, run.output
        return [finding for finding in findings(status()) if finding["kind"] == kind]

    found = run.until(of_this_kind)
    return found[0], {rank for finding in (*found, *reported()) for rank in finding["ranks"]}


def found_in_whole_run(run):
    assert run.wait() == 0
    final_status(run)
    return reported()
