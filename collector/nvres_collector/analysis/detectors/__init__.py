"""One detector for each kind of finding. Its file, its key here and its findings' `kind` agree.

A detector is a function from the evidence to the findings that hold now. It keeps no state.
"""

from collections.abc import Callable, Iterable

from nvres.wire.views import Finding
from nvres_collector.analysis.detectors import (
    hang,
    job_slowdown,
    slow_input,
    slow_rank,
    stage_imbalance,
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
}
