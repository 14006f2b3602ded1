"""What `Wrapper` and its hooks raise."""

from nvres.rank.errors import HealthCheckError, JobAbort, RestartAbort, RestartError

__all__ = [
    "HealthCheckError",
    "InternalError",
    "JobAbort",
    "RestartAbort",
    "RestartError",
    "TimeoutError",
]


class InternalError(RestartError):
    """The restart machinery itself failed."""


class TimeoutError(RestartError):
    """A hook or a phase of the restart outlasted its timeout."""
