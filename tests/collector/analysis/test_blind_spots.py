"""Where the sections can't tell, the scorer says so, and never blames those that wait."""

import pytest
from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.telemetry import Step, Timings
from nvres_collector.analysis.scorer import Scorer
from tests.support.simulation import SimulatedJob, named


def timed_as(**sections):
    """Other sections, each of a kind and made from data, forward, backward and waiting."""

    def edit(_, timings):
        (step,) = timings.steps
        layout = tuple((name, kind) for name, (kind, _) in sections.items())
        seconds = tuple(made(*step.seconds) for _, made in sections.values())
        return replace(timings, sections=layout, steps=(replace(step, seconds=seconds),))

    return edit


WHOLE_STEP = timed_as(step=("work", lambda *all_of_them: sum(all_of_them)))
WAIT_IN_BACKWARD = timed_as(
    data=("input", lambda data, *_: data),
    forward=("work", lambda _, forward, *__: forward),
    backward=("work", lambda _, __, backward, wait: backward + wait),
)


def test_one_section_round_the_whole_step_is_never_called_healthy():
    job = SimulatedJob(4)
    scores = job.run(30, slow={2: 1.5}, edit=WHOLE_STEP)
    assert job.ever() == set()
    assert all(r.score is None and "can't tell" in r.why_unscored for r in scores.ranks.values())
    assert any("nvres.watch()" in note for note in scores.notes)


def test_a_culprit_shows_in_one_section_though_another_holds_the_wait():
    job = SimulatedJob(4)
    (finding,) = job.run(30, slow={2: 1.5}, edit=WAIT_IN_BACKWARD).findings
    assert job.ever() == {("slow_rank", (2,))} and finding.section == "forward"


@pytest.mark.parametrize("ranks", [2, 4])
def test_when_half_may_be_waiting_for_the_other_half_neither_is_blamed(ranks):
    job = SimulatedJob(ranks)
    scores = job.run(30, slow=dict.fromkeys(range(ranks // 2), 1.5), edit=WAIT_IN_BACKWARD)
    assert job.ever() == set()
    assert any("can't tell who is slow" in note for note in scores.notes)


def test_the_peer_of_a_rank_with_a_slow_loader_is_not_blamed_for_waiting():
    job = SimulatedJob(2)
    job.run(30, loading={0: 0.4}, edit=WAIT_IN_BACKWARD)
    assert job.ever() == {("slow_input", (0,))}


def test_waiting_outside_any_section_is_not_taken_for_work():
    job = SimulatedJob(4)
    some_waits = timed_as(
        work=("work", lambda _, forward, backward, __: forward + backward),
        barrier=("wait", lambda *_: 0.01),
    )
    job.run(30, slow={1: 0.5}, edit=some_waits)
    assert job.ever() == set()


def test_no_sections_is_no_data():
    scores = SimulatedJob(2).run(12, edit=timed_as())
    assert scores.ranks[0].score is None and "no data: nothing is timed" in scores.notes[0]
    assert scores.step_seconds == pytest.approx(1, abs=0.05)


def test_a_rank_that_sends_nothing_is_no_data():
    scorer = Scorer()
    scorer.enroll(0, 0, "host")
    assert "no data" in scorer.evaluate({}).ranks[0].why_unscored
    assert scorer.breakdown(0) == scorer.breakdown(1) == ()


def test_a_section_on_one_rank_has_no_peers_and_the_others_are_still_scored():
    def logging(rank, timings):
        (step,) = timings.steps
        longer = replace(step, seconds=(*step.seconds, 0.5), wall=step.wall + 0.5)
        if rank:
            return replace(timings, steps=(replace(step, wall=step.wall + 0.5),))
        return replace(timings, sections=(*timings.sections, ("log", "work")), steps=(longer,))

    job = SimulatedJob(4)
    scores = job.run(20, slow={3: 1.2}, edit=logging)
    assert job.ever() == {("slow_rank", (3,))} and scores.ranks[0].score > 0.98
    (note,) = (note for note in scores.notes if note.startswith("no peers for log"))
    assert note.endswith("it takes rank 0 500 ms a step")


def test_a_group_of_one_has_no_peers_but_a_pair_is_scored():
    scores = SimulatedJob(3, groups=["pair", "pair", "alone"]).run(12, slow={0: 1.2})
    assert named(scores) == {("slow_rank", (0,))}
    assert scores.ranks[2].score is None and scores.notes[0].startswith("rank 2: no peers")


def test_a_new_section_name_on_every_step_meets_a_cap_and_one_note():
    def numbered(_, timings):
        (step,) = timings.steps
        sections = (*timings.sections, (f"batch {step.index}", "work"))
        return Timings(sections, (replace(step, seconds=(*step.seconds, 0.001)),))

    job = SimulatedJob(4)
    scores = job.run(100, slow={1: 1.3}, edit=numbered)
    assert named(scores) == {("slow_rank", (1,))}
    assert sum(f"first {limits.SECTIONS} section names" in note for note in scores.notes) == 1


def test_group_names_are_capped():
    scorer = Scorer()
    for index in range(4):
        for rank in range(300):
            scorer.add(rank, Timings((("a", "work"),), (Step(index, (1.0,), 2.0),), f"g{rank}"))
        scores = scorer.evaluate({})
    assert "only 256 groups" in scores.ranks[299].why_unscored
