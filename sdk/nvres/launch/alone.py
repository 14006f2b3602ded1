"""What a launcher concludes by itself while it has no collector."""

from collections.abc import Mapping, Sequence

from nvres.wire.nodes import Exited, Outcome, Worker
from nvres.wire.text import name_ranks

_SECONDS_TO_REPORT_SUCCESS = 3.0
_LEAST_SECONDS_TO_FIND_COLLECTOR = 10.0


def outcome_alone(
    *,
    host: str,
    workers: Sequence[Worker],
    exits: Mapping[int, Exited],
    silence: float,
    patience: float,
    problem: str,
) -> Outcome | None:
    """None while training goes on, or the collector may yet return. `exits` are in their order."""
    if not workers:
        waited = silence >= max(patience, _LEAST_SECONDS_TO_FIND_COLLECTOR)
        return Outcome(False, problem) if waited else None
    ranks = {worker.incarnation: worker.rank for worker in workers}
    ended = [exited for exited in exits.values() if exited.incarnation in ranks]
    failed = [exited for exited in ended if exited.code != 0]
    if not failed:
        finished = len(ended) == len(workers)
        waited = silence >= min(patience, _SECONDS_TO_REPORT_SUCCESS)
        return Outcome(True) if finished and waited else None
    if silence < patience:
        return None
    first = min(failed, key=lambda exited: exited.secondary)
    alike = [ranks[e.incarnation] for e in failed if e.in_words() == first.in_words()]
    return Outcome(
        False,
        f"{name_ranks(alike)} on {host}: {first.in_words()}\n"
        f"The job stopped because a restart needs the collector: {problem}.",
        first.traceback,
    )
