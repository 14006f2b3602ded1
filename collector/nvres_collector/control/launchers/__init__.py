"""Jobs under `nvres-run`: which nodes take part, and which workers each should have."""

from nvres_collector.control.job import Job
from nvres_collector.control.launchers import launching, mending
from nvres_collector.control.launchers.exits import note_exit
from nvres_collector.control.launchers.fleet import stand_ins
from nvres_collector.control.launchers.launching import take_port
from nvres_collector.control.launchers.membership import exclude, join, leave
from nvres_collector.control.launchers.orders import Orders
from nvres_collector.control.launchers.silence import enforce_deadlines

__all__ = [
    "Orders",
    "advance",
    "enforce_deadlines",
    "exclude",
    "join",
    "leave",
    "note_exit",
    "stand_ins",
    "take_port",
]


def advance(job: Job) -> bool:
    """Do what the job's phase needs of the launchers. False while the barrier has to wait."""
    phase = job.state.phase
    if phase == "launching":
        launching.launch(job)
    elif phase == "gathering":
        return mending.mend(job)
    elif phase in ("open", "running"):
        launching.grow(job)
    return True
