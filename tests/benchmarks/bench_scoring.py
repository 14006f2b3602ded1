"""What the scorer finds, what it finds falsely, and what it costs.

NVRx's section rule is applied to the same numbers: a rank is a straggler if, in any section, the
lowest median of any rank over its own median is under 0.75. It is given the work sections alone,
which is the best case for it, and on healthy jobs it reports every 60 steps, as by default.

Healthy jobs take one step a second, with 1% (quiet) or 15% (noisy) noise, steady gaps of up to
4.5% on a quarter of the ranks, and Pareto spikes (shape 1.5) on 1% of all samples. Half of the
hours are quiet and half noisy, in jobs of 5 hours. `uneven_work` is true of a noisy job, and any
other finding is false. To keep this short they are judged every 32 steps; `--every 1` judges
each step as a collector does, has more chances to go wrong, and takes about half an hour.

A rank that is 20% slower among noisy peers has to be named in 95 jobs of 100, and not in all. The
threshold that decides it is also what keeps 1,024 noisy ranks free of false findings.

Costs are CPU time, with 5 sections a step, 16 stages and 15% noise, which is the dearer case.
"""

import argparse
import time
import tracemalloc

import numpy as np
from msgspec.structs import replace

from nvres_collector.analysis.scorer import Scorer, score_recording
from nvres_collector.timings_csv import read_timings
from tests.benchmarks.targets import Targets
from tests.support.simulation import (
    NOISY,
    QUIET,
    SimulatedJob,
    false_findings,
    healthy_work,
    named,
    with_step,
)
from tests.support.traces import CULPRITS, TRACES, blamed, steps_of, with_slow_rank

JOB_HOURS = 5
SLOW = ("slow_rank", (1,))


def nvrx_rule(batches):
    samples = {}
    for _, rank, timings in batches:
        for step in timings.steps:
            for (name, kind), seconds in zip(timings.sections, step.seconds, strict=True):
                if kind == "work" and seconds is not None:
                    samples.setdefault(name, {}).setdefault(rank, []).append(seconds)
    named = set()
    for by_rank in samples.values():
        medians = {rank: np.median(seconds) for rank, seconds in by_rank.items()}
        named |= {rank for rank, own in medians.items() if min(medians.values()) / own < 0.75}
    return named


def traces(targets):
    for name, culprits in CULPRITS.items():
        batches = list(read_timings(TRACES / name))
        scores = score_recording(batches)
        found = "; ".join(f"{f.kind} {list(f.ranks)}, cost {f.cost:.2f}" for f in scores.findings)
        targets.note(name, f"{found}. NVRx's rule names {sorted(nvrx_rule(batches))}")
        targets.at_most(f"{name}: ranks misjudged", len(blamed(scores) ^ culprits), 0)
        ours = theirs = cases = 0
        for rank in sorted(scores.ranks.keys() - culprits):
            for first in (0, len(steps_of(batches)) - 10):
                slowed = list(with_slow_rank(batches, rank, 1.1, first, 10))
                since = [b for b in slowed if b[2].steps[0].index >= steps_of(batches)[first]]
                cases += 1
                ours += blamed(score_recording(slowed)) == culprits | {rank}
                theirs += rank in nvrx_rule(since) - nvrx_rule(batches)
        targets.at_least(f"{name}: 10% on one rank, named in 10 steps", ours, cases, " cases")
        targets.note("  by NVRx's rule", f"{theirs} of {cases}")


def steps_to_name(targets, what, jobs, slow, limit, share):
    """`limit` steps are to do for `share` of the jobs."""
    needed, theirs = [], 0
    for job in jobs:
        batches = []

        def keep(rank, timings, batches=batches):
            batches.append((0, rank, timings))
            return timings

        while job.index < 2 * limit and (job.index < limit or SLOW not in job.ever()):
            job.run(1, slow=slow(job), edit=keep)
        needed.append(next((n for n, seen in enumerate(job.seen, 1) if SLOW in seen), np.inf))
        theirs += nvrx_rule(batches[: limit * job.ranks]) == {1}
    within = 100 * np.mean(np.array(needed) <= limit)
    targets.at_least(f"{what}: named within {limit} steps", within, 100 * share, "%")
    targets.note(
        "  steps", f"median {np.median(needed):g}, worst {max(needed)} of {len(jobs)} jobs"
    )
    targets.note("  by NVRx's rule", f"{theirs / len(jobs):.0%}")


def layouts_and_shared_losses(targets):
    """Each scene is to give its one finding within 40 steps, and never one that names another."""
    stages = [f"stage {rank // 4}" for rank in range(16)]
    lone_stages = [f"stage {rank}" for rank in range(4)]
    heavy_last_stage = dict.fromkeys(range(12, 16), 1.3)
    scenes = {
        "2× slower in a pipeline with a heavy stage": (
            SLOW, stages, {"slow": heavy_last_stage | {1: 2}},
        ),
        "a stage of one rank becomes 2× slower": (
            SLOW, lone_stages, {"slow": lambda step: {1: 1 + (step >= 20)}},
        ),
        "all loaders take half as long as the work": (
            ("input_bound", ()), [None] * 16, {"loading": dict.fromkeys(range(16), 0.45)},
        ),
        "the network takes as long as the work": (
            ("communication_bound", ()), [None] * 16, {"edit": slow_network},
        ),
    }  # fmt: skip
    for what, (right, groups, faults) in scenes.items():
        jobs = [
            SimulatedJob(len(groups), (QUIET, NOISY)[seed % 2], seed, groups=groups)
            for seed in range(20)
        ]
        for job in jobs:
            job.run(40, **faults)
        found = sum(right in job.seen[-1] for job in jobs)
        wrong = sum(any(ranks not in ((), right[1]) for _, ranks in job.ever()) for job in jobs)
        targets.at_least(f"{what}: {right[0]}", 100 * found / len(jobs), 95, "%")
        targets.at_most("  jobs in which an innocent rank is named", wrong, 0)


def slow_network(_, timings):
    (step,) = timings.steps
    *rest, wait = step.seconds
    return with_step(timings, seconds=(*rest, wait + 0.9), wall=step.wall + 0.9)


def healthy(targets, ranks, hours, every):
    found, theirs = [], 0
    for seed in range(hours // JOB_HOURS):
        noise, steps = (QUIET, NOISY)[seed % 2], JOB_HOURS * 3600
        found += false_findings(ranks, noise, steps, seed, every)
        # One hour of each job is enough to see the other rule's rate.
        for work in healthy_work(ranks, noise, 3600, np.random.default_rng(seed)):
            medians = np.median(work.reshape(-1, 60, ranks), 1)
            theirs += JOB_HOURS * int((medians.min(1, keepdims=True) / medians < 0.75).sum())
    what = f"false findings in {hours} job-hours of {ranks:,} ranks, judged every {every} steps"
    targets.at_most(what, len(found), hours / 100)
    for finding in found[:10]:
        targets.note("  false", finding.summary)
    targets.note("  by NVRx's rule", f"about {theirs}")


def five_sections(_, timings):
    (step,) = timings.steps
    sections = (*timings.sections, ("optimizer", "work"))
    return replace(
        timings, sections=sections, steps=(replace(step, seconds=(*step.seconds, 0.01)),)
    )


def cost(ranks):
    """The seconds of each add and each evaluate, once the window is full."""
    job = SimulatedJob(ranks, NOISY, groups=[f"stage{rank % 16}" for rank in range(ranks)])
    adding, evaluating = [], []
    for _ in range(80):
        batches = job.batches(slow={1: 1.3}, edit=five_sections)
        began = time.process_time()
        for rank, timings in batches.items():
            job.scorer.add(rank, timings)
        added = time.process_time()
        scores = job.scorer.evaluate({})
        adding.append((added - began) / ranks)
        evaluating.append(time.process_time() - added)
    assert SLOW in named(scores)
    return adding[-16:], evaluating[-16:]


def costs(targets):
    (few_adds, few), (adds, many) = cost(1_638), cost(16_384)
    targets.at_most("add() at 16,384 ranks", np.median(adds) * 1e6, 10, " µs")
    targets.note("evaluate() there", f"{np.median(many) * 1e3:.0f} ms, worst {max(many) * 1e3:.0f}")
    second = np.median(many) + 16_384 * np.median(adds)
    targets.at_most("both, for a second of the job", second * 1e3, 250, " ms")
    tenth = np.median(few) + 1_638 * np.median(few_adds)
    targets.at_most("10× the ranks", second / tenth, 12, "× the CPU")
    targets.at_most("memory at 4,096 ranks", peak_memory(4_096) / 1e6, 200, " MB")


def peak_memory(ranks):
    job, scorer = SimulatedJob(64, NOISY), Scorer()
    tracemalloc.start()
    for _ in range(70):
        batches = job.batches(edit=five_sections)
        for rank in range(ranks):
            scorer.add(rank, batches[rank % 64])
        scorer.evaluate({})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--every", type=int, default=32, choices=(1, 2, 4, 8, 16, 32))
    parser.add_argument("--hours", type=int, default=100)
    parser.add_argument("--only-healthy", type=int, metavar="RANKS")
    options = parser.parse_args()
    with Targets() as targets:
        if options.only_healthy:
            healthy(targets, options.only_healthy, options.hours, options.every)
            return
        if TRACES.exists():
            traces(targets)
        else:
            targets.note("production traces", f"skipped, as {TRACES} is absent")
        jobs = [SimulatedJob(32, NOISY, seed) for seed in range(100)]
        steps_to_name(
            targets, "20% slower among 32 noisy peers", jobs, lambda _: {1: 1.2}, 40, 0.95
        )
        jobs = [SimulatedJob(8, QUIET, seed) for seed in range(20)]
        steps_to_name(targets, "5× slower on 40% of steps", jobs, intermittent, 60, 1)
        layouts_and_shared_losses(targets)
        costs(targets)
        for ranks in (8, 1_024):
            healthy(targets, ranks, options.hours, options.every)


def intermittent(job):
    return {1: 5} if job.random.random() < 0.4 else {}


if __name__ == "__main__":
    main()
