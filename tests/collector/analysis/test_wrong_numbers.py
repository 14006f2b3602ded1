"""The detectors of NaN and of replicas that differ, when reports are late, partial or stale."""

from itertools import permutations

from msgspec.structs import replace

from nvres.wire.numerics import BadNumbers, Checksums, Replica, Sample
from nvres.wire.telemetry import Pulse
from tests.support.numbers_job import detect, process

ORIGIN = BadNumbers(0, "gradient", step=40, world_size=4, is_nan=True, is_applied=True, tick=41)
INFECTED = replace(ORIGIN, where="weights", step=41, tick=42)


def named(reports, out=None, **more):
    """The culprits of each finding in a job of four ranks."""
    ranks = (process(n, *filter(None, [reports.get(n)]), out=out) for n in range(4))
    return [finding.ranks for finding in detect(ranks, **more)]


def test_in_whatever_order_reports_arrive_only_the_origin_is_named():
    for origins, culprits in (({2}, (2,)), ({0, 3}, (0, 3)), ({0, 1, 2, 3}, ())):
        for order in permutations(range(4)):
            reports = [(rank, ORIGIN if rank in origins else INFECTED) for rank in order]
            told = [named(dict(reports[:count])) for count in range(1, 5)]
            assert told == [[], [], [], [culprits]]


def test_if_the_origin_dies_unheard_nobody_is_named():
    assert named(dict.fromkeys((0, 1, 3), INFECTED), out="lost") == [()]
    assert named({1: INFECTED}, out="lost") == [()]


def test_peers_that_have_nothing_to_say_are_not_waited_for_for_ever():
    assert named({2: replace(ORIGIN, is_old=True)}) == [(2,)]
    stuck = [process(n, out=None, pulse=Pulse(0, still=9)) for n in (0, 1)]
    assert len(detect([*stuck, process(2, ORIGIN, out=None)])) == 1


def test_a_rank_that_is_out_of_reach_delays_a_finding_and_clears_none():
    ranks = [process(0, replace(ORIGIN, is_old=True)), process(1, out=None, reachable=False)]
    known = detect([ranks[0], process(1, INFECTED)])
    assert (detect(ranks), detect(ranks, previous=tuple(known))) == ([], known)


def test_what_never_reached_the_weights_counts_only_if_the_rank_then_died():
    reports = {2: replace(ORIGIN, is_applied=False)}
    assert [named(reports, out) for out in (None, "done", "lost")] == [[], [], [(2,)]]


def test_ranks_that_may_share_a_forward_pass_are_not_named():
    loss = replace(ORIGIN, where="loss", tick=None)
    assert named({2: loss, 3: loss}, "done") == [()]
    assert named({3: replace(loss, is_stage=True)}, "done") == [()]


def sums(*values, first=4):
    samples = (Sample(first + 4 * n, first + 4 * n, (value,)) for n, value in enumerate(values))
    return Checksums(0, (Replica("model", 4, tuple(samples)),))


def test_the_odd_ones_out_are_those_outside_the_one_largest_half():
    for values, odd in {
        (1, 1, 2, 1): (2,),
        (1, 2, 3, 1): (1, 2),
        (1, 1, 2, 2): (),
        (1, 2, 3, 4): (),
    }.items():
        assert named({rank: sums(0, value, value) for rank, value in enumerate(values)}) == [odd]


def test_it_takes_two_samples_of_every_replica():
    peers = dict.fromkeys(range(3), sums(0, 1, 2))
    assert [named(peers | {3: odd}) for odd in (None, sums(0, 1, 7), sums(0, 7))] == [[]] * 3


def test_a_divergence_keeps_its_words_until_the_replicas_are_equal_again():
    def job(usual, odd):
        return [process(rank, odd if rank == 3 else usual, out=None) for rank in range(4)]

    known = tuple(detect(job(sums(0, 1, 2), sums(0, 7, 8))))
    later = sums(1, 2, first=100)
    for odd in (sums(7, 8, first=100), sums(0, 7, 8)):
        assert tuple(detect(job(later, odd), previous=known)) == known != ()
    assert detect(job(later, sums(7, 2, first=100)), previous=known) == []


def test_a_restart_forgets_both_once_the_job_runs_again():
    assert named({2: ORIGIN}, generation=1) == [(2,)]
    running = (process(n, ORIGIN, sums(n, n), pulse=Pulse(1)) for n in range(4))
    assert detect(running, generation=1) == []
