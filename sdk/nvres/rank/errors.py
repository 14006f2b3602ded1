"""The exceptions of a restart. Scripts import them from `nvres.inprocess`."""


class RankShouldRestart(BaseException):
    """Raised in the wrapped function at a restart. The function may raise it to ask for one."""


class PeerIsOut(RankShouldRestart):
    """The GPU has found a peer to be out of the job, before the collector has said so."""


class RestartError(Exception):
    """The base of the errors that come from restarting rather than from training."""


class HealthCheckError(RestartError):
    """This rank failed its health check after a fault, and leaves the job."""


class RankDiscarded(RestartError):
    """The rank assignment policy has no place for this rank, which leaves the job."""


class RestartAbort(BaseException):
    """Ends this rank with no further restart. `except Exception` does not catch it."""


class JobAbort(RestartAbort):
    """Ends every rank of the job."""


class Dismissed(RestartAbort, SystemExit):
    """The collector has ended this rank or the whole job. A SystemExit prints no traceback."""

    def __init__(self, message: str, *, job_goes_on: bool) -> None:
        SystemExit.__init__(self, f"nvres: {message}")
        self.job_goes_on = job_goes_on


class NeedsNewProcess(HealthCheckError, SystemExit):
    """The fault has been reported already, so this prints no traceback."""

    def __init__(self) -> None:
        SystemExit.__init__(self, "nvres: this process ends, since it cannot restart in place")
