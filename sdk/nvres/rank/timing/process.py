"""This process's one recorder, joined to its link."""

import os
import threading

from nvres.log import warn_once
from nvres.rank.session import SESSION
from nvres.rank.timing.recorder import Recorder
from nvres.torch_private.dynamo import exempt_if_loaded

_shut_down = False


def start(job: str | None = None) -> bool:
    """False if this process is to say nothing."""
    global _shut_down
    if _shut_down:
        _shut_down = False
        RECORDER.forget_thread()
    return _start_link(job)


def stop() -> None:
    global _shut_down
    _shut_down = True
    if gpu := RECORDER.ledger.gpu:
        if RECORDER.ledger.thread == threading.get_ident():
            gpu.read()
        gpu.abandon()
    SESSION.stop()
    RECORDER.forget_thread()


def _start_unless_stopped() -> bool:
    # A stopped link stays stopped, but a `Wrapper` may start another, so recording goes on.
    was_stopped = _shut_down or (SESSION.link is None and SESSION.identity is not None)
    return was_stopped or _start_link(None)


def _start_link(job: str | None) -> bool:
    exempt_if_loaded()
    try:
        return SESSION.start(job)
    except (OSError, RuntimeError) as error:
        warn_once("start", f"cannot start monitoring: {error}. Training goes on.")
        return False


RECORDER = Recorder(_start_unless_stopped)
RECORDER.numbers = SESSION.activity.numbers
SESSION.activity.timings = RECORDER
os.register_at_fork(after_in_child=RECORDER.after_fork)
