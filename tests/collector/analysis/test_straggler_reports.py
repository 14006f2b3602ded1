from nvres.wire.straggler import GATHER_SECONDS, DetectorSummary, Meeting, RankSummary
from nvres.wire.views import Finding
from nvres_collector.analysis.straggler_reports import StragglerReports

FINDING = Finding(kind="slow_rank", ranks=(1,), summary="slow", advice="look")


def part(median, report=0, gather=True):
    return DetectorSummary(report, 0, RankSummary("node", {"forward": median}), gather=gather)


def test_rank_0_is_answered_as_soon_as_all_have_spoken():
    rounds = StragglerReports()
    assert rounds.tick((FINDING,), 0) == []
    assert rounds.add(1, part(4.0), 3, 0) == []
    assert rounds.add(1, part(0.1), 3, 0) == []
    assert rounds.add(1, part(0.1, report=1), 3, 0) == []
    assert rounds.add(0, part(2.0), 3, 0) == []
    ((ranks, scores),) = rounds.add(2, part(3.0), 3, 0)
    assert (ranks, scores.best, scores.findings) == ([0], {"forward": 2.0}, (FINDING,))
    assert sorted(scores.ranks) == [0, 1, 2]
    assert rounds.tick((), 100) == []


def test_the_wait_for_late_ranks_starts_when_rank_0_asks():
    rounds = StragglerReports()
    rounds.add(1, part(4.0), 3, 0)
    assert rounds.tick((), 50) == []
    rounds.add(0, part(2.0), 3, 50)
    assert rounds.tick((), 50 + GATHER_SECONDS / 2) == []
    ((ranks, scores),) = rounds.tick((), 50 + GATHER_SECONDS)
    assert (ranks, sorted(scores.ranks)) == ([0], [0, 1])
    assert rounds.add(2, part(1.0), 3, 60) == []


def test_without_gathering_each_rank_gets_the_best_medians_however_late():
    rounds = StragglerReports()
    rounds.add(0, part(2.0, gather=False), 3, 0)
    rounds.add(1, part(4.0, gather=False), 3, 0)
    ((ranks, scores),) = rounds.tick((), GATHER_SECONDS)
    assert (ranks, scores.best, scores.ranks) == ([0, 1], {"forward": 2.0}, {})
    ((ranks, scores),) = rounds.add(2, part(8.0, gather=False), 3, 9)
    assert (ranks, scores.best) == ([2], {"forward": 2.0})


def test_a_rank_that_reports_alone_fills_no_memory_and_spoils_no_round():
    rounds = StragglerReports()
    rounds.add(0, part(2.0, report=5000), 3, 0)
    for report in range(1000):
        rounds.add(1, part(1.0, report), 3, 0)
    assert len(rounds._rounds) < 20
    assert [ranks for ranks, _ in rounds.tick((), 10)] == [[0]]


def test_the_first_proposal_for_a_meeting_binds_all_and_a_stray_rank_falls_back_in():
    rounds = StragglerReports()

    def agreed(rank, call, proposed):
        question = DetectorSummary(call, 0, proposal=Meeting(proposed, True, 60))
        ((ranks, answer),) = rounds.add(rank, question, 3, 0)
        assert (ranks, answer.report) == ([rank], call)
        return answer.meeting.call

    assert [agreed(0, 2, 10), agreed(0, 10, 20), agreed(1, 2, 12)] == [10, 20, 10]
    assert agreed(2, 13, 31) == 20
