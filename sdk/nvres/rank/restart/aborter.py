"""Gets the main thread out of the function, and takes the protocol's abort steps meanwhile."""

import os
import threading
import time
from collections.abc import Callable, Mapping

from nvres import device
from nvres.log import log
from nvres.rank.protocol import AbortStep
from nvres.rank.runtime import Runtime
from nvres.torch_private import gloo, group_restart

_REPEAT_SECONDS = 0.05
_SAVE_POLL_SECONDS = 0.002
_NCCL_SECONDS = 60.0


def abort_communicators() -> None:
    gloo.cut_connections()
    try:
        device.abort_collectives(_NCCL_SECONDS)
    finally:
        group_restart.cut_store_connections()


class Aborter:
    """Serves one run of the function. Any thread may call `begin`, any number of times."""

    def __init__(self, runtime: Runtime, hook: Callable[[], None]) -> None:
        """`hook` cuts the communicators."""
        assert runtime.link
        self.began_at: float | None = None
        self._runtime, self._link, self._hook = runtime, runtime.link, hook
        self._interrupt, self._gate = runtime.interrupt, runtime.gate
        self._once = threading.Lock()
        self._woken = threading.Event()
        self._function_is_out = threading.Event()
        self._hook_began = threading.Event()
        self._done = threading.Event()
        self._has_cut, self._gloo_cut_due = False, 0.0
        self._progress: Mapping[str, object] | None = None
        self._progress_changed_at = self._progress_read_at = 0.0

    def begin(self) -> None:
        """If the abort has begun already, this has it look at the protocol again."""
        self._woken.set()
        if self._once.acquire(blocking=False):
            self.began_at = time.monotonic()
            self._interrupt.begin_abort()
            name = "nvres-interrupt"
            threading.Thread(target=self._interrupt_until_out, name=name, daemon=True).start()

    def finish(self, seconds: float | None = None) -> bool:
        """The main thread calls this once it is out. False if the hook outlasts `seconds`.

        The collector ends a rank whose hook hangs.
        """
        self._function_is_out.set()
        if self._once.acquire(blocking=False):
            return True
        self._hook_began.wait()
        return self._done.wait(seconds)

    def _interrupt_until_out(self) -> None:
        abort = threading.Thread(target=self._abort, name="nvres-abort", daemon=True)
        abort.start()
        self._interrupt.send()
        while not self._function_is_out.wait(_REPEAT_SECONDS):
            self._interrupt.send()
            if self._has_cut:
                # The function may have connected anew before the interrupt could land.
                gloo.cut_connections()
                group_restart.cut_store_connections()
        abort.join()
        self._done.set()

    def _abort(self) -> None:
        on_gpu = bool(device.initialized())
        for work in self._gate.queued if on_gpu else ():
            work.stop()
        while (step := self._next_step(on_gpu)) is not AbortStep.CUT:
            if step is AbortStep.CLOSE_GATE:
                self._close_gate()
            elif step is AbortStep.BREAK_SAVE:
                log.warning("an atomic() block is broken off, since a peer will never join it")
                self._interrupt.break_holds()
            elif step is AbortStep.EXIT:
                self._exit()
            else:
                self._wait()
        self._hook_began.set()
        self._hook()
        self._has_cut = True

    def _next_step(self, on_gpu: bool) -> AbortStep:
        self._woken.clear()
        protocol, is_saving = self._runtime.protocol, self._is_saving()
        may_be_stuck = on_gpu and is_saving and protocol.peer_is_out
        return protocol.next_abort_step(
            on_gpu=on_gpu,
            is_saving=is_saving,
            seconds_stuck=self._seconds_stuck() if may_be_stuck else 0,
            seconds_alone=self._link.seconds_alone(),
        )

    def _is_saving(self) -> bool:
        return self._interrupt.is_held and self._interrupt.armed

    def _seconds_stuck(self) -> float:
        """How long a collective that the save has queued on the GPU has made no progress."""
        if (now := time.monotonic()) >= self._progress_read_at + _REPEAT_SECONDS:
            self._progress_read_at, progress = now, device.collective_progress()
            is_pending = any(
                group.is_pending and group.queued > (self._gate.checked_counts.get(name) or 0)
                for name, group in progress.items()
            )
            if progress != self._progress or not is_pending:
                self._progress, self._progress_changed_at = progress, now
        return self._progress_read_at - self._progress_changed_at

    def _wait(self) -> None:
        protocol = self._runtime.protocol
        if self._woken.wait(_REPEAT_SECONDS if protocol.is_gate_closed else _SAVE_POLL_SECONDS):
            return
        if protocol.may_cut_gloo and (now := time.monotonic()) >= self._gloo_cut_due:
            self._gloo_cut_due = now + _REPEAT_SECONDS
            gloo.cut_connections()

    def _close_gate(self) -> None:
        gate = self._gate
        gate.is_closed = True
        gate.is_closed = not self._is_saving()  # A block may have been entered just then.
        if gate.is_closed:
            steps = [step for work in gate.queued if (step := work.completed_step()) is not None]
            with self._runtime.updating_protocol() as protocol:
                protocol.gate_closed(max(steps, default=None))

    def _exit(self) -> None:
        log.error(
            "this process ends, since the collector has been away for %.0f s (%s), and to "
            "abort without it could spoil another rank's checkpoint",
            self._link.seconds_alone(),
            self._link.problem,
        )
        os._exit(1)  # An orderly exit would abort the communicators.
