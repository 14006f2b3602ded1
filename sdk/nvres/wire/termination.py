"""The one way in which nvres ends a process: TERM and CONT, a time of grace, then KILL."""

from dataclasses import dataclass
from signal import Signals


@dataclass
class Termination:
    """Says which signals are due. Its user sends them, and drops it when the process has exited."""

    kill_at: float
    first_signal: Signals = Signals.SIGTERM
    begun: bool = False
    killed_at: float | None = None

    def signals_due(self, now: float) -> list[Signals]:
        due = []
        if not self.begun:
            self.begun = True
            # A stopped process acts on the first signal only once it runs again.
            due += [self.first_signal, Signals.SIGCONT]
        if now >= self.kill_at and self.killed_at is None:
            self.killed_at = now
            due.append(Signals.SIGKILL)
        return due

    def seconds_since_kill(self, now: float) -> float:
        """A process that is stuck in a driver survives even SIGKILL."""
        return 0.0 if self.killed_at is None else now - self.killed_at
