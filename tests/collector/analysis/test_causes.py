from msgspec.structs import replace

from nvres.wire.telemetry import GpuReading
from tests.support.simulation import NOISY, SimulatedJob, with_step


def gpu(mhz, *reasons):
    return GpuReading(
        "GPU-1", sm_clock_mhz=mhz, max_sm_clock_mhz=1980, temperature_c=89, throttle_reasons=reasons
    )


def on_gpu(rank, timings):
    """The CPU only launches kernels, and rank 0's is slow to. Some steps lack GPU times."""
    (step,) = timings.steps
    launching = (0.001, 0.03 if rank == 0 else 0.01, 0.01, 0.001)
    measured = (step.index + rank) % 7 and step.index
    return with_step(timings, seconds=launching, gpu_seconds=step.seconds if measured else None)


def test_a_throttled_gpu_is_named_on_the_gpu_clock():
    job = SimulatedJob(8, noise=0.001)
    job.gpus = dict.fromkeys(range(8), gpu(1755, "power cap")) | {5: gpu(1110, "thermal slowdown")}
    scores = job.run(30, slow={5: 1.31}, edit=on_gpu)
    (finding,) = scores.findings
    assert job.ever() == {("slow_rank", (5,))}
    assert finding.summary == "rank 5 is 31% slower: thermal slowdown, 1,110 of 1,980 MHz, 89 °C"
    assert finding.restart_helps is False and "restart in place would not help" in finding.advice
    assert "GPU clock" in finding.evidence[0] and scores.ranks[5].clock == "gpu"
    assert finding.suspect == "hardware"


def test_a_power_cap_that_all_share_is_no_cause():
    job = SimulatedJob(4)
    job.gpus = dict.fromkeys(range(4), gpu(1755, "power cap"))
    (finding,) = job.run(12, slow={1: 1.3}).findings
    assert "power cap" not in finding.summary and finding.restart_helps is None


def test_times_on_different_clocks_are_never_compared():
    job = SimulatedJob(4)
    scores = job.run(20, slow={3: 2}, edit=lambda r, t: t if r == 3 else on_gpu(r, t))
    assert job.ever() == set()
    assert "same clock" in scores.ranks[3].why_unscored


def test_garbage_collection_on_one_rank():
    job = SimulatedJob(4)
    scores = job.run(
        60,
        slow=lambda step: {2: 2} if step % 3 == 0 else {},
        edit=lambda r, t: with_step(t, gc_seconds=0.9 * (r == 2 and t.steps[0].index % 3 == 0)),
    )
    (finding,) = scores.findings
    assert finding.ranks == (2,) and "garbage collection" in finding.summary
    assert "gc.freeze()" in finding.advice


def test_garbage_collection_on_each_rank_in_turn_blames_none():
    job = SimulatedJob(32)
    scores = job.run(
        40,
        slow=lambda step: {step % 32: 1.3},
        edit=lambda r, t: with_step(t, gc_seconds=0.27 * (r == t.steps[0].index % 32)),
    )
    assert job.ever() == {("uneven_work", ())}
    assert "garbage collection" in scores.findings[0].summary


def test_a_rank_starved_of_cpu():
    job = SimulatedJob(4)
    scores = job.run(
        12, slow={1: 1.6}, edit=lambda r, t: replace(t, cpu_wait_share=0.4 if r == 1 else 0.02)
    )
    assert scores.findings[0].summary.endswith("starved of CPU, waiting for one 40% of the time")


def test_all_ranks_of_one_host_are_one_finding_and_its_name_stays_text():
    job = SimulatedJob(8, hosts=["n1"] * 4 + ["n2\x1b[2J"] * 4)
    (finding,) = job.run(12, slow=dict.fromkeys(range(4, 8), 1.3)).findings
    assert finding.ranks == (4, 5, 6, 7)
    assert finding.summary.startswith("all of n2?[2J (ranks 4-7) is up to")


def test_ranks_that_take_turns_on_too_few_cores_get_a_note_and_no_finding():
    job = SimulatedJob(4, NOISY)
    scores = job.run(60, edit=lambda _, timings: replace(timings, cpu_wait_share=0.4))
    assert job.ever() == set()
    assert scores.notes[0].startswith("ranks wait for a CPU 40% of the time")
