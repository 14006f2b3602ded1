"""For the processes that nvres starts beside a job."""

import signal


def ignore_job_signals() -> None:
    """A scheduler signals every process of a job, and ours must outlast its ranks."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
