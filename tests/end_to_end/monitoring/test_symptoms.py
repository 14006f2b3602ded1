"""Stalls and growing memory, from an unchanged script under `nvres-run` to the commands."""

import json

from pytest import approx

from tests.support.cli import nvres
from tests.support.symptom_job import CULPRIT, EVERY, line_of
from tests.support.symptoms import final_findings, found_while_running


def test_a_stall_is_named_and_status_and_report_agree_on_its_cost(nvres_run):
    [found], last = final_findings(nvres_run, "awaited", steps=6 * EVERY)
    assert (found["kind"], found["ranks"]) == ("stall", [CULPRIT])
    assert found["location"]["line"] == line_of("logger")

    report = json.loads(nvres("report", "--json")[1])
    [told] = [each for each in report["findings"] if each["kind"] == "stall"]
    assert (told["cost"], report["goodput"]) == (found["cost"], last["goodput"])
    spent = report["time_spent"]
    assert sum(spent.values()) == approx(2 * spent["total"])
    assert spent["stalls"] >= 3 * 0.25
    assert f"symptom_job.py:{line_of('logger')}" in nvres("report")[1]


def test_growing_memory_is_named_with_its_line(nvres_run):
    found = found_while_running(nvres_run, "leak", "memory_growth")
    assert (found["ranks"], found["location"]["line"]) == ([CULPRIT], line_of("leak"))
    assert "job.tracker.outputs['logits']" in found["summary"]
