"""A running job, asked through its collector."""

import getpass
import socket

from nvres.wire import limits, operator
from nvres.wire.operator import Frame, Wanted
from nvres.wire.text import clip
from nvres_tui.live_jobs import LiveJob
from nvres_tui.sources import Source

_FRAME_SECONDS = 5.0


class LiveSource(Source):
    def __init__(self, job: LiveJob, *, readonly: bool = False) -> None:
        self._run = job.summary.run
        self._client, self.live = job.client(), job
        if readonly:
            self.read_only = "the dashboard was started with --readonly"
        elif not job.may_restart:
            self.read_only = "this key is view-only"

    def frame(self, wanted: Wanted) -> Frame:
        request = operator.GetFrame(self._run, wanted)
        return self._client.ask(request, operator.FrameAnswer, _FRAME_SECONDS).frame

    def want_stacks(self, initial_rank: int | None) -> None:
        request = operator.GetStacks(self._run, refresh=True, initial_rank=initial_rank)
        self._client.ask(request, operator.Stacks)

    def restart(self, request: operator.RestartRequest) -> operator.Verdict:
        return self._client.ask(request, operator.Verdict)

    def close(self) -> None:
        self._client.close()


def operator_name() -> str:
    """Who the timeline says asked for a restart."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        user = "unknown"
    return clip(f"{user}@{socket.gethostname()}", limits.NAME_CHARS)
