"""Who is named, and who is not."""

import numpy as np
import pytest
from msgspec.structs import replace

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import slow_rank
from nvres_collector.analysis.evidence import Evidence
from tests.support.simulation import NOISY, QUIET, SimulatedJob, false_findings, named, with_step

UNEVEN, IMBALANCE, SLOWDOWN = ("uneven_work", ()), ("stage_imbalance", ()), ("job_slowdown", ())
STAGES = ["first"] * 2 + ["middle"] * 2 + ["last"] * 2


def slow(*ranks):
    return "slow_rank", ranks


def test_a_slow_rank_is_named_with_its_cost_though_all_steps_take_equally_long():
    job = SimulatedJob(4)
    scores = job.run(20, slow={2: 1.5})
    (finding,) = scores.findings
    assert job.ever() == {slow(2)}
    assert finding.summary.startswith(("rank 2 is 49% slower", "rank 2 is 50% slower"))
    assert finding.section == scores.ranks[2].slowest_section == "backward"
    assert scores.ranks[0].slowest_section is None
    assert finding.cost == pytest.approx(0.45 / 1.458, abs=0.02)
    assert "on the CPU clock" in finding.evidence[0]
    assert [scores.ranks[r].score for r in range(4)] == pytest.approx([1, 1, 0.667, 1], abs=0.02)
    assert scores.ranks[2].wait_share < 0.1 < 0.3 < scores.ranks[0].wait_share
    assert scores.step_seconds == pytest.approx(1.458, abs=0.02)
    backward = job.scorer.breakdown(2)[2]
    assert (backward.name, backward.kind) == ("backward", "work")
    assert (backward.seconds, backward.peer_seconds) == pytest.approx((0.9, 0.6), abs=0.02)


def test_a_slow_loader_is_slow_input_on_that_rank_alone():
    job = SimulatedJob(4)
    (finding,) = job.run(20, loading={1: 0.3}).findings
    assert job.ever() == {("slow_input", (1,))}
    assert (finding.section, finding.restart_helps) == ("data", False)
    assert finding.cost == pytest.approx(0.3 / 1.31, abs=0.02)


def test_a_delay_outside_the_sections_is_named_when_the_peers_are_seen_to_wait():
    job = SimulatedJob(2)
    (finding,) = job.run(20, outside={0: 0.3}).findings
    assert job.ever() == {slow(0)}
    assert "outside any section" in finding.summary


def test_unequal_stages_blame_no_rank_but_a_slow_member_of_one_is_named():
    job, heavy = SimulatedJob(6, groups=STAGES), {4: 1.6, 5: 1.6}
    (finding,) = job.run(30, slow=heavy).findings
    assert job.ever() == {IMBALANCE}
    assert finding.summary.startswith("last has") and finding.restart_helps is False
    assert finding.cost == pytest.approx(0.9 * 0.4 / 1.56, abs=0.02)
    job.run(10, slow=heavy | {1: 1.1})
    assert job.ever() == job.seen[-1] == {IMBALANCE, slow(1)}


@pytest.mark.parametrize(("ranks", "noise"), [(2, NOISY), (8, 0.06), (32, NOISY)])
def test_work_that_varies_at_random_is_uneven_and_nobody_is_blamed(ranks, noise):
    job = SimulatedJob(ranks, noise)
    (finding,) = job.run(80).findings
    assert job.ever() == {UNEVEN}
    assert 0.3 * noise < finding.cost < 2 * noise


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_rank_that_is_5_times_slower_on_40_percent_of_steps_is_named_and_stays_so(ranks):
    job = SimulatedJob(ranks)
    scores = job.run(150, slow=lambda _: {1: 5} if job.random.random() < 0.4 else {})
    assert job.seen[50:] == [{slow(1)}] * 100
    assert not any(culprits not in ((), (1,)) for _, culprits in job.ever())
    assert scores.ranks[1].score < 0.55
    assert any("comes and goes" in line for line in scores.findings[0].evidence)


@pytest.mark.parametrize("seed", range(5))
def test_one_of_32_noisy_peers_that_is_20_percent_slower_is_named_within_40_steps(seed):
    job = SimulatedJob(32, NOISY, seed)
    job.run(40, slow={7: 1.2})
    assert job.ever() == job.seen[-1] == {slow(7), UNEVEN}


@pytest.mark.parametrize("noise", [QUIET, NOISY])
def test_a_finding_comes_once_holds_and_goes_once(noise):
    job = SimulatedJob(8, noise)
    job.run(30), job.run(120, slow={3: 1.25}), job.run(70)
    held = "".join(str(int(slow(3) in seen)) for seen in job.seen)
    assert held.endswith("0") and set(held.strip("0")) == {"1"}
    assert held[70:150] == "1" * 80
    assert noise == NOISY or "1" not in held[160:]


def test_all_ranks_slowing_together_is_a_job_slowdown_until_they_recover():
    job = SimulatedJob(4)
    job.run(30)
    scores = job.run(40, slow=dict.fromkeys(range(4), 1.3))
    assert job.ever() == {SLOWDOWN} and job.seen[40:] == [{SLOWDOWN}] * 30
    assert scores.findings[0].cost == pytest.approx(0.27 / 1.28, abs=0.03)
    assert scores.ranks[0].score > 0.98
    job.run(30)
    assert job.seen[-20:] == [set()] * 20


def test_longer_waits_on_all_ranks_are_a_job_slowdown_but_waiting_for_a_culprit_is_not():
    def congested(_, timings):
        *rest, wait = timings.steps[0].seconds
        return with_step(timings, seconds=(*rest, wait + 0.5), wall=timings.steps[0].wall + 0.5)

    job = SimulatedJob(4)
    job.run(30), job.run(30, slow={0: 2})
    assert job.ever() == {slow(0)}
    job.run(20)
    (finding,) = job.run(20, edit=congested).findings
    assert finding.kind == "job_slowdown" and "wait longer" in finding.summary


def test_spikes_warm_up_and_steady_gaps_under_5_percent_flag_nobody():
    job = SimulatedJob(8)
    for factor in (20, 5, 2, 1.5, 1.2):
        job.run(1, slow={rank: factor ** (1 + rank / 4) for rank in range(8)})
    job.run(30, slow={4: 1.045}), job.run(1, slow={2: 100})
    scores = job.run(10, slow={4: 1.045})
    assert scores.ranks[2].score > 0.98
    job.run(150, slow={4: 1.045})
    assert job.ever() == set()


def test_a_job_that_turns_noisy_blames_nobody():
    for seed in range(4):
        job = SimulatedJob(2 << seed, seed=seed)
        job.run(64)
        job.noise = NOISY
        job.run(40)
        assert not any(ranks for _, ranks in job.ever())


@pytest.mark.parametrize("noise", [QUIET, NOISY])
@pytest.mark.parametrize(("ranks", "steps"), [(8, 3600), (1024, 600)])
def test_healthy_jobs_with_heavy_tailed_spikes_get_no_false_finding(ranks, steps, noise):
    assert false_findings(ranks, noise, steps, seed=1, every=8) == []


def test_ranks_are_compared_per_unit_of_work():
    def tokens(rank, timings):
        return with_step(timings, work=2000 if rank == 0 else 1000)

    job = SimulatedJob(4)
    (finding,) = job.run(30, slow={0: 2}, edit=tokens).findings
    assert job.ever() == {UNEVEN} and "given 100% more work" in finding.summary
    job.run(10, slow={0: 2, 3: 1.3}, edit=tokens)
    assert slow(3) in job.seen[-1] and slow(0) not in job.ever()


def test_a_rank_without_peers_is_held_to_its_own_past():
    job = SimulatedJob(4, groups=list("abcd"))
    assert "no peers" in job.run(40).ranks[2].why_unscored
    scores = job.run(100, slow={2: 1.4})
    assert job.seen[-85:] == [{slow(2)}] * 85
    assert "than it used to be" in scores.findings[0].summary
    assert named(job.run(20)) == set()


def test_a_finding_follows_its_process_through_a_restart_without_flicker():
    job = SimulatedJob(4)
    job.run(20, slow={3: 1.5})
    job.restart([0, 1, 2, 3])
    assert named(job.scorer.evaluate({})) == {slow(3)}
    job.run(1, slow=dict.fromkeys(range(4), 20))
    job.run(30, slow={3: 1.5})
    assert job.seen[7:] == [{slow(3)}] * 44
    assert job.scores.findings[0].restart_helps is False

    job.restart([0, 2, 3])
    assert named(job.scorer.evaluate({})) == named(job.run(5, slow={2: 1.5})) == {slow(2)}
    job.restart([0, 2, 3], hosts=["host0", "host2", "another"])
    assert named(job.scorer.evaluate({})) == named(job.run(20)) == set()


def test_many_culprits_share_a_finding():
    job = SimulatedJob(128)
    scores = job.run(12, slow=dict.fromkeys(range(40), 1.5))
    assert len(scores.findings) == 17
    assert sorted(rank for finding in scores.findings for rank in finding.ranks) == [*range(40)]


def test_a_few_milliseconds_of_cpu_noise_are_not_uneven_work():
    job = SimulatedJob(4, NOISY, seconds=0.01)
    job.run(80)
    assert not job.ever()


@pytest.mark.parametrize(("work", "advice"), [(None, "bucketing"), (512, "report equal work")])
def test_bucketing_is_not_advised_where_work_is_equal(work, advice):
    scores = SimulatedJob(8, NOISY).run(80, edit=lambda _, batch: with_step(batch, work=work))
    assert [advice in finding.advice for finding in scores.findings] == [True]


@pytest.mark.parametrize(("seconds", "found"), [(0.001, set()), (0.02, {slow(1)})])
def test_a_cpus_noise_in_sections_that_are_a_sliver_of_the_step_names_nobody(seconds, found):
    job = SimulatedJob(4, seconds=seconds)
    untimed = dict.fromkeys(range(4), 0.1)
    job.run(40, slow={1: 3}, outside=untimed, edit=lambda _, t: replace(t, cpu_wait_share=0.01))
    assert job.ever() == found


def test_a_rank_whose_stalls_are_known_is_not_also_called_slow_unless_it_always_is():
    stall = Finding(kind="stall", ranks=(1,), summary="rank 1 stalls", advice="")
    for period, kinds in ((3, []), (1, ["slow_rank"])):
        job = SimulatedJob(4)
        job.run(64, outside=lambda step, period=period: {1: 3 * (step % period == 0)})
        assert job.seen[-1] == {slow(1)}
        evidence = Evidence(job.scorer._measurements, {}, previous=(stall,))
        with np.errstate(all="ignore"):
            assert [finding.kind for finding in slow_rank.detect(evidence)] == kinds
