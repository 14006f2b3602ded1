"""Process attributes that only prctl(2) sets."""

import ctypes
import os
import signal

_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_prctl = ctypes.CDLL(None).prctl


def die_with(parent: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, 0, 0, 0, 0)


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def rename(name: str) -> None:
    """As `top` shows it."""
    _prctl(_SET_NAME, os.fsencode(name), 0, 0, 0)
