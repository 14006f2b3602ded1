"""Lets ranks agree on the step at which to save, when each hears the request at its own moment."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.training.peers import Peers

_SHARE_OF_TIME = 0.005
_MOST_SECONDS_APART = 1.0
_MOST_STEPS_APART = 32
_RESTART_WAIT_SECONDS = 120


def steps_between_votes(step_seconds: float, vote_seconds: float) -> int:
    seconds = min(vote_seconds / _SHARE_OF_TIME, _MOST_SECONDS_APART)
    return max(1, min(int(seconds / max(step_seconds, 1e-9)), _MOST_STEPS_APART))


class Vote:
    """One small all-reduce at each step boundary, or at fewer where steps are very short."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._stride = 1
        self._steps = 0
        self._took = 0.0
        self._ended = time.monotonic()

    def any(self, *wishes: bool, now: bool = False) -> list[bool]:
        """Whether any rank has each wish; all false between votes. `now` is alike on all ranks."""
        self._steps += 1
        if self._steps < self._stride and not now:
            return [False] * len(wishes)
        began = time.monotonic()
        stride = steps_between_votes((began - self._ended) / self._steps, self._took)
        # The shortest stride is that of the rank which came last, and so waited for nobody.
        *results, least = self._peers.highest(*map(int, wishes), -stride)
        self._stride, self._steps, self._ended = -least, 0, time.monotonic()
        self._took = self._ended - began
        return [bool(result) for result in results]


@contextmanager
def not_a_hang() -> Iterator[None]:
    """For work whose length the storage decides."""
    get_runtime().progress.protections += 1
    try:
        yield
    finally:
        get_runtime().progress.protections = max(0, get_runtime().progress.protections - 1)


def await_restart(is_ending: Callable[[], bool] = bool) -> None:
    """Report the checkpoint that an operator waits for, and take no step that would be lost.

    Without a Wrapper the restart comes as SIGTERM. `is_ending` is for those who only note that.
    """
    get_runtime().report_saved()
    deadline, heard = time.monotonic() + _RESTART_WAIT_SECONDS, False
    with not_a_hang():
        while time.monotonic() < deadline:
            order = get_runtime().order
            withdrawn = heard and order is not None and order.action in ("run", "carry_on")
            if is_ending() or (withdrawn and not get_runtime().save_wanted):
                return
            heard |= get_runtime().save_wanted
            time.sleep(0.02)
    log.warning("the restart that this checkpoint was saved for never came, so training goes on")
