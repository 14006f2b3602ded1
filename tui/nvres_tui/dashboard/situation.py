"""What the screen knows of its job, and how far that can be trusted."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from nvres.wire.operator import Frame
from nvres.wire.views import ENDED_STATES
from nvres_tui.dashboard.drawing import figures
from nvres_tui.sources.base import Playback

STALE_SECONDS = 4.0


@dataclass
class Situation:
    read_only: str | None
    clock: Callable[[], float] = time.monotonic
    frame: Frame | None = None
    playback: Playback | None = None
    error: str | None = None
    """Why the last frame did not come."""
    received: float = 0
    initial_rank: int | None = None
    """The rank that the cursor is on."""
    has_new_run: bool = False
    """A later run of the same job is under way."""

    def take(self, frame: Frame, playback: Playback | None) -> None:
        self.frame, self.playback, self.error, self.received = frame, playback, None, self.clock()

    @property
    def is_over(self) -> bool:
        return self.frame is not None and self.frame.job.state in ENDED_STATES

    @property
    def is_stale(self) -> bool:
        late = self.playback is None and self.clock() - self.received > STALE_SECONDS
        return self.frame is None or self.error is not None or late

    @property
    def age(self) -> float:
        """Of the newest thing that any rank said."""
        silent = self.frame.job.silent_seconds if self.frame else None
        return self.clock() - self.received + (silent or 0)

    @property
    def why_no_orders(self) -> str | None:
        if self.read_only:
            return self.read_only
        if self.frame is None:
            return "the collector has not answered yet"
        if self.is_over:
            return "the job has ended"
        if self.is_stale:
            return f"the data is {figures.age(self.age)} old; wait for the collector"
        return self.frame.job.cannot_restart
