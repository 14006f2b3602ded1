"""One detector for each kind of finding. Its file, its key here and its findings' `kind` agree.

A detector is a function from the evidence to the findings that hold now. It keeps no state.
"""

from collections.abc import Callable, Iterable

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import (
    bad_numbers,
    communication_bound,
    death,
    diverged,
    hang,
    input_bound,
    job_slowdown,
    memory_growth,
    preflight,
    slow_input,
    slow_rank,
    stage_imbalance,
    stall,
    uneven_work,
    unhealthy,
)
from nvres_collector.analysis.evidence import Evidence

DETECTORS: dict[str, Callable[[Evidence], Iterable[Finding]]] = {
    "hang": hang.detect,
    "unhealthy": unhealthy.detect,
    "slow_rank": slow_rank.detect,
    "slow_input": slow_input.detect,
    "stage_imbalance": stage_imbalance.detect,
    "uneven_work": uneven_work.detect,
    "job_slowdown": job_slowdown.detect,
    "death": death.detect,
    "preflight": preflight.detect,
    "stall": stall.detect,
    "memory_growth": memory_growth.detect,
    "diverged": diverged.detect,
    "bad_numbers": bad_numbers.detect,
    "input_bound": input_bound.detect,
    "communication_bound": communication_bound.detect,
}
