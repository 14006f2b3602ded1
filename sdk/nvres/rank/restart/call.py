"""One call of a wrapped function: carries out the protocol's actions on the main thread."""

import gc
import multiprocessing
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from typing import Any, Protocol

from nvres import device
from nvres.generators import Generators
from nvres.log import log
from nvres.rank import errors, faults
from nvres.rank.identity import Ticket
from nvres.rank.protocol import (
    Action,
    Assign,
    AwaitAbort,
    Finish,
    GetReady,
    Leave,
    Recover,
    RunFunction,
)
from nvres.rank.restart import process, stores
from nvres.rank.restart.aborter import Aborter
from nvres.rank.runtime import Runtime
from nvres.torch_private import gloo, group_restart, groups
from nvres.wire.restarts import Fault, Numbering, Order, Placement, Policy
from nvres.wire.sockets import Endpoint

_POLL_SECONDS = 0.25
_FIRST_PULSE_SECONDS = 0.2
_USUAL_ABORT_SECONDS = 0.2
_GRAPH_SECONDS = 10.0


class Restartable(Protocol):
    """The script's side of a call: its function, its hooks and its rank assignment policy."""

    @property
    def keeps_placement(self) -> bool:
        """Whether `place` gives the same answer for as long as the roster stays the same."""

    @property
    def has_finalizer(self) -> bool: ...

    def assignment_keys(self) -> tuple[str, ...]: ...

    def place(self, action: Assign) -> Placement | Numbering: ...

    def prepare(self, action: RunFunction) -> None:
        """Notes who this rank is in the coming run."""

    def run(self) -> Any:
        """Runs the hooks that come before the function, and the function unless this is a spare."""

    def blame(self, error: BaseException) -> None:
        """Notes that this rank's own exception has caused the restart."""

    def abort(self) -> None:
        """Cuts the communicators. It is called on a second thread, and must not raise."""

    def finalize(self) -> None: ...

    def check_after_fault(self) -> None: ...

    def complete(self) -> None: ...

    def terminate(self) -> None: ...


class Call:
    def __init__(self, runtime: Runtime, function: Restartable, policy: Policy) -> None:
        assert runtime.identity and runtime.link
        self._runtime, self._function, self._policy = runtime, function, policy
        self._link, self._protocol = runtime.link, runtime.updating_protocol
        self._initial_rank = runtime.identity.rank
        self._random_start = Generators().states()
        self._placement: Placement | None = None
        self._aborter: Aborter | None = None
        self._order_arrived = threading.Event()
        self._result: Any = None
        self._error: BaseException | None = None
        """What the last run raised. Its frames hold that run's model."""
        self._abort_seconds = 0.0
        self._heap = process.HeapTrimmer()

    def run(self) -> Any:
        runtime = self._runtime
        with ExitStack() as stack:
            stack.callback(runtime.subscribe(Order, self._on_order))
            self._link.while_alone = self._look_for_own_hang
            stack.callback(setattr, self._link, "while_alone", None)
            stack.callback(setattr, runtime, "keeps_random_start", False)
            try:
                self._follow_protocol()
            except BaseException as error:
                return self._leave(error)
        with self._protocol() as protocol:
            protocol.finished()
        self._function.complete()
        return self._result

    def _follow_protocol(self) -> None:
        with self._protocol() as protocol:
            protocol.entered(
                self._policy,
                self._runtime.progress.generation,
                keeps_placement=self._function.keeps_placement,
            )
        while True:
            match action := self._await_action():
                case GetReady():
                    self._get_ready(action)
                case Assign():
                    placement = self._function.place(action)
                    with self._protocol() as protocol:
                        protocol.placed(action, placement)
                case RunFunction():
                    self._run(action)
                case AwaitAbort():
                    self._abort()
                    with self._protocol() as protocol:
                        protocol.aborted()
                case Recover():
                    self._recover()
                case Finish():
                    return self._drop_aborter()
                case Leave():
                    raise self._dismissal(action.order)

    def _await_action(self) -> Action:
        while True:
            self._order_arrived.clear()
            with self._protocol() as protocol:
                if action := protocol.next_action(self._link.seconds_alone()):
                    return action
            self._order_arrived.wait(_POLL_SECONDS)

    @property
    def _collector(self) -> Endpoint:
        """The link makes a new one when the collector moves."""
        assert self._link.collector
        return self._link.collector

    def _get_ready(self, action: GetReady) -> None:
        keys = self._function.assignment_keys()
        store = stores.host_store(self._collector) if action.needs_store else None
        with self._protocol() as protocol:
            protocol.ready(action, keys, store)

    # Running.

    def _run(self, action: RunFunction) -> None:
        runtime, placement = self._runtime, action.placement
        assert self._link.welcome
        self._function.prepare(action)
        runtime.renumber(placement)
        process.renumber(placement, self._placement)
        self._placement, self._result = placement, None

        gloo.close_cut_connections()
        runtime.interrupt.reset()
        runtime.gate.reset()
        runtime.progress.begin_generation(action.generation)
        with self._protocol() as protocol:
            protocol.started(action)
        self._aborter = Aborter(runtime, self._function.abort)
        self._abort_if_due()
        self._link.pulse_within(_FIRST_PULSE_SECONDS)
        excepthook = sys.excepthook
        with group_restart.redirected(
            stores.locate_store(action.store, self._collector),
            placement.active_rank or 0,
            placement.active_world_size,
            prefix=f"nvres/{self._link.welcome.run}/{action.generation}",
            on_hosting=lambda: runtime.reports.declare(hosts_store=True),
        ):
            runtime.reports.declare(needs_new_process=not groups.IN_PLACE.is_on)
            error = runtime.interrupt.run_armed(self._run_function)
        sys.excepthook = excepthook  # Each init_process_group wraps it once more.
        if error is not None:
            self._fail(error, action)
        elif self._is_active:
            self._link.pulse_now()
            with self._protocol() as protocol:
                protocol.returned()

    @property
    def _is_active(self) -> bool:
        return self._placement is not None and self._placement.active_rank is not None

    def _run_function(self) -> None:
        self._result = self._function.run()
        if self._is_active:
            self._runtime.gate.wait()  # The function has not finished until its GPU has.

    def _fail(self, error: BaseException, run: RunFunction) -> None:
        if not isinstance(error, Exception | errors.RankShouldRestart):
            raise error
        self._error = error
        if isinstance(error, errors.RankShouldRestart):
            with self._protocol() as protocol:
                protocol.interrupted(by_peer=isinstance(error, errors.PeerIsOut))
            return
        fault = faults.describe(error, run.generation, point=self._runtime.progress.point())
        with self._protocol() as protocol:
            if is_cause := protocol.raised(fault):
                self._function.blame(error)  # Before the collector can have the abort hook run.
            is_reported = fault in protocol.outgoing
        if is_cause:
            log.warning("rank %s: %s; restarting", run.placement.active_rank, fault.summary)
        if is_reported:
            log.info("%s", fault.traceback)

    # Aborting and recovering. The first three methods also run on the link's thread.

    def _on_order(self, order: Order) -> None:
        self._abort_if_due()
        self._order_arrived.set()

    def _look_for_own_hang(self) -> None:
        if self._runtime.interrupt.armed:
            pulse = self._runtime.progress.pulse(with_timings=False)
            with self._protocol() as protocol:
                protocol.look_for_own_hang(pulse, self._link.seconds_alone())
            self._abort_if_due()

    def _abort_if_due(self) -> None:
        if (aborter := self._aborter) and self._runtime.protocol.is_aborting:
            aborter.begin()

    def _abort(self) -> None:
        if (aborter := self._aborter) is None:
            return
        self._runtime.progress.recovering = True
        aborter.begin()
        if not aborter.finish(_USUAL_ABORT_SECONDS) and device.has_graphs():
            self._destroy_graphs(aborter)
        self._drop_aborter()
        process.clear_torch(self._runtime.reports)
        if self._error is not None:
            traceback.clear_frames(self._error.__traceback__)
        self._abort_seconds = time.monotonic() - aborter.began_at if aborter.began_at else 0.0

    def _destroy_graphs(self, aborter: Aborter) -> None:
        """NCCL's abort waits until no CUDA graph that captured its collectives is left."""
        process.drop_frames(self._error)
        process.release_graphs()
        if not aborter.finish(_GRAPH_SECONDS) and device.has_graphs():
            self._aborter = None
            problem = (
                "a CUDA graph outlives the function and holds it up; to restart in place, keep "
                "graphs that capture collectives in the function's own variables"
            )
            process.fail_abort(self._runtime.reports, TimeoutError(problem))

    def _drop_aborter(self) -> None:
        if aborter := self._aborter:
            aborter.finish()  # Until then, orders have to wake it.
        self._aborter = None

    def _recover(self) -> None:
        runtime, began = self._runtime, time.monotonic()
        for callback in list(runtime.before_rerun):
            callback()
        if runtime.keeps_random_start:
            generators = Generators()
            generators.rewind_gpu()  # The GPU may have come into use only inside the function.
            generators.restore(self._random_start)
        runtime.gate.queued.clear()  # It holds the last run's model.
        if self._function.has_finalizer:
            # It may write to what has outlived the run, and may want the error's traceback.
            gc.collect()
            self._after_freeing()
        self._function.finalize()
        process.check_hardware(runtime.reports)
        self._function.check_after_fault()
        process.drop_frames(self._error)
        self._error = self._result = None
        process.collect_garbage()
        self._after_freeing()
        group_restart.forget_shardings()  # Keeping the state has cached some of the old meshes.
        self._heap.after_run()
        if self._is_active and not groups.IN_PLACE.is_on:
            # This torch may still remember the last run's groups.
            runtime.reports.declare(needs_new_process=True)
            raise errors.NeedsNewProcess
        with self._protocol() as protocol:
            protocol.recovered(
                runtime.recorder.step_numbers.read(),
                checkpointed=runtime.progress.checkpointed,
                abort_seconds=self._abort_seconds,
                checks_seconds=time.monotonic() - began,
            )

    def _after_freeing(self) -> None:
        for callback in list(self._runtime.after_freeing):
            callback()

    # Leaving other than by finishing.

    def _dismissal(self, order: Order | None) -> errors.Dismissed | errors.RankDiscarded:
        if order is None:
            away = f"{self._link.seconds_alone():.0f} s ({self._link.problem})"
            message = f"cannot restart, since the collector has been away for {away}"
            return errors.Dismissed(message, job_goes_on=False)
        if order.discarded:
            return errors.RankDiscarded(order.reason)
        if order.action == "leave":
            message = f"rank {self._initial_rank} leaves the job: {order.reason}"
            return errors.Dismissed(message, job_goes_on=True)
        if order.detail:
            log.error("the first cause:\n%s", order.detail.rstrip())
        message = f"rank {self._initial_rank} stops: {order.reason}"
        stop = errors.Dismissed(message, job_goes_on=False)
        if Ticket.find():
            stop.code = 1  # The launcher says why, once.
        return stop

    def _leave(self, error: BaseException) -> None:
        """Raises the error, unless the rank has to wait for the job and that then finishes."""
        self._error = None
        fault = _last_fault(error, self._runtime.protocol.status.generation)
        with self._protocol() as protocol:
            protocol.leaving(fault, is_dismissed=isinstance(error, errors.Dismissed))
        try:
            self._abort()
        except Exception:
            log.exception("the abort failed on a rank that is leaving")
        with self._protocol() as protocol:
            protocol.aborted()
        self._function.terminate()
        if not (_ends_only_this_rank(error) and _siblings_die_with_it()):
            raise error
        reason = faults.summarize(error) if isinstance(error, Exception) else str(error)
        rank = self._placement.rank if self._placement else self._initial_rank
        log.warning("rank %s is out, and waits for the job to end: %s", rank, reason)
        traceback.clear_frames(error.__traceback__)
        process.collect_garbage()
        if not isinstance(self._await_action(), Finish):
            raise error


def _last_fault(error: BaseException, generation: int) -> Fault | None:
    if isinstance(error, errors.Dismissed) or (isinstance(error, SystemExit) and not error.code):
        return None
    if isinstance(error, errors.JobAbort):
        return Fault(generation, "membership", faults.message_of(error), ends="job")
    if isinstance(error, errors.RankDiscarded):
        return faults.describe(error, generation, cause="membership", ends="rank")
    if isinstance(error, errors.HealthCheckError):
        return faults.describe(error, generation, cause="unhealthy", ends="rank")
    return faults.describe(error, generation, ends="rank")


def _ends_only_this_rank(error: BaseException) -> bool:
    if isinstance(error, errors.Dismissed):
        return error.job_goes_on
    return not isinstance(error, errors.JobAbort | KeyboardInterrupt | SystemExit)


def _siblings_die_with_it() -> bool:
    """torchrun and mp.spawn end all of their processes when one fails."""
    supervised = "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process()
    return bool(supervised) and Ticket.find() is None
