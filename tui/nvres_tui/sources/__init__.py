"""Where the dashboard gets its frames: a live collector, or a journal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from nvres.wire.errors import NvresError
from nvres.wire.operator import Frame, RestartRequest, Verdict, Wanted
from nvres.wire.views import LastLines
from nvres_tui.live_jobs import LiveJob


@dataclass(frozen=True)
class Playback:
    """Where a replay stands. Times are seconds since the epoch."""

    start: float
    end: float
    position: float
    speed: float
    """0 while paused."""

    @property
    def length(self) -> float:
        return self.end - self.start


class Source(ABC):
    """One run of one job.

    The dashboard makes one call at a time, each on a background thread.
    A call may block, and raises `NvresError` if it fails; the dashboard then tries again.
    """

    read_only: str | None = None
    """Why no order can be given, such as "this is a replay"."""
    live: LiveJob | None = None
    """For work that takes long, and so needs a connection of its own."""

    @abstractmethod
    def frame(self, wanted: Wanted) -> Frame:
        """What holds now. See `nvres_collector.views.compose`."""

    @abstractmethod
    def close(self) -> None: ...

    def want_stacks(self, initial_rank: int | None) -> None:
        """Ask one rank, or all, for a fresh stack. It arrives in a later frame."""
        raise NvresError("only a live job can be asked for its stacks")

    def restart(self, request: RestartRequest) -> Verdict:
        raise NvresError("only a live job can be restarted")

    def last_lines(self) -> Mapping[LastLines, str]:
        """For a replay, those of the ranks that had died by the last frame. It never blocks."""
        return {}

    def playback(self) -> Playback | None:
        """As of the last frame, seek or change of speed. None for a live job."""
        return None

    def seek(self, position: float) -> None:
        """Move a replay to this time, or to the nearer end."""
        raise NvresError("only a replay can be wound")

    def set_speed(self, speed: float) -> None:
        """Play on at this many recorded seconds a second; 0 pauses."""
        raise NvresError("only a replay has a speed")
