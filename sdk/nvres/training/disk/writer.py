"""Writes one checkpoint at a time, on a thread and a gloo group of its own."""

import atexit
import threading
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from nvres.inprocess.interrupt import INTERRUPT
from nvres.log import log
from nvres.training.disk import contents
from nvres.training.disk.folder import FORMAT, Folder, Manifest, checksum
from nvres.training.peers import Peers

_EXIT_WAIT_SECONDS = 30


class Writer:
    """An abort cuts the group, which abandons the save with nothing committed."""

    def __init__(self, folder: Folder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._peers: Peers | None = None
        self._thread: threading.Thread | None = None
        self._problem: str | None = None
        self._is_wrapped = INTERRUPT.armed
        self._abandoned = threading.Event()

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, step: int, staged: dict[str, Any]) -> None:
        """On every rank, once none is busy."""
        # On the training group, its collectives would be matched with DDP's.
        self._peers = self._peers or Peers(apart=True)
        # Not `async_save`, whose thread would keep a process from exiting when a peer is frozen.
        self._thread = threading.Thread(
            target=self._run, args=(step, staged, self._peers), name="nvres-checkpoint", daemon=True
        )
        atexit.register(self._at_exit)
        self._thread.start()

    def wait(self) -> str | None:
        """Why the last save failed, if it did."""
        if self._thread:
            self._thread.join()
        return self._problem

    def abandon(self) -> None:
        """Its thread may be blocked until gloo's timeout, so nothing waits for it any more."""
        self._abandoned.set()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if self._thread and self._thread.is_alive():
            self._thread.join(_EXIT_WAIT_SECONDS)

    def _run(self, step: int, staged: dict[str, Any], peers: Peers) -> None:
        try:
            self._problem = self._save(step, staged, peers)
        except (Exception, CheckpointException) as error:
            self._problem = _one_line(error)
        finally:
            staged.clear()
            atexit.unregister(self._at_exit)
        if self._problem and peers.rank == 0 and not self._is_cut_short():
            log.warning("the checkpoint of step %d was not saved: %s", step, self._problem)

    def _is_cut_short(self) -> bool:
        """A peer's death is felt here before the restart that it causes begins."""
        if self._is_wrapped:
            self._abandoned.wait(1)
        return self._abandoned.is_set() or INTERRUPT.aborting

    def _save(self, step: int, staged: dict[str, Any], peers: Peers) -> str | None:
        """Every rank makes the same collectives, whichever of them fails."""
        unfinished = peers.share(self._folder.unfinished())
        sums: dict[str, int] | str
        try:
            sums = {file.name: checksum(file) for file in contents.write(staged, unfinished, peers)}
        except (OSError, CheckpointException) as error:
            sums = _one_line(error)
        results = peers.gather(sums)
        return peers.share(self._finish(step, unfinished, results) if peers.rank == 0 else None)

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
