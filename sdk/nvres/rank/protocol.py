"""A rank's side of the restart protocol, with no socket, thread or clock.

A driver asks `next_action`, carries the action out, and says how it went:

    Action        Is due when                          The driver then calls
    GetReady      the rank has a new status to tell    ready
    Assign        the order has a new roster           placed
    RunFunction   the order says "run"                 started, then returned, raised or interrupted
    AwaitAbort    this rank or another has failed      aborted
    Recover       the abort is over                    recovered
    Finish        every rank has returned              finished
    Leave         the rank or the whole job is over    leaving

The main thread may be stuck in the function when a restart begins, so a second thread follows
`next_abort_step` as soon as `is_aborting` is true. Messages for the collector wait in `outgoing`.
"""

from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from nvres.wire import limits
from nvres.wire.restarts import (
    Fault,
    GateClosed,
    Numbering,
    Order,
    Placement,
    Policy,
    RankStatus,
    Roster,
    StoreAddress,
)
from nvres.wire.telemetry import Pulse, StepRange

_FINISH_ALONE_SECONDS = 5.0
"""A rank whose function has returned waits this long for a lost collector."""
_STUCK_SAVE_SECONDS = 1.0


@dataclass(frozen=True)
class GetReady:
    """Work out this rank's assignment keys, and host a fresh store if it is the active rank 0."""

    status: RankStatus

    @property
    def needs_store(self) -> bool:
        roster, placement = self.status.roster, self.status.placement
        return roster is not None and placement is not None and placement.active_rank == 0


@dataclass(frozen=True)
class Assign:
    """Run the rank assignment policy for the process that is `rank` in the roster."""

    roster: Roster
    rank: int
    iteration: int


@dataclass(frozen=True)
class RunFunction:
    """Run the function. A spare runs only the hooks that come before it."""

    generation: int
    iteration: int
    placement: Placement
    store: StoreAddress


class AwaitAbort:
    """Wait until the second thread has cut the communicators, and make torch forget them."""


class Recover:
    """Finalize, and check that this process is fit to run again."""


class Finish:
    """Return from the call."""


@dataclass(frozen=True)
class Leave:
    """Raise from the call."""

    order: Order | None
    """The order to leave or to stop. None if the collector has been away for too long."""


Action = GetReady | Assign | RunFunction | AwaitAbort | Recover | Finish | Leave


class AbortStep(Enum):
    WAIT = auto()
    BREAK_SAVE = auto()
    """Interrupt a save that waits for a peer which will never join it."""
    CLOSE_GATE = auto()
    """Let no further update or save begin, and call `gate_closed`."""
    CUT = auto()
    """Abort the communicators. This is the last step."""
    EXIT = auto()
    """End the process at once, since no collector is there to allow the cut."""


class RankProtocol:
    """One for each process. It lasts across calls of a wrapped function, as generations do."""

    def __init__(self) -> None:
        self.status = RankStatus()
        self.order: Order | None = None
        self.outgoing: list[RankStatus | Numbering | GateClosed | Fault] = []
        self.is_aborting = False
        self._policy = Policy()
        self._keeps_placement = False
        self._due: Action | None = None
        """What follows from the rank's own last step, without a word from the collector."""
        self._has_run = False
        """A run has started, and has been neither aborted nor finished."""
        self._numbered: int | None = None
        """The last roster that this rank has answered for all."""
        self._gate: GateClosed | None = None
        self._cut_is_allowed = False
        self._last_status: RankStatus | None = None
        """What a rank that is leaving tells the collector once it has aborted."""

    # What the collector says.

    def welcomed(self) -> None:
        """The collector may be a new one, which has yet to hear where this rank is."""
        status = self.status
        if status.stage == "running":  # A save may keep its gate open, and the restart unknown.
            status = replace(status, is_aborting=self.is_aborting)
        self.outgoing.append(status)
        if self._gate:
            self.outgoing.append(self._gate)

    def receive(self, order: Order) -> None:
        self.order = order
        if self._has_run:
            has_moved_on = self._is_behind(order) and not self._has_finished(order)
            self.is_aborting |= has_moved_on or order.action in ("leave", "stop")
            # A new collector may not know of a cut that its predecessor has allowed.
            self._cut_is_allowed |= order.cut is not None and order.cut >= self.status.generation

    def is_save_wanted(self, generation: int) -> bool:
        """An operator's restart waits for a checkpoint. Ranks learn this at different moments."""
        order = self.order
        return order is not None and order.save and order.generation == generation

    # What the main thread is to do.

    def next_action(self, seconds_alone: float = 0) -> Action | None:
        """None means to wait. `seconds_alone` is how long there has been no collector."""
        stage, order = self.status.stage, self.order
        if order and order.action in ("leave", "stop") and isinstance(self._due, Recover):
            return Leave(order)
        if self._due or stage == "outside":
            return self._due
        if order and (
            action := self._after_leaving(order) if stage == "left" else self._obey(order)
        ):
            return action
        if stage == "returned" and seconds_alone >= _FINISH_ALONE_SECONDS:
            return Finish()
        if seconds_alone >= self._policy.timeouts.barrier:
            # A rank that waits while it is running is a spare, which nothing can call on any more.
            return Finish() if stage == "running" else Leave(None)
        return None

    def _obey(self, order: Order) -> Action | None:
        status = self.status
        if order.action in ("leave", "stop"):
            return Leave(order)
        if self._has_finished(order):
            return Finish()
        if self._is_behind(order):
            return self._get_ready_again() if status.stage == "ready" else AwaitAbort()
        if status.stage != "ready" or order.generation != status.generation:
            return None
        iteration = order.generation - order.call_began
        if order.action == "assign" and order.roster and order.roster.number != status.roster:
            roster = order.roster
            assert order.rank is not None
            if order.placement:
                return GetReady(replace(status, roster=roster.number, placement=order.placement))
            is_answered = roster.for_all and roster.number == self._numbered
            return None if is_answered else Assign(roster, order.rank, iteration)
        if order.action == "run" and order.store:  # A collector that lost its journal has no store.
            assert status.placement is not None
            return RunFunction(order.generation, iteration, status.placement, order.store)
        return None

    def _after_leaving(self, order: Order) -> Action | None:
        """For a rank that stays alive until the job ends, or torchrun would end the others."""
        if self._has_finished(order):
            return Finish()
        return Leave(order) if order.action == "stop" else None

    def _has_finished(self, order: Order) -> bool:
        return order.finished is not None and order.finished >= self.status.generation

    def _is_behind(self, order: Order) -> bool:
        return order.action != "carry_on" and order.generation > self.status.generation

    def _get_ready_again(self, **changes: object) -> GetReady:
        status = self.status
        generation = max(status.generation + 1, self.order.generation if self.order else 0)
        roster = status.roster if self._keeps_placement else None
        return GetReady(
            replace(status, stage="ready", generation=generation, roster=roster, **changes)
        )

    # What the main thread has done.

    def entered(self, policy: Policy, generation: int, *, keeps_placement: bool) -> None:
        """A call begins, in a process that was started for `generation`.

        `keeps_placement` says that the assignment policy depends on the roster alone.
        """
        if self.status.policy is not None:  # An earlier call has had that generation.
            generation = self.status.generation + 1
        self._policy, self._keeps_placement, self._last_status = policy, keeps_placement, None
        self._due = GetReady(RankStatus("ready", generation, call_began=generation, policy=policy))

    def ready(self, action: GetReady, keys: tuple[str, ...], store: StoreAddress | None) -> None:
        self._due = None
        self._tell(replace(action.status, keys=keys, store=store))

    def placed(self, action: Assign, result: Placement | Numbering) -> None:
        if isinstance(result, Placement):
            self._due = GetReady(
                replace(self.status, roster=action.roster.number, placement=result)
            )
            return
        self._numbered, most = action.roster.number, limits.RANKS_PER_NUMBERING
        for first in range(0, len(result.ranks) or 1, most):
            self.outgoing.append(replace(result, ranks=result.ranks[first : first + most]))

    def started(self, action: RunFunction) -> None:
        """The collector is not told, since it gave the order."""
        call_began = action.generation - action.iteration
        self.status = replace(self.status, stage="running", call_began=call_began)
        self._has_run, self._cut_is_allowed = True, False
        if self.order:
            self.receive(self.order)  # A later order may have arrived already.

    def returned(self) -> None:
        self._tell(replace(self.status, stage="returned"))

    def raised(self, fault: Fault) -> bool:
        """Returns whether the fault is the cause of the restart, as far as this rank can tell."""
        is_cause = not (self.is_aborting or fault.secondary)
        if not (self.is_aborting and fault.secondary):  # That would only echo its own abort.
            self.outgoing.append(fault)
        self.is_aborting, self._due = True, AwaitAbort()
        return is_cause

    def interrupted(self, *, by_peer: bool = False) -> None:
        """The function raised RankShouldRestart. `by_peer` says that the GPU found a peer gone."""
        if not self.is_aborting:
            summary = "asked for a restart"
            if by_peer:
                summary = "some rank aborted a collective, with no word to the others"
            fault = Fault(self.status.generation, "exception", summary)
            self.outgoing.append(replace(fault, secondary=by_peer, of_peer=by_peer))
        self.is_aborting, self._due = True, AwaitAbort()

    def aborted(self) -> None:
        self._has_run = self.is_aborting = False
        self._due = None if self._last_status else Recover()
        if self._last_status:
            self._tell(self._last_status)

    def recovered(
        self,
        steps: StepRange | None = None,
        *,
        checkpointed: bool = False,
        abort_seconds: float = 0,
        checks_seconds: float = 0,
    ) -> None:
        """`steps` are those that the CPU counted, which include any that the GPU never reached."""
        gate = self._gate
        if steps and steps.last and gate and gate.generation == steps.generation:
            last = steps.last if gate.step is None else min(steps.last, gate.step)
            steps = StepRange(steps.generation, steps.first, last)
        self._due = self._get_ready_again(
            steps=steps,
            checkpointed=checkpointed,
            abort_seconds=abort_seconds,
            checks_seconds=checks_seconds,
        )

    def finished(self) -> None:
        finished = (self.order and self.order.finished) or 0
        generation = max(self.status.generation, finished)
        self._has_run = self.is_aborting = False
        self._tell(replace(self.status, stage="outside", generation=generation))

    def leaving(self, fault: Fault | None = None, *, is_dismissed: bool = False) -> None:
        """The call ends by a fault, by `Leave`, or else by `sys.exit(0)`. An `AwaitAbort` follows.

        The last status follows the abort, so the collector keeps a deadline on it until then.
        """
        forced_out = fault is not None or is_dismissed
        self._last_status = replace(self.status, stage="left", forced_out=forced_out)
        if fault:
            self.outgoing.append(fault)
        if not forced_out:  # Nothing else would tell the collector to restart the others.
            self._tell(replace(self._last_status, is_aborting=self._has_run))
        self.is_aborting, self._due = self._has_run, AwaitAbort()

    def _tell(self, status: RankStatus) -> None:
        self.status = status
        self.outgoing.append(status)

    # The abort, on the second thread.

    def look_for_own_hang(self, pulse: Pulse, seconds_alone: float) -> None:
        """With no collector to notice a hang, a rank that waits for no peer aborts by itself."""
        timeouts = self._policy.timeouts
        is_overdue = min(pulse.idle, seconds_alone) >= timeouts.hard + timeouts.barrier
        if self._has_run and is_overdue and not (pulse.protected or pulse.in_collective):
            self.is_aborting = True

    def next_abort_step(
        self, *, on_gpu: bool, is_saving: bool, seconds_stuck: float, seconds_alone: float
    ) -> AbortStep:
        """On a GPU, a cut ends the peers' collectives with garbage, so it waits for all gates.

        `is_saving` says that an update or a save holds off the interrupt, and `seconds_stuck` how
        long that has waited for a collective on the GPU.
        """
        if not on_gpu:
            # A save that uses collectives would never end once a peer has died.
            return AbortStep.WAIT if is_saving and not self._peer_died else AbortStep.CUT
        if not self.is_gate_closed:
            if not is_saving:
                return AbortStep.CLOSE_GATE
            is_hopeless = self.peer_is_out and seconds_stuck >= _STUCK_SAVE_SECONDS
            return AbortStep.BREAK_SAVE if is_hopeless else AbortStep.WAIT
        if self._cut_is_allowed:
            return AbortStep.CUT
        return AbortStep.EXIT if seconds_alone >= self._policy.timeouts.barrier else AbortStep.WAIT

    def gate_closed(self, step: int | None) -> None:
        """`step` is how many steps the GPU has completed, where that is known."""
        self._gate = GateClosed(self.status.generation, step)
        self.outgoing.append(self._gate)

    @property
    def is_gate_closed(self) -> bool:
        return self._gate is not None and self._gate.generation == self.status.generation

    @property
    def may_cut_gloo(self) -> bool:
        """Gloo's cut gives errors and no garbage, so it may come early, to free a stuck save."""
        return self.peer_is_out if self.is_gate_closed else self._peer_died

    @property
    def peer_is_out(self) -> bool:
        """Some rank will join no further collective."""
        order = self.order
        return self._peer_died or (order is not None and order.peer_waits)

    @property
    def _peer_died(self) -> bool:
        order = self.order
        return order is not None and (order.peer_died or order.action == "stop")
