"""One fault for each source of evidence. `make test-incidents` has them all."""

import pytest

from tests.incidents.trials import run_trial


@pytest.mark.parametrize(
    "name",
    ["short_shard", "stuck_worker", "holds_gil", "peers_time_out", "hung_pipeline", "raises"],
)
def test_the_finding_has_the_kind_the_culprit_and_the_line(name, tmp_path):
    trial = run_trial(name, "0", tmp_path)
    assert not trial.mistakes, str(trial)
    assert (tmp_path / "log").read_text().count(trial.finding["advice"]) == 1
