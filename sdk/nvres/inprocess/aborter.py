"""Gets the main thread out of the function, from outside, and runs the abort hook meanwhile.

On a GPU the hook waits until the collector says that every rank has closed its gate.
"""

import os
import threading
import time

from nvres import device
from nvres.inprocess import protocol
from nvres.inprocess.compose import Hook, call_hook, leaves
from nvres.inprocess.gate import GATE
from nvres.inprocess.state import FrozenState
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.torch_private import gloo, group_restart
from nvres.wire.restarts import GateClosed, Order

_REPEAT_SECONDS = 0.05
_HELD_POLL_SECONDS = 0.002
_STUCK_SAVE_SECONDS = 1.0


class Aborter:
    """For one run of the function. Any thread may `begin`, any number of times."""

    def __init__(self, hook: Hook, state: FrozenState, generation: int, patience: float) -> None:
        """`patience` is for a collector that is away."""
        self.began_at: float | None = None
        self._hook, self._state = hook, state
        self._generation, self._patience = generation, patience
        self._once = threading.Lock()
        self._is_out = threading.Event()
        self._may_cut = threading.Event()
        self._done = threading.Event()
        self._cuts = False

    def begin(self, state: FrozenState | None = None) -> None:
        if self._once.acquire(blocking=False):
            self.began_at, self._state = time.monotonic(), state or self._state
            get_runtime().interrupt.begin_abort()
            threading.Thread(target=self._insist, name="nvres-interrupt", daemon=True).start()

    def hear(self, order: Order | None) -> None:
        if protocol.may_cut(self._generation, order):
            self._may_cut.set()

    def finish(self, seconds: float | None = None) -> bool:
        """On the main thread, once it is out. False if the hook has run for `seconds` in vain.

        The collector ends a rank whose hook hangs.
        """
        self._is_out.set()
        if self._once.acquire(blocking=False):
            return True
        self._may_cut.wait()
        return self._done.wait(seconds)

    def _insist(self) -> None:
        hook = threading.Thread(target=self._abort, name="nvres-abort", daemon=True)
        hook.start()
        get_runtime().interrupt.send()
        while not self._is_out.wait(_REPEAT_SECONDS):
            get_runtime().interrupt.send()
            if self._cuts:
                # The function may have connected anew before the interrupt could land.
                gloo.cut_connections()
                group_restart.cut_store_connections()
        hook.join()
        self._done.set()

    def _abort(self) -> None:
        if device.initialized():
            self._close_gate()
            self._await_other_gates()
        else:
            # A save that uses collectives would never end once a peer has died.
            while _is_held() and not protocol.peer_died(get_runtime().order):
                time.sleep(_HELD_POLL_SECONDS)
            self._may_cut.set()
        for part in leaves(self._hook):
            try:
                call_hook(part, self._state)
            except Exception:
                log.exception("the abort hook failed; the restart goes on")
        self._cuts = True

    def _close_gate(self) -> None:
        for work in GATE.queued:
            work.stop()
        while not GATE.is_closed:
            _await_release()
            GATE.is_closed = True
            GATE.is_closed = not _is_held()  # A block may have been entered just then.
        steps = [step for work in GATE.queued if (step := work.completed_step()) is not None]
        get_runtime().report_gate(GateClosed(self._generation, max(steps, default=None)))

    def _await_other_gates(self) -> None:
        while not self._may_cut.wait(_REPEAT_SECONDS):
            if protocol.peer_is_out(get_runtime().order):
                gloo.cut_connections()  # That gives errors and no garbage, and frees a peer's save.
            if (link := get_runtime().link) and link.seconds_alone() >= self._patience:
                log.error(
                    "this process ends, since the collector has been away for %.0f s (%s), and to "
                    "abort without it could spoil another rank's checkpoint",
                    link.seconds_alone(),
                    link.problem,
                )
                os._exit(1)  # An orderly exit would abort the communicators.


def _is_held() -> bool:
    return get_runtime().interrupt.is_held and get_runtime().interrupt.armed


def _await_release() -> None:
    """Let an update or a save end, unless it waits on the device for a rank that is out."""
    seen, seen_at, next_look = None, 0.0, 0.0
    while _is_held():
        time.sleep(_HELD_POLL_SECONDS)
        if not protocol.peer_is_out(get_runtime().order) or (now := time.monotonic()) < next_look:
            continue
        next_look = now + _REPEAT_SECONDS
        if protocol.peer_died(get_runtime().order):
            gloo.cut_connections()
        progress = device.collective_progress()
        pending = any(
            group.is_pending and group.queued > (GATE.checked_counts.get(name) or 0)
            for name, group in progress.items()
        )
        if progress != seen or not pending:
            seen, seen_at = progress, now
        elif now - seen_at >= _STUCK_SAVE_SECONDS:
            log.warning("an atomic() block is broken off, since a peer will never join it")
            get_runtime().interrupt.break_holds()
