"""What `Wrapper` and its hooks raise."""

__all__ = [
    "HealthCheckError",
    "InternalError",
    "JobAbort",
    "RestartAbort",
    "RestartError",
    "TimeoutError",
]


class RestartError(Exception):
    """The base of the errors that come from restarting rather than from training."""


class HealthCheckError(RestartError):
    """This rank failed its health check after a fault, and leaves the job."""


class InternalError(RestartError):
    """The restart machinery itself failed."""


class TimeoutError(RestartError):
    """A hook or a phase of the restart outlasted its timeout."""


class RestartAbort(BaseException):
    """Ends this rank with no further restart. `except Exception` does not catch it."""


class JobAbort(RestartAbort):
    """Ends every rank of the job."""
