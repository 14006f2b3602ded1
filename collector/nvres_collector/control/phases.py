"""The phases of a job: what each one means, and which event leads from one to the next."""

from typing import Literal, NamedTuple

from nvres.wire.nodes import Outcome
from nvres_collector.control.changes import Part

PhaseName = Literal["launching", "open", "gathering", "running", "stopping", "ended"]
PhaseEvent = Literal[
    "workers_started",  # Launchers have a whole new set of workers, or its first rank is heard.
    "wrapper_entered",  # The first rank has called a Wrapper.
    "all_ready",  # Every rank is at the barrier, and they agree on their numbers.
    "all_returned",  # The wrapped function has returned on every active rank.
    "restart_in_place",  # The function is to be aborted and run again.
    "restart_all",  # Every process is to be ended and started again.
    "ranks_ahead",  # The ranks run a generation that the journal has no record of.
    "stop",  # The job cannot go on.
    "all_gone",  # No process takes part any more.
]
Deadline = Literal["hang", "completion", "barrier", "exit", "rendezvous"]

# A job starts in "launching" under nvres-run, and in "open" otherwise. `PHASES` says what each is.
# "running" has no "restart_all": ranks in a Wrapper gather first, and only then are replaced.
TRANSITIONS: dict[tuple[PhaseName, PhaseEvent], PhaseName] = {
    ("launching", "workers_started"): "open",
    ("launching", "ranks_ahead"): "running",
    ("launching", "stop"): "stopping",
    ("launching", "all_gone"): "ended",
    ("open", "wrapper_entered"): "gathering",
    ("open", "restart_all"): "launching",
    ("open", "ranks_ahead"): "running",
    ("open", "stop"): "stopping",
    ("open", "all_gone"): "ended",
    ("gathering", "all_ready"): "running",
    ("gathering", "restart_all"): "launching",
    ("gathering", "ranks_ahead"): "running",
    ("gathering", "stop"): "stopping",
    ("gathering", "all_gone"): "ended",
    ("running", "all_returned"): "open",
    ("running", "restart_in_place"): "gathering",
    ("running", "ranks_ahead"): "running",
    ("running", "stop"): "stopping",
    ("running", "all_gone"): "ended",
    ("stopping", "all_gone"): "ended",
}


class Phase(NamedTuple):
    order: Literal["carry_on", "gather", "run", "stop"]
    """What the ranks are told. They get "stop" only if the job has failed."""
    deadlines: tuple[Deadline, ...]
    trains: bool = False
    in_wrapper: bool = False
    launches: bool = False
    is_over: bool = False
    """The outcome is settled."""
    is_final: bool = False
    """Its processes are gone too, and nothing more will happen."""
    ranks_per_second: int | None = None
    """How quickly a large job answers the order. Until it has, routine work is put off."""

    @property
    def runs_function(self) -> bool:
        return self.in_wrapper and self.trains

    @property
    def at_barrier(self) -> bool:
        return self.in_wrapper and not self.trains

    @property
    def is_starting(self) -> bool:
        return not (self.trains or self.is_over)


PHASES: dict[PhaseName, Phase] = {
    # Launchers end the old processes, if there are any, and then start new ones. The first time,
    # that waits for the rendezvous, and then for --preflight.
    "launching": Phase("carry_on", ("rendezvous",), launches=True),
    # The processes run outside any Wrapper.
    "open": Phase("carry_on", ("hang",), trains=True),
    # The ranks abort, check their health and are assigned their numbers.
    "gathering": Phase("gather", ("barrier",), in_wrapper=True, ranks_per_second=1_000),
    # The ranks run the wrapped function.
    "running": Phase(
        "run", ("hang", "completion"), trains=True, in_wrapper=True, ranks_per_second=8_000
    ),
    # The processes are on their way out.
    "stopping": Phase("stop", ("exit",), is_over=True),
    "ended": Phase("stop", (), is_over=True, is_final=True),
}


class IllegalTransition(Exception):
    """A bug in nvres. The decision that ran into it is undone."""


class Lifecycle(Part, frozen=True):
    """The phase that a job is in, its generation, and how it ended."""

    phase: PhaseName = "open"
    phase_began: float = 0
    generation: int = 0
    call_began: int = 0
    """The generation in which this call of the Wrapper began."""
    finished_generation: int | None = None
    """The generation in which the wrapped function last returned on all ranks."""
    first_returned_at: float | None = None
    """When the function first returned on some rank in this phase."""
    outcome: Outcome | None = None
    reporter: int | None = None
    """The initial rank that prints the traceback of a stopped job."""
    signalled: bool = False
    """All launchers were told to stop, so the ranks are left in peace to save."""
    before_silence: bytes = b""
    """The encoded state of a job that was given up for its silence, in case it wakes up."""

    def can(self, event: PhaseEvent) -> bool:
        return (self.phase, event) in TRANSITIONS

    def fire(self, event: PhaseEvent, now: float) -> None:
        """The only way in which the phase changes."""
        if not self.can(event):
            raise IllegalTransition(f"{event} cannot happen while the job is {self.phase}")
        self._change(phase=TRANSITIONS[self.phase, event], phase_began=now, first_returned_at=None)
        self._log.renew_orders()
        if event == "all_returned":
            self._change(finished_generation=self.generation)
        elif event == "workers_started":
            self._change(finished_generation=None)

    def begin_generation(self, generation: int, call_began: int) -> None:
        self._change_orders(generation=generation, call_began=call_began)

    def note_return(self, now: float) -> None:
        self._change(first_returned_at=self.first_returned_at or now)

    def fail(self, why: str, advice: str, reporter: int | None, *, signalled: bool) -> None:
        outcome = Outcome(False, why, advice=advice)
        self._change_orders(outcome=outcome, reporter=reporter, signalled=signalled)

    def conclude(self, outcome: Outcome) -> None:
        self._change_orders(outcome=outcome)

    def abandon(self, state: bytes) -> None:
        self._change(before_silence=state)
