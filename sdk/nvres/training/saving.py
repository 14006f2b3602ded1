"""When to save: every so many steps, for an operator's restart, on SIGTERM, and at the end."""

import time
from collections.abc import Callable

import nvres
from nvres.inprocess.gate import GATE
from nvres.log import log, warn_once
from nvres.rank.runtime import get_runtime
from nvres.training.disk.contents import Staged
from nvres.training.disk.folder import Folder
from nvres.training.disk.writer import Failure, Writer
from nvres.training.objects import Objects
from nvres.training.peers import Peers
from nvres.training.requests import Vote, await_restart
from nvres.training.settings import Settings
from nvres.training.sigterm import Sigterm
from nvres.wire.errors import NvresError

_ASK_AGAIN_SECONDS = 30
_STUCK_SECONDS = 600
_MOST_STEPS_PUT_OFF = 64
_Stage = Callable[[], Staged]


class Saving:
    """Every rank calls each method at the same point."""

    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        objects: Objects,
        peers: Peers,
        saved: int | None,
    ) -> None:
        self._folder, self._settings, self._peers = folder, settings, peers
        self._gradients = objects.gradients
        self._writer = Writer(folder, settings.keep, saved)
        self._vote = Vote(peers)
        self._begun = saved
        self._began_at = self._deaf_until = 0.0
        self._steps_put_off = 0
        self._sigterm: Sigterm | None = None

    @property
    def saved(self) -> int | None:
        return self._writer.saved

    def open(self) -> None:
        get_runtime().reports.declare(saves_on_request=True)
        self._sigterm = Sigterm(self._settings.grace)

    def close(self) -> None:
        if self._sigterm:
            self._sigterm.close()
            self._sigterm = None

    def abandon(self) -> None:
        self._writer.abandon()

    def after_step(self, step: int, stage: _Stage) -> None:
        every, failure = self._settings.every, None
        # Stays due until it has begun, so one that a restart abandoned is made up for.
        due = every is not None and step // every > (self._begun or 0) // every
        asked = get_runtime().save_wanted and time.monotonic() >= self._deaf_until
        ending = self._is_ending()
        with nvres.section("checkpoint", kind="wait"):
            asked, ending, not_now = self._vote.any(
                asked, ending, due and self._must_wait(), now=due
            )
            if asked or ending:
                failure = self._save_and_wait(step, stage)
            elif due and not not_now:
                self._begin(step, stage)
        if ending and failure is None:
            self._tell_saved(step)
            self._peers.highest(0)  # A peer's exit would interrupt rank 0 before it has told.
        if asked and (failure is None or failure.is_spoilt):
            if failure and self._peers.rank == 0:
                get_runtime().report_saved(f"step {step} was not saved, since {failure.why}")
            await_restart(self._is_ending)
        elif asked:
            self._deaf_until = time.monotonic() + _ASK_AGAIN_SECONDS
        if (asked or ending) and self._sigterm:
            self._sigterm.obey()

    def at_end(self, step: int, stage: _Stage) -> None:
        """A script whose weights have become NaN ends as it would have, with a warning."""
        failure = self._save_and_wait(step, stage)
        if failure and failure.lost_peer:
            raise failure.lost_peer  # So that the fault is known to be the peer's.
        if failure and not failure.is_spoilt:
            raise NvresError(
                f"the last checkpoint was not saved ({failure.why}); check {self._folder.path}"
            )
        if self._sigterm and self._sigterm.received:
            if failure is None:
                self._tell_saved(step)
            self._sigterm.obey()

    def _must_wait(self) -> bool:
        """For the last save, or for an update, after which no gradient has to be saved."""
        if self._writer.busy and time.monotonic() - self._began_at > _STUCK_SECONDS:
            warn_once(
                f"save {self._begun}",
                f"the checkpoint of step {self._begun} has taken over {_STUCK_SECONDS} s, and no "
                f"other is saved until it is done; check {self._folder.path}",
            )
        self._steps_put_off += 1
        may_put_off = self._steps_put_off <= _MOST_STEPS_PUT_OFF
        return self._writer.busy or (self._gradients.are_accumulating and may_put_off)

    def _tell_saved(self, step: int) -> None:
        if self._peers.rank == 0:
            path = self._folder.of_step(step)
            log.warning("SIGTERM: saved the checkpoint of step %d as %s", step, path)

    def _is_ending(self) -> bool:
        return bool(self._sigterm and self._sigterm.received)

    def _save_and_wait(self, step: int, stage: _Stage) -> Failure | None:
        failure = self._writer.wait()
        is_final = failure is None or failure.is_spoilt
        if (failure and failure.lost_peer) or (self._begun == step and is_final):
            return failure
        self._begin(step, stage)
        return self._writer.wait()

    def _begin(self, step: int, stage: _Stage) -> None:
        GATE.wait()
        staged = stage()
        self._begun, self._began_at, self._steps_put_off = step, time.monotonic(), 0
        self._writer.start(step, staged)
