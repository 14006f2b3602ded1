"""For a rank's script that wants to see its own timings."""

import statistics

from nvres.rank.runtime import get_runtime


def keep_timings():
    """Start no link, so that nothing takes the batches away."""
    get_runtime().connect = lambda *args: True


def steps_of(batch, clock="seconds"):
    """Each step as a dictionary from section name to seconds."""
    return [
        {
            name: seconds
            for (name, _), seconds in zip(batch.sections, getattr(step, clock) or (), strict=False)
            if seconds is not None
        }
        for step in batch.steps
    ]


def medians(skip=0, clock="seconds"):
    """By section, over the steps since the last call."""
    steps = steps_of(get_runtime().recorder.drain(), clock)[skip:]
    names = {name for step in steps for name in step}
    return {name: statistics.median(step.get(name, 0) for step in steps) for name in names}
