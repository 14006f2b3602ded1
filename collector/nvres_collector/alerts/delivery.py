"""Takes one job's alerts to one receiver: in order, one at a time, and again after a failure."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from nvres.wire.failover import Call, StartCall
from nvres.wire.text import counted, duration
from nvres_collector.control.alert_log import Alert
from nvres_collector.control.job import Job
from nvres_collector.control.state import JobState

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_LONGEST_ASKED_PAUSE = 900.0
_SECONDS_TO_TRY = 3600.0
_TRIES_BEFORE_WARNING = 3


class Failure(NamedTuple):
    why: str
    """In our own words, since those of a library or a server may repeat the URL."""
    is_lasting: bool = False
    retry_after: float = 0


class Receiver(Protocol):
    label: str

    def send(self, state: JobState, alert: Alert) -> Failure | None:
        """Runs on a thread of its own, so it reads nothing of `state` that changes."""


class Delivery:
    def __init__(
        self, job: Job, id: str, receiver: Receiver, start: StartCall, warn: Callable[[str], None]
    ) -> None:
        """`id` stands for the URL in the job's state."""
        self._job, self._log, self._id = job, job.state.alerts, id
        self.receiver, self._start, self._warn = receiver, start, warn
        self.label = receiver.label
        """With a number, if another of the job's receivers has the same."""
        self._attempt: tuple[int, Call[Failure | None]] | None = None
        self._ahead: tuple[int, Call[Failure | None]] | None = None
        """A try out of turn. It becomes the `_attempt` when its alert's turn comes."""
        self._failure: Failure | None = None
        """Of the last try, if that is to be repeated."""
        self._tries, self._retry_at = 0, 0.0
        self._has_hurried = False
        self._warned: set[str] = set()

    @property
    def is_behind(self) -> bool:
        return self._log.done[self._id] < self._log.count

    @property
    def is_down(self) -> bool:
        return self._tries >= _TRIES_BEFORE_WARNING

    @property
    def is_worth_waiting(self) -> bool:
        """Whether the newest alert may be about to arrive."""
        tries = filter(None, [self._attempt, self._ahead])
        if any(number == self._log.count and not call.is_done for number, call in tries):
            return True
        return self.is_behind and not (self.is_down and self._has_hurried)

    def advance(self, saved: int) -> None:
        """Call it in a decision. Only alerts up to `saved` would be known to the next collector."""
        if self._attempt and self._attempt[1].is_done:
            (number, call), self._attempt = self._attempt, None
            self._note_result(number, call.result())
        if self._attempt or not self.is_behind:
            return
        now, done = self._job.now, self._log.done[self._id]
        unsent = self._log.unsent.items()
        fresh = [n for n, alert in unsent if n > done and now - alert.time < _SECONDS_TO_TRY]
        number = min(fresh, default=self._log.count + 1)
        if number > done + 1:
            self._log.note_done(self._id, number - 1)
            self._warn_once("lost", f"gave up on alerts that did not reach {self._where()}")
        if self._ahead and self._ahead[0] <= number:
            self._attempt, self._ahead = self._ahead, None
        elif number <= saved and now >= self._retry_at:
            self._attempt = self._try(number)

    def send_newest_now(self, saved: int) -> None:
        """Once, and ahead of older ones, unless the receiver has asked for a pause."""
        number = self._log.count
        if self.is_behind and number <= saved and not self._has_hurried:
            self._has_hurried = True
            is_under_way = self._attempt and self._attempt[0] == number
            if not (is_under_way or (self._failure and self._failure.retry_after)):
                self._ahead = self._try(number)

    def warn_if_behind(self, sequel: str) -> None:
        has_arrived = self._ahead and self._ahead[1].is_done and not self._ahead[1].result()
        if count := self._log.count - self._log.done[self._id] - bool(has_arrived):
            self._warn(f"{counted(count, 'alert')} may not have reached {self._where()}; {sequel}")

    def _try(self, number: int) -> tuple[int, Call[Failure | None]]:
        send = partial(self.receiver.send, self._job.state, self._log.unsent[number])
        return number, self._start(send, "alert")

    def _note_result(self, number: int, failure: Failure | None) -> None:
        if failure and not failure.is_lasting:
            pause = min(_FIRST_PAUSE * 2 ** min(self._tries, 16), _LONGEST_PAUSE)
            pause = max(pause, min(failure.retry_after, _LONGEST_ASKED_PAUSE))
            self._failure, self._retry_at = failure, self._job.now + pause
            self._tries += 1
            if self.is_down:
                sequel = f"each is tried for {duration(_SECONDS_TO_TRY)}"
                self._warn_once("down", f"alerts do not reach {self._where()}; {sequel}")
            return
        self._log.note_done(self._id, max(number, self._log.done[self._id]))
        self._job.must_save = True  # Until then, the next collector would send it again.
        self._failure, self._tries = None, 0
        if failure:
            text = f"alerts to {self.label} are lost ({failure.why}); check that URL"
            self._warn_once(failure.why, text)
        elif self._warned:
            self._warned.clear()
            self._warn(f"alerts reach {self.label} again")

    def _where(self) -> str:
        return f"{self.label} ({self._failure.why if self._failure else 'no answer yet'})"

    def _warn_once(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self._warn(text)
