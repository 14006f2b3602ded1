"""How a rank leaves a Wrapper other than by finishing."""

import multiprocessing
import os

from nvres.inprocess.exception import HealthCheckError, JobAbort, RestartAbort
from nvres.inprocess.rank_assignment import RankDiscarded
from nvres.log import log
from nvres.rank import faults
from nvres.rank.identity import Ticket
from nvres.wire.restarts import Fault, Order


class Dismissed(RestartAbort, SystemExit):
    """The collector's word that this rank, or the whole job, is over. It needs no traceback."""

    def __init__(self, message: str, *, alone: bool) -> None:
        SystemExit.__init__(self, f"nvres: {message}")
        self.alone = alone


class NeedsNewProcess(HealthCheckError, SystemExit):
    """The fault has been told already, so this needs no traceback."""

    def __init__(self) -> None:
        SystemExit.__init__(self, "nvres: this process ends, since it cannot restart in place")


def dismissal(order: Order, rank: int | None) -> Dismissed:
    if order.action == "leave":
        return Dismissed(f"rank {rank} leaves the job: {order.reason}", alone=True)
    if order.detail:
        log.error("the first cause:\n%s", order.detail.rstrip())
    stop = Dismissed(f"rank {rank} stops: {order.reason}", alone=False)
    if Ticket.find():
        stop.code = 1  # The launcher says why, once.
    return stop


def last_words(error: BaseException, generation: int) -> Fault | None:
    if isinstance(error, Dismissed) or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, JobAbort):
        return Fault(generation, "membership", faults.message_of(error), ends="job")
    if isinstance(error, RankDiscarded):
        return faults.describe(error, generation, cause="membership", ends="rank")
    if isinstance(error, HealthCheckError):
        return faults.describe(error, generation, cause="unhealthy", ends="rank")
    return faults.describe(error, generation, ends="rank")


def must_park(error: BaseException) -> bool:
    return _ends_only_this_rank(error) and _siblings_die_with_it()


def _ends_only_this_rank(error: BaseException) -> bool:
    if isinstance(error, Dismissed):
        return error.alone
    return not isinstance(error, JobAbort | KeyboardInterrupt | SystemExit)


def _siblings_die_with_it() -> bool:
    """As under torchrun and mp.spawn."""
    supervised = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()
    return bool(supervised) and Ticket.find() is None
