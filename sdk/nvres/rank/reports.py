"""The facts about a rank that the collector has to know, sent again to each new collector."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from nvres.rank.identity import CHECKPOINT_VARIABLE
from nvres.wire import limits
from nvres.wire.codec import FromRank
from nvres.wire.restarts import Capabilities, LastCheckpoint, Resumed
from nvres.wire.telemetry import Health
from nvres.wire.text import clip


class Reports:
    def __init__(self, post: Callable[[FromRank], None]) -> None:
        self._post = post
        self._checkpoint: str | None = None
        self.reset()

    def reset(self) -> None:
        """Forget what was reported over a link that has closed. The last checkpoint stays."""
        self.capabilities = Capabilities()
        self._resumed: Resumed | None = None
        self._health: dict[str, Health] = {}

    def repeat(self) -> None:
        self._post(self.capabilities)
        if resumed := self._resumed:
            self._post(resumed)
        for result in list(self._health.values()):
            self._post(result)

    def declare(
        self,
        *,
        hosts_store: bool = False,
        saves_on_request: bool = False,
        reports_resume: bool = False,
        needs_new_process: bool = False,
        keeps_progress: bool = False,
    ) -> None:
        """Add to this rank's capabilities. False leaves one as it is."""
        known = self.capabilities
        capabilities = Capabilities(
            known.hosts_store or hosts_store,
            known.saves_on_request or saves_on_request,
            known.reports_resume or reports_resume,
            known.needs_new_process or needs_new_process,
            known.keeps_progress or keeps_progress,
        )
        if capabilities != known:
            self.capabilities = capabilities
            self._post(capabilities)

    def withdraw_keeping(self) -> None:
        self.capabilities = replace(self.capabilities, keeps_progress=False)
        self._post(self.capabilities)

    def health(self, result: Health) -> None:
        """Send a check's result, unless it is the same as that check's last one."""
        if self._health.get(result.check) != result:
            self._health[result.check] = result
            self._post(result)

    def resumed(
        self, generation: int, step: int, source: str, reached: int | None, reason: str
    ) -> None:
        """The active rank 0 calls this once in each generation, when the state is restored.

        The collector prints what was lost and why, so the caller need not.
        """
        self._resumed = Resumed(generation, step, source, reached, clip(reason, limits.LINE_CHARS))
        self._post(self._resumed)

    def has_resumed(self, generation: int, step: int) -> bool:
        return bool((last := self._resumed) and (last.generation, last.step) == (generation, step))

    @property
    def last_checkpoint(self) -> str:
        """The newest checkpoint that a trainer has saved in this run of the job, or ""."""
        return self._paths()[0]

    @property
    def progress_folder(self) -> str:
        """Where --keep-progress writes in this run of the job, or ""."""
        return self._paths()[1]

    def checkpoint(self, path: str) -> None:
        self._note_paths(path, self.progress_folder)

    def note_progress_folder(self, path: str) -> None:
        self._note_paths(self.last_checkpoint, path)

    def inherit_checkpoint(self, text: str) -> None:
        """What the ranks of an earlier generation left with the collector."""
        self._checkpoint = self._checkpoint or text

    def _paths(self) -> tuple[str, str]:
        """The collector keeps one text, which has each of them on a line."""
        text = self._checkpoint
        text = os.environ.get(CHECKPOINT_VARIABLE, "") if text is None else text
        checkpoint, _, folder = text.partition("\n")
        return checkpoint, folder

    def _note_paths(self, checkpoint: str, folder: str) -> None:
        if (checkpoint, folder) != self._paths():
            self._checkpoint = f"{checkpoint}\n{folder}".removesuffix("\n")
            self._post(LastCheckpoint(clip(self._checkpoint, limits.TEXT_CHARS)))
