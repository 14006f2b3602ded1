"""When to save: every so many steps, for an operator's restart, on SIGTERM, and at the end."""

import time
from typing import Any

import nvres
from nvres.inprocess.gate import GATE
from nvres.link.session import SESSION
from nvres.log import log
from nvres.training.disk import contents
from nvres.training.disk.folder import Folder
from nvres.training.disk.writer import Writer
from nvres.training.peers import Peers
from nvres.training.progress import Progress
from nvres.training.requests import Vote, await_restart, not_a_hang
from nvres.training.settings import Settings
from nvres.training.sigterm import Sigterm
from nvres.wire.errors import NvresError

_ASK_AGAIN_SECONDS = 30


class Saving:
    """Every rank calls each method at the same point."""

    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        objects: dict[str, Any],
        peers: Peers,
        saved: int | None,
    ) -> None:
        self._folder, self._settings, self._objects, self._peers = folder, settings, objects, peers
        self._writer = Writer(folder, settings.keep)
        self._vote = Vote(peers)
        self._begun = saved
        self._deaf_until = 0.0
        self._sigterm: Sigterm | None = None

    def open(self) -> None:
        SESSION.declare(saves_on_request=True)
        self._sigterm = Sigterm(self._settings.grace)

    def close(self) -> None:
        if self._sigterm:
            self._sigterm.close()
            self._sigterm = None

    def abandon(self) -> None:
        self._writer.abandon()

    def after_step(self, progress: Progress) -> None:
        every = self._settings.every
        # Stays due until it has begun, so one that a restart abandoned is made up for.
        due = every is not None and progress.step // every > (self._begun or 0) // every
        asked = SESSION.save_wanted and time.monotonic() >= self._deaf_until
        ending = self._is_ending()
        with nvres.section("checkpoint", kind="wait"):
            asked, ending, busy = self._vote.any(asked, ending, self._writer.busy, now=due)
            if asked or ending:
                problem = self._save_and_wait(progress)
            elif due and not busy:
                self._begin(progress)
        if ending and problem is None:
            self._tell_saved(progress)
            self._peers.highest(0)  # A peer's exit would interrupt rank 0 before it has told.
        if asked and problem is None:
            await_restart(self._is_ending)
        elif asked:
            self._deaf_until = time.monotonic() + _ASK_AGAIN_SECONDS
        if (asked or ending) and self._sigterm:
            self._sigterm.obey()

    def at_end(self, progress: Progress) -> None:
        if problem := self._save_and_wait(progress):
            raise NvresError(
                f"the last checkpoint was not saved ({problem}); check {self._folder.path}"
            )
        if self._sigterm and self._sigterm.received:
            self._tell_saved(progress)
            self._sigterm.obey()

    def _tell_saved(self, progress: Progress) -> None:
        if self._peers.rank == 0:
            path = self._folder.of_step(progress.step)
            log.warning("SIGTERM: saved the checkpoint of step %d as %s", progress.step, path)

    def _is_ending(self) -> bool:
        return bool(self._sigterm and self._sigterm.received)

    def _save_and_wait(self, progress: Progress) -> str | None:
        with not_a_hang():
            if self._writer.wait() is None and self._begun == progress.step:
                return None
            self._begin(progress)
            return self._writer.wait()

    def _begin(self, progress: Progress) -> None:
        GATE.wait()
        staged = contents.stage(progress, self._objects, self._settings.per_rank, self._peers)
        self._begun = progress.step
        self._writer.start(progress.step, staged)
