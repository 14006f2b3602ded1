"""Production traces from ByteDance-Seed/StragglerAnalysis, if a copy lies beside the checkout."""

from msgspec.structs import replace

from tests.support.zygote import ROOT

TRACES = ROOT.parent / "shared" / "traces"
CULPRITS = {"slow-worker.csv": {0}, "heavy-last-stage.csv": set()}


def steps_of(batches):
    return sorted({timings.steps[0].index for _, _, timings in batches})


def with_slow_rank(batches, slow_rank, factor, first, count):
    """The trace up to `count` steps after its `first`, from which on one rank works longer."""
    steps = steps_of(batches)[first : first + count]
    for generation, rank, timings in batches:
        (step,) = timings.steps
        if rank == slow_rank and step.index in steps:
            seconds = tuple(
                time * factor if kind == "work" else time
                for (_, kind), time in zip(timings.sections, step.seconds, strict=True)
            )
            timings = replace(timings, steps=(replace(step, seconds=seconds),))
        if step.index <= steps[-1]:
            yield generation, rank, timings


def blamed(scores):
    return {rank for finding in scores.findings for rank in finding.ranks}
