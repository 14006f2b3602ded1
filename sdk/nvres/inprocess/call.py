"""One call of a wrapped function: carries out the protocol's moves on the main thread."""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from nvres import device
from nvres.inprocess import checks, leaving, process, protocol, stores
from nvres.inprocess.aborter import Aborter
from nvres.inprocess.call_wrapper import CallWrapper
from nvres.inprocess.compose import call_hook
from nvres.inprocess.gate import GATE, PeerIsOut
from nvres.inprocess.leaving import Dismissed
from nvres.inprocess.monitor_thread import RankShouldRestart
from nvres.inprocess.observers import BEFORE_RERUN
from nvres.inprocess.options import Hooks
from nvres.inprocess.protocol import Move
from nvres.inprocess.rank_assignment import is_builtin, keys_of, place
from nvres.inprocess.state import Mode, State
from nvres.log import log
from nvres.rank import faults
from nvres.rank.runtime import get_runtime
from nvres.torch_private import gloo, group_restart
from nvres.wire.dial import Endpoint
from nvres.wire.restarts import Fault, Order, Placement, Policy, RankStatus

_FINISH_ALONE_SECONDS = 5.0
"""A rank whose work is done waits this long for a lost collector."""
_FIRST_PULSE_SECONDS = 0.2
_USUAL_ABORT_SECONDS = 0.2
_GRAPH_SECONDS = 10.0


class Call:
    def __init__(self, body: Callable[[CallWrapper], Any], hooks: Hooks, policy: Policy) -> None:
        runtime = get_runtime()
        assert runtime.identity and runtime.link and runtime.link.collector
        self._body, self._hooks, self._policy = body, hooks, policy
        self._link = runtime.link
        self._state = State(runtime.identity.rank, runtime.identity.world_size)
        self._placement: Placement | None = None
        self._aborter: Aborter | None = None
        self._news = threading.Event()
        self._result: Any = None

    @property
    def _collector(self) -> Endpoint:
        """The link makes a new one when the collector moves."""
        assert self._link.collector
        return self._link.collector

    def run(self) -> Any:
        with ExitStack() as stack:
            stack.callback(get_runtime().subscribe(Order, self._on_order))
            self._link.while_alone = self._end_own_hang
            stack.callback(setattr, self._link, "while_alone", None)
            try:
                self._get_ready(
                    protocol.entered(
                        get_runtime().standing, get_runtime().progress.generation, self._policy
                    )
                )
                self._follow_orders()
            except BaseException as error:
                return self._leave(error)
        get_runtime().stand(protocol.outside(get_runtime().standing, get_runtime().order))
        call_hook(self._hooks.completion, self._state.freeze())
        return self._result

    def _follow_orders(self) -> None:
        while True:
            move, order = self._await_move()
            if move is Move.FINISH or order is None:
                self._disarm()
                return
            if move is Move.RUN:
                self._run(order)
            elif move is Move.ABORT:
                self._recover()
            elif move is Move.ASSIGN:
                self._assign(order)
            elif move is Move.GET_READY:
                self._get_ready(self._next_standing())
            else:
                raise leaving.dismissal(order, self._state.initial_rank)

    def _await_move(self) -> tuple[Move, Order | None]:
        while True:
            self._news.clear()
            order = get_runtime().order
            if (move := protocol.next_move(get_runtime().standing, order)) is not Move.WAIT:
                return move, order
            alone, stage = self._link.seconds_alone(), get_runtime().standing.stage
            if stage == "returned" and alone >= _FINISH_ALONE_SECONDS:
                return Move.FINISH, None
            if alone >= self._policy.timeouts.barrier:
                if stage == "running":  # A spare, which nothing could call on any more.
                    return Move.FINISH, None
                raise Dismissed(
                    f"cannot restart, since the collector has been away for {alone:.0f} s "
                    f"({self._link.problem})",
                    alone=False,
                )
            self._news.wait(0.25)

    def _get_ready(self, standing: RankStatus) -> None:
        standing = replace(standing, keys=keys_of(self._hooks.rank_assignment, self._state))
        if protocol.must_offer_store(standing):
            standing = protocol.offering(standing, stores.host_store(self._collector))
        get_runtime().stand(standing)

    def _next_standing(self) -> RankStatus:
        reusable = is_builtin(self._hooks.rank_assignment)
        return protocol.ready(get_runtime().standing, get_runtime().order, keeps_placement=reusable)

    def _assign(self, order: Order) -> None:
        assert order.roster is not None and order.rank is not None
        self._state.iteration = order.generation - order.call_began
        placement = place(self._hooks.rank_assignment, self._state, order.roster, order.rank)
        self._get_ready(protocol.placed(get_runtime().standing, order, placement))

    def _run(self, order: Order) -> None:
        state, placement = self._state, get_runtime().standing.placement
        assert placement is not None and order.store is not None and self._link.welcome
        state.rank, state.world_size = placement.rank, placement.world_size
        state.active_rank = placement.active_rank
        state.active_world_size = placement.active_world_size
        state.mode = Mode.INACTIVE if placement.active_rank is None else Mode.ACTIVE
        state.iteration = order.generation - order.call_began
        process.take_place(placement, self._placement)
        self._placement, self._result = placement, None

        gloo.let_go()
        get_runtime().interrupt.reset()
        GATE.reset()
        get_runtime().progress.begin_generation(order.generation)
        get_runtime().stand(protocol.running(get_runtime().standing, order), tell=False)
        self._aborter = Aborter(
            self._hooks.abort, state.freeze(), order.generation, self._policy.timeouts.barrier
        )
        self._on_order(get_runtime().order)
        self._link.pulse_within(_FIRST_PULSE_SECONDS)
        excepthook = sys.excepthook
        with group_restart.redirected(
            stores.locate_store(order.store, self._collector),
            placement.active_rank or 0,
            placement.active_world_size,
            prefix=f"nvres/{self._link.welcome.run}/{order.generation}",
            on_hosting=lambda: get_runtime().reports.declare(hosts_store=True),
        ):
            process.declare_how_it_restarts()
            error = get_runtime().interrupt.run_armed(self._start_and_train)
        sys.excepthook = excepthook  # Each init_process_group wraps it once more.
        if error is not None:
            self._fail(error)
        elif state.mode is Mode.ACTIVE:
            self._link.pulse_now()
            get_runtime().stand(protocol.returned(get_runtime().standing))

    def _start_and_train(self) -> None:
        state = self._state.freeze()
        call_hook(self._hooks.initialize, state)
        checks.run_user_checks(self._hooks.health_check, state)
        if state.mode is Mode.ACTIVE:
            self._result = self._body(CallWrapper(state.iteration))
            GATE.wait()  # It has not finished until its device has.

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, Exception | RankShouldRestart):
            raise error
        interrupted, generation = (
            get_runtime().interrupt.aborting,
            get_runtime().standing.generation,
        )
        if isinstance(error, RankShouldRestart):
            if not interrupted:
                get_runtime().report_fault(_request_for_restart(error, generation))
        elif not (interrupted and faults.is_collective_error(error)):
            fault = faults.describe(error, generation, point=get_runtime().progress.point())
            get_runtime().report_fault(fault)
            if not interrupted and not fault.secondary:
                self._state.fn_exception = error
                log.warning("rank %s: %s; restarting", self._state.active_rank, fault.summary)
            log.info("%s", fault.traceback)
        self._recover(error)

    def _recover(self, error: BaseException | None = None) -> None:
        began = self._abort(error)
        aborted = time.monotonic()
        if protocol.next_move(get_runtime().standing, get_runtime().order) in (
            Move.LEAVE,
            Move.STOP,
        ):
            return
        for callback in list(BEFORE_RERUN):
            callback()
        GATE.queued.clear()  # It holds the last run's model.
        call_hook(self._hooks.finalize, self._state.freeze())
        checks.check_after_fault(self._hooks.health_check, self._state.freeze())
        self._state.fn_exception = self._result = None
        _drop_frames(error)
        process.collect_garbage()
        if self._state.mode is Mode.ACTIVE:
            process.leave_unless_cleared()
        standing = replace(
            self._next_standing(),
            checkpointed=get_runtime().progress.checkpointed,
            steps=get_runtime().steps_completed(),
            abort_seconds=aborted - began,
            checks_seconds=time.monotonic() - aborted,
        )
        self._get_ready(standing)

    def _abort(self, error: BaseException | None) -> float:
        """Returns when the abort began."""
        if (aborter := self._aborter) is None:
            return time.monotonic()
        get_runtime().progress.recovering = True
        aborter.begin(self._state.freeze())
        if not aborter.finish(_USUAL_ABORT_SECONDS) and device.has_graphs():
            self._destroy_graphs(aborter, error)
        self._disarm()
        process.clear_torch()
        if error is not None:
            traceback.clear_frames(error.__traceback__)
        return aborter.began_at or time.monotonic()

    def _destroy_graphs(self, aborter: Aborter, error: BaseException | None) -> None:
        """NCCL's abort waits until no CUDA graph that captured its collectives is left."""
        _drop_frames(error)
        process.release_graphs()
        if not aborter.finish(_GRAPH_SECONDS) and device.has_graphs():
            self._aborter = None
            problem = (
                "a CUDA graph outlives the function and holds it up; to restart in place, keep "
                "graphs that capture collectives in the function's own variables"
            )
            checks.fail_process("abort", TimeoutError(problem))

    def _disarm(self) -> None:
        if aborter := self._aborter:
            aborter.finish()  # Until then, it has to hear the orders.
        self._aborter = None

    def _leave(self, error: BaseException) -> None:
        if fault := leaving.last_words(error, get_runtime().standing.generation):
            get_runtime().report_fault(fault)
        elif not isinstance(error, Dismissed):
            get_runtime().stand(protocol.left(get_runtime().standing))
        try:
            self._abort(None)
        except Exception:
            log.exception("the abort failed on a rank that is leaving")
        get_runtime().stand(protocol.left(get_runtime().standing))  # Until then, a deadline holds.
        self._state.mode = Mode.TERMINATED
        call_hook(self._hooks.terminate, self._state.freeze())
        if not (leaving.must_park(error) and self._park(error)):
            raise error

    def _park(self, error: BaseException) -> bool:
        """Stay alive for the others' sake. True if they finished."""
        reason = faults.summarize(error) if isinstance(error, Exception) else str(error)
        log.warning("rank %s is out, and waits for the job to end: %s", self._state.rank, reason)
        traceback.clear_frames(error.__traceback__)
        process.collect_garbage()
        while self._link.seconds_alone() < self._policy.timeouts.barrier:
            self._news.clear()
            if order := get_runtime().order:
                if protocol.has_finished(get_runtime().standing, order):
                    return True
                if order.action == "stop":
                    break
            self._news.wait(0.25)
        return False

    def _on_order(self, order: Order | None) -> None:
        if aborter := self._aborter:
            aborter.hear(order)
            if protocol.next_move(get_runtime().standing, order) not in (Move.WAIT, Move.FINISH):
                aborter.begin()
        self._news.set()

    def _end_own_hang(self) -> None:
        """With no collector to notice a hang, a rank that waits for nobody has to."""
        timeouts, aborter = self._policy.timeouts, self._aborter
        pulse = get_runtime().progress.pulse(with_timings=False)
        overdue = min(pulse.idle, self._link.seconds_alone()) >= timeouts.hard + timeouts.barrier
        if (
            aborter
            and get_runtime().interrupt.armed
            and overdue
            and not (pulse.protected or pulse.in_collective)
        ):
            aborter.begin()


def _request_for_restart(error: RankShouldRestart, generation: int) -> Fault:
    if isinstance(error, PeerIsOut):
        summary = "some rank aborted a collective, with no word to the others"
        return Fault(generation, "exception", summary, secondary=True, of_peer=True)
    return Fault(generation, "exception", "asked for a restart")


def _drop_frames(error: BaseException | None) -> None:
    """Even a cleared frame holds its closure. An error that this one interrupted has frames too."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
