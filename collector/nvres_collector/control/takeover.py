"""Carrying on with a run from a saved state, which may be out of date or on another clock."""

from collections.abc import Sequence

from msgspec import msgpack

from nvres.wire.nodes import NodeHello
from nvres.wire.restarts import Hello
from nvres.wire.views import Event
from nvres_collector.control.state import Epoch, JobState


class GapCheck:
    """Tells from each process's first hello whether orders were given that were never saved.

    That happens on a full disk. To act on such a state would end processes that are healthy.
    """

    def __init__(self, saved: JobState) -> None:
        # Seating a rank that has no launcher takes a serial, and is not saved.
        unseated = 0 if saved.launcher else max(0, saved.first_world_size - len(saved.members))
        self._last_serial = saved.serial + unseated
        self._greeted: set[int | str] = set()

    def finds_gap(self, hello: Hello | NodeHello, order: int) -> bool:
        return _sender(hello) not in self._greeted and order > self._last_serial

    def note_welcome(self, hello: Hello | NodeHello) -> None:
        """From now on, its orders may be this collector's own."""
        self._greeted.add(_sender(hello))


def _sender(hello: Hello | NodeHello) -> int | str:
    return hello.incarnation if isinstance(hello, Hello) else hello.node


def history_of(state: JobState, now: float) -> JobState:
    """The run with all forgotten that its ranks can tell anew."""
    size = state.first_world_size
    return JobState(
        state.run,
        state.ref,
        state.started,
        world_size=size,
        active_world_size=size,
        first_world_size=size,
        phase_began=now,
        succeeds=state.run,
        serial=state.serial,
        restarts=[restart for restart in state.restarts if restart.state != "restarting"],
        restart_count=state.restart_count,
        excluded_hosts=state.excluded_hosts,
        events=state.events,
        epoch=state.epoch,
        open_findings=state.open_findings,
    )


def awakened(abandoned: JobState) -> JobState:
    state = msgpack.decode(abandoned.before_silence, type=JobState)
    state.serial, state.events = abandoned.serial, abandoned.events
    return state


def skew(state: JobState, events: Sequence[Event], epoch: Epoch, now: float) -> float:
    """What to add to this collector's time, so that the run's goes on without a jump."""
    if epoch.boot and epoch.boot == state.epoch.boot:
        return state.epoch.offset - epoch.offset
    # Only the wall clock links two hosts or two boots, but time must not go back.
    return max(0.0, state.phase_began - now, *(event.time - now for event in events[-1:]))
