"""A few dozen of the loops that `make differential` runs."""

import pytest

from tests.sdk.training.differential.compare import compare
from tests.sdk.training.differential.plans import plan


@pytest.mark.parametrize(
    ("seeds", "ranks"),
    [
        (range(18), 2),
        pytest.param(range(50, 68), 2, marks=pytest.mark.long),
        pytest.param(range(100, 108), 4, marks=pytest.mark.long),
    ],
)
def test_loops_compute_what_they_do_without_nvres_whatever_the_fault(tmp_path, seeds, ranks):
    outcomes = compare(tmp_path, seeds, ranks)
    assert [outcome for outcome in outcomes if outcome.wrong] == []
    with_undo = [outcome for outcome in outcomes if plan(outcome.seed).undo]
    assert {source for outcome in with_undo for source in outcome.sources} == {"memory"}
