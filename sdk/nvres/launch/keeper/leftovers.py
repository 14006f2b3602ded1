"""Ends what workers leave behind: children, and daemons that left their session."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from nvres.rank.identity import TICKET_VARIABLE
from nvres.wire.processes import birth_of

_SETTLE_SECONDS = 0.5
"""For helpers that end by themselves when their parent does, and clean up as they go."""
_GRACE_SECONDS = 2.0
_UNKILLABLE_SECONDS = 10.0
_SCAN_SECONDS = 0.2


class Leftovers:
    """To be used by the process that adopts the workers' orphans."""

    def __init__(self) -> None:
        self._scan_at: float | None = None
        self._found_at: dict[psutil.Process, float] = {}

    @property
    def pending(self) -> bool:
        return self._scan_at is not None

    def expect(self) -> None:
        """A worker has exited."""
        self._scan_at = time.monotonic() + _SETTLE_SECONDS

    def sweep(self, workers: Mapping[int, Mapping[str, str]]) -> None:
        """`workers` has the environment of each living worker, by process id."""
        now = time.monotonic()
        if self._scan_at is None or now < self._scan_at:
            return
        self._scan_at = None
        known, self._found_at = self._found_at, {}
        for process in _strays(workers, known):
            waited = now - self._found_at.setdefault(process, known.get(process, now))
            with suppress(psutil.Error):
                if process not in known:
                    process.terminate()
                    process.resume()
                elif waited >= _GRACE_SECONDS:
                    process.kill()
            if waited < _UNKILLABLE_SECONDS:
                self._scan_at = now + _SCAN_SECONDS


def _strays(
    workers: Mapping[int, Mapping[str, str]], known: Mapping[psutil.Process, float]
) -> list[psutil.Process]:
    strays = []
    for child in psutil.Process().children():
        with suppress(psutil.Error, OSError):
            if child in known or not _may_belong_to(workers, child):
                strays += [child, *child.children(recursive=True)]
    return strays


def _may_belong_to(workers: Mapping[int, Mapping[str, str]], process: psutil.Process) -> bool:
    if process.pid in workers or os.getsid(process.pid) in workers:
        return True
    if ticket := process.environ().get(TICKET_VARIABLE):
        return any(ticket == environment.get(TICKET_VARIABLE) for environment in workers.values())
    # Whose it is cannot be told, so it stays for as long as a worker that is older.
    born = birth_of(process.pid) or 0
    return any((birth_of(pid) or 0) <= born for pid in workers)
