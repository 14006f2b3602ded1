"""Synchronous training in numbers, for the scorer's tests and benchmark."""

import numpy as np
from msgspec.structs import replace

from nvres.wire.telemetry import Step, Timings
from nvres_collector.analysis.alignment import StepBlock
from nvres_collector.analysis.evidence import Evidence
from nvres_collector.analysis.findings import detect
from nvres_collector.analysis.job_layout import JobLayout
from nvres_collector.analysis.measurements import Measurements
from nvres_collector.analysis.scorer import Scorer

WATCHED = (("data", "input"), ("forward", "work"), ("backward", "work"), ("collectives", "wait"))
QUIET, NOISY = 0.01, 0.15


class SimulatedJob:
    """Ranks that work for about `seconds` a step, and then wait for the slowest."""

    def __init__(self, ranks=8, noise=QUIET, seed=0, seconds=0.9, groups=None, hosts=None):
        self.ranks, self.noise, self.seconds = ranks, noise, seconds
        self.groups = groups or [None] * ranks
        self.random = np.random.default_rng(seed)
        self.scorer, self.gpus, self.seen = Scorer(), {}, []
        self.restart(range(ranks), hosts or [f"host{rank}" for rank in range(ranks)])

    def restart(self, initial_ranks, hosts=None):
        self.scorer.begin_generation()
        self.ranks, self.index = len(initial_ranks), 0
        for rank, initial in enumerate(initial_ranks):
            self.scorer.enroll(rank, initial, hosts[rank] if hosts else f"host{initial}")

    def batches(self, slow=None, loading=None, outside=None, edit=None):
        """The next step. `slow` multiplies work; the others add seconds. All are by rank."""
        work = self.seconds * np.exp(self.random.normal(0, self.noise, self.ranks))
        work *= self._by_rank(slow, 1)
        data = self.seconds / 50 + self._by_rank(loading, 0)
        busy = data + work + self._by_rank(outside, 0)
        wall = float(busy.max() + self.seconds / 10)
        rows = np.stack([data, work / 3, work * 2 / 3, wall - busy], 1).tolist()
        batches = {
            rank: Timings(WATCHED, (Step(self.index, tuple(row), wall),), self.groups[rank])
            for rank, row in enumerate(rows)
        }
        self.index += 1
        edited = {rank: edit(rank, batch) if edit else batch for rank, batch in batches.items()}
        return {rank: batch for rank, batch in edited.items() if batch}

    def run(self, steps, **faults):
        """Score after each step. A fault may be a function of the step's index."""
        for _ in range(steps):
            now = {
                name: fault(self.index) if callable(fault) and name != "edit" else fault
                for name, fault in faults.items()
            }
            for rank, batch in self.batches(**now).items():
                self.scorer.add(rank, batch)
            self.scores = self.scorer.evaluate(self.gpus)
            self.seen.append(named(self.scores))
        return self.scores

    def ever(self):
        return set().union(*self.seen)

    def _by_rank(self, values, default):
        return np.array([(values or {}).get(rank, default) for rank in range(self.ranks)], float)


def with_step(timings, **changes):
    return replace(timings, steps=(replace(timings.steps[0], **changes),))


def named(scores):
    return {(finding.kind, finding.ranks) for finding in scores.findings}


def healthy_work(ranks, noise, steps, random):
    """Seconds of work by step and rank, in chunks: steady gaps of up to 4.5%, noise and spikes."""
    steady = 0.8 * (1 + 0.045 * (random.random(ranks) < 0.25) * random.random(ranks) ** 0.5)
    for start in range(0, steps, 480):
        shape = min(480, steps - start), ranks
        work = steady * np.exp(noise * random.standard_normal(shape, np.float32))
        spikes = random.random(shape, np.float32) < 0.01
        work[spikes] *= 1.2 + random.pareto(1.5, spikes.sum())
        yield (work * np.exp(0.02 * random.standard_normal((shape[0], 1)))).astype(np.float32)


def false_findings(ranks, noise, steps, seed, every=1):
    """What a healthy job is accused of, when judged after so many steps at a time.

    Steps skip the intake, as making a message for each rank would take days. Noisy work
    is uneven, so that finding is a true one there.
    """
    layout = JobLayout()
    for rank in range(ranks):
        layout.enroll(rank, rank, f"host{rank // 8}")
    layout.section("compute", "work")
    layout.section("collectives", "wait")
    measured, raised, before = Measurements(layout), [], {}
    with np.errstate(all="ignore"):
        measured.follow_ranks()
        for work in healthy_work(ranks, noise, steps, np.random.default_rng(seed)):
            wall = np.broadcast_to(work.max(1, keepdims=True) + 0.2, work.shape)
            seconds, unknown = np.stack([work, wall - work], 1), np.full_like(work, np.nan)
            for start in range(0, len(work), every):
                rows = slice(start, start + every)
                measured.observe(StepBlock(seconds[rows], wall[rows], unknown[rows], unknown[rows]))
                found = detect(Evidence(measured, {}, previous=tuple(before.values())))
                now = {(f.kind, f.ranks): f for f in found}
                raised += [now[new] for new in now.keys() - before]
                before = now
    return [f for f in raised if not (f.kind == "uneven_work" and noise > 0.05)]
