import pytest

from nvres.wire.operator import Selection
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.selection import Selector
from tests.support.scenes import Scene, force


@pytest.fixture(scope="module")
def ranks():
    scene = Scene(12, gpus=True, per_host=4)
    scene.scores |= {0: 0.97, 1: 0.96, 2: None, 3: 0.9}
    scene.slow(7, 0.8).slow(9, 0.5).fail_check(10)
    force(scene.members[5], out="lost")
    return Selector(RankColumns.of(scene.snapshot().ranks))


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (Selection(), [10, 9, 7, 5, 3, 0, 1, 2, 4, 6, 8, 11]),
        (Selection(problems_only=True), [10, 9, 7, 5]),
        (Selection(problems_only=True, reverse=True), [5, 7, 9, 10]),
        (Selection(sort="score", count=3), [9, 7, 3]),
        (Selection(sort="score", reverse=True, first=9, count=3), [9, 2, 5]),
        (Selection(sort="temperature", filter="4-8"), [7, 6, 5, 4, 8]),
        (Selection(sort="host", reverse=True, count=2), [8, 9]),
        (Selection(filter="1"), [1]),
        (Selection(filter="NODE002 slow"), [9]),
        (Selection(filter="lost"), [5]),
        (Selection(filter="(.*["), []),
        (Selection(sort="rank", count=3, follow=8), [7, 8, 9]),
        (Selection(count=3, follow=11), [6, 8, 11]),
        (Selection(count=2, first=500), [8, 11]),
        (Selection(count=2, follow=0, problems_only=True), [10, 9]),
    ],
)
def test_what_is_selected(ranks, selection, expected):
    assert [row.rank.initial_rank for row in ranks.select(selection).rows] == expected


def test_a_window_knows_its_place(ranks):
    table = ranks.select(Selection(sort="rank", filter="6-11", count=2, follow=9))
    assert (table.first, table.matching, table.total) == (2, 6, 12)
