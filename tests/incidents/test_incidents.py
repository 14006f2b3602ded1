"""Each kind of fault in a real job. `-k NAME` runs one; INCIDENT_SEED moves its rank and step."""

import os

import pytest

from tests.incidents.scenarios import SCENARIOS
from tests.incidents.trials import run_trial


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_finding_has_the_kind_the_culprit_and_the_line(name, tmp_path):
    trial = run_trial(name, os.environ.get("INCIDENT_SEED", "0"), tmp_path)
    print((tmp_path / "log").read_text()[-8000:])
    assert not trial.mistakes, str(trial)
