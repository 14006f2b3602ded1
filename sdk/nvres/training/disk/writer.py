"""Writes one checkpoint at a time, on a thread and a gloo group of its own."""

import atexit
import threading
from dataclasses import dataclass
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from nvres.log import log
from nvres.rank.faults import is_collective_error
from nvres.rank.runtime import get_runtime
from nvres.training.disk import contents
from nvres.training.disk.contents import Staged
from nvres.training.disk.folder import FORMAT, Folder, Manifest, checksum
from nvres.training.peers import Peers
from nvres.training.requests import not_a_hang

_EXIT_WAIT_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 10e6


@dataclass(frozen=True)
class Failure:
    why: str
    is_spoilt: bool = False
    """The state holds NaN or infinity."""
    lost_peer: BaseException | None = None
    """The error of a collective."""


class Writer:
    """An abort cuts the group, which abandons the save with nothing committed."""

    def __init__(self, folder: Folder, keep: int, saved: int | None) -> None:
        self.saved = saved
        """The step of the last one that is known to be complete."""
        self._folder, self._keep = folder, keep
        self._peers: Peers | None = None
        self._thread: threading.Thread | None = None
        self._failure: Failure | None = None
        self._bytes = 0
        self._is_wrapped = get_runtime().interrupt.armed
        self._abandoned = threading.Event()

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, step: int, staged: Staged) -> None:
        """On every rank, once none is busy."""
        # On the training group, its collectives would be matched with DDP's.
        self._peers, self._bytes = self._peers or Peers(apart=True), staged.size
        # Not `async_save`, whose thread would keep a process from exiting when a peer is frozen.
        self._thread = threading.Thread(
            target=self._run, args=(step, staged, self._peers), name="nvres-checkpoint", daemon=True
        )
        atexit.register(self._at_exit)
        self._thread.start()

    def wait(self) -> Failure | None:
        """How the last save failed, if it did. One that stands still counts as a hang."""
        if self._thread:
            with get_runtime().progress.waiting_for(self._thread):
                with not_a_hang():  # Nothing shows how far an fsync has got.
                    self._thread.join(self._bytes / _SLOWEST_BYTES_A_SECOND)
                self._thread.join()
        return self._failure

    def abandon(self) -> None:
        """Its thread may be blocked until gloo's timeout, so nothing waits for it any more."""
        self._abandoned.set()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(_EXIT_WAIT_SECONDS)

    def _run(self, step: int, staged: Staged, peers: Peers) -> None:
        try:
            self._failure = self._save(step, staged, peers)
        except (Exception, CheckpointException) as error:
            lost_peer = error.with_traceback(None) if is_collective_error(error) else None
            self._failure = Failure(_one_line(error), lost_peer=lost_peer)
        finally:
            staged.clear()
            atexit.unregister(self._at_exit)
        if (failure := self._failure) is None:
            self.saved = step
        elif peers.rank == 0 and (failure.is_spoilt or not self._is_cut_short()):
            log.warning("the checkpoint of step %d was not saved: %s", step, failure.why)

    def _is_cut_short(self) -> bool:
        """A peer's death is felt here before the restart that it causes begins."""
        if self._is_wrapped:
            self._abandoned.wait(1)
        return self._abandoned.is_set() or get_runtime().interrupt.aborting

    def _save(self, step: int, staged: Staged, peers: Peers) -> Failure | None:
        """Every rank makes the same collectives, whichever of them fails."""
        if spoilt := next(filter(None, peers.gather(staged.spoilt())), None):
            return Failure(spoilt, is_spoilt=True)
        unfinished = peers.share(self._folder.unfinished())
        sums: dict[str, int] | str
        try:
            sums = {file.name: checksum(file) for file in contents.write(staged, unfinished, peers)}
        except (OSError, CheckpointException) as error:
            sums = _one_line(error)
        results = peers.gather(sums)
        problem = peers.share(self._finish(step, unfinished, results) if peers.rank == 0 else None)
        return None if problem is None else Failure(problem)

    def _finish(self, step: int, path: Path, results: list[dict[str, int] | str]) -> str | None:
        if self._abandoned.is_set():
            return "a restart came first"
        problem = next((result for result in results if isinstance(result, str)), None)
        files = {name: crc for r in results if isinstance(r, dict) for name, crc in r.items()}
        try:
            if problem is None:
                self._folder.commit(path, step, Manifest(FORMAT, len(results), files))
                self._folder.prune(self._keep, step)
        except OSError as error:
            problem = _one_line(error)
        try:
            self._folder.sweep()
        except OSError as error:
            log.debug("unfinished checkpoints were not removed: %s", error)
        return problem


def _one_line(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return f"{type(error).__name__}: {error}".partition("\n")[0]
