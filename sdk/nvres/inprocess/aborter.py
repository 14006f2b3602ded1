"""Gets the main thread out of the function, from outside, and runs the abort hook meanwhile."""

import threading
import time

from nvres.inprocess.compose import Hook, call_hook, leaves
from nvres.inprocess.interrupt import INTERRUPT
from nvres.inprocess.state import FrozenState
from nvres.link.session import SESSION
from nvres.log import log
from nvres.torch_private import gloo, group_creation

_REPEAT_SECONDS = 0.05
_HELD_POLL_SECONDS = 0.002


class Aborter:
    """For one run of the function. Any thread may `begin`, any number of times."""

    def __init__(self, hook: Hook, state: FrozenState) -> None:
        self.began_at: float | None = None
        self._hook, self._state = hook, state
        self._once = threading.Lock()
        self._is_out = threading.Event()
        self._done = threading.Event()
        self._cuts = False

    def begin(self, state: FrozenState | None = None) -> None:
        if self._once.acquire(blocking=False):
            self.began_at, self._state = time.monotonic(), state or self._state
            INTERRUPT.begin_abort()
            threading.Thread(target=self._insist, name="nvres-interrupt", daemon=True).start()

    def finish(self) -> None:
        """On the main thread, once it is out. The collector ends a rank whose hook hangs."""
        self._is_out.set()
        if self._once.acquire(blocking=False):
            return
        self._done.wait()

    def _insist(self) -> None:
        hook = threading.Thread(target=self._abort, name="nvres-abort", daemon=True)
        hook.start()
        INTERRUPT.send()
        while not self._is_out.wait(_REPEAT_SECONDS):
            INTERRUPT.send()
            if self._cuts:
                # The function may have connected anew before the interrupt could land.
                gloo.cut_connections()
                group_creation.cut_store_connections()
        hook.join()
        self._done.set()

    def _abort(self) -> None:
        # A save that uses collectives would never end once a peer has died.
        while INTERRUPT.is_held and INTERRUPT.armed and not _peer_died():
            time.sleep(_HELD_POLL_SECONDS)
        for part in leaves(self._hook):
            try:
                call_hook(part, self._state)
            except Exception:
                log.exception("the abort hook failed; the restart goes on")
        self._cuts = True


def _peer_died() -> bool:
    order = SESSION.order
    return order is not None and (order.peer_died or order.action == "stop")
