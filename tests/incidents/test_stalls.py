"""Each sort of pause, in a real job."""

import json

import pytest

from tests.support.cli import nvres
from tests.support.symptom_job import CULPRIT, EVERY, line_of
from tests.support.symptoms import KINDS, final_findings, found_while_running


@pytest.mark.parametrize(
    ("kind", "ranks", "words"),
    [
        ("everyone", [], "every rank"),
        ("gc", [CULPRIT], "for garbage collection"),
        ("gil", [CULPRIT], f"rank {CULPRIT} stalls"),
        ("save", [CULPRIT], "to save"),
        ("workers", [], "starts an epoch"),
    ],
)
def test_a_pause_is_named_with_its_line_and_its_cause(nvres_run, kind, ranks, words):
    found = found_while_running(nvres_run, kind, "stall")
    assert (found["ranks"], found["location"]["line"]) == (ranks, line_of(kind))
    assert words in found["summary"]


def test_a_pause_that_is_no_longer_than_a_step_is_found(nvres_run):
    env = {"STEP": "0.3", "PAUSE": "0.5"}
    [found], _ = final_findings(nvres_run, "logger", 6 * EVERY, env)
    assert (found["ranks"], found["location"]["line"]) == ([CULPRIT], line_of("logger"))


def test_evaluation_a_cheap_save_one_pause_and_a_cache_are_no_finding(nvres_run):
    final_findings(nvres_run, "healthy", 8 * EVERY)
    report = json.loads(nvres("report", "--json")[1])
    assert not [each for each in report["findings"] if each["kind"] in KINDS]
    assert report["time_spent"]["stalls"] == 0
