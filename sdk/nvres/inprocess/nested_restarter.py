"""Hooks that print the lines by which an outer restarter follows in-process restarts."""

import sys

from nvres.inprocess.abort import Abort
from nvres.inprocess.completion import Completion
from nvres.inprocess.initialize import Initialize
from nvres.inprocess.state import FrozenState
from nvres.inprocess.terminate import Terminate

__all__ = [
    "NestedRestarterAborted",
    "NestedRestarterFinalized",
    "NestedRestarterHandlingCompleted",
    "NestedRestarterHandlingStarting",
]


class _Announcer:
    def __init__(self, special_rank: int = 0) -> None:
        self.special_rank = special_rank

    def _announce(self, state: FrozenState, news: str) -> FrozenState:
        if state.initial_rank == self.special_rank:
            # One write, so that other ranks' output cannot split the line.
            sys.stdout.write(f"[NestedRestarter] name=[InProcess] state={news}\n")
            sys.stdout.flush()
        return state


class NestedRestarterHandlingCompleted(_Announcer, Initialize):
    _has_run = False

    def __call__(self, state: FrozenState) -> FrozenState:
        news = "handling stage=completed" if self._has_run else "initialize"
        self._has_run = True
        return self._announce(state, news)


class NestedRestarterHandlingStarting(_Announcer, Abort):
    def __call__(self, state: FrozenState) -> FrozenState:
        return self._announce(state, "handling stage=starting")


class NestedRestarterFinalized(_Announcer, Completion):
    def __call__(self, state: FrozenState) -> FrozenState:
        return self._announce(state, "finalized")


class NestedRestarterAborted(_Announcer, Terminate):
    def __call__(self, state: FrozenState) -> FrozenState:
        return self._announce(state, "aborted")
