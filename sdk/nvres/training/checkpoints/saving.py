"""Saves every so many steps, for an operator's restart, on SIGTERM, and at the end."""

import atexit
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from nvres import api
from nvres.log import log, warn_once
from nvres.rank.faults import is_collective_error
from nvres.rank.runtime import Runtime
from nvres.training.checkpoints import contents
from nvres.training.checkpoints.contents import Staged, cause_of
from nvres.training.checkpoints.folder import FORMAT, Folder, Manifest
from nvres.training.checkpoints.requests import DeferredSigterm, SavePoll, await_restart, not_a_hang
from nvres.training.peers import Peers
from nvres.training.state.gradients import MAX_STEPS_PUT_OFF
from nvres.training.state.objects import Objects
from nvres.wire.background import BackgroundCall
from nvres.wire.errors import NvresError

_ASK_AGAIN_SECONDS = 30
_STUCK_SECONDS = 600
_Stage = Callable[[], Staged]
_EXIT_WAIT_SECONDS = 30
_SLOWEST_BYTES_A_SECOND = 10e6


@dataclass(frozen=True)
class SaveFailure:
    why: str
    is_non_finite: bool = False
    """Whether the state holds NaN or infinity."""
    lost_peer: BaseException | None = None
    """The error, if a collective failed."""


class CheckpointWriter:
    """Writes one checkpoint at a time, on a thread and a gloo group of its own.

    An abort cuts the group, which abandons the save with nothing committed.
    """

    def __init__(self, folder: Folder, keep: int, saved: int | None, runtime: Runtime) -> None:
        self.saved = saved
        """The step of the last checkpoint that is known to be complete."""
        self.folder, self._keep, self.runtime = folder, keep, runtime
        self._peers: Peers | None = None
        self._call: BackgroundCall[SaveFailure | None] | None = None
        self._bytes = 0
        self._is_wrapped = runtime.interrupt.armed
        self._abandoned = threading.Event()

    @property
    def busy(self) -> bool:
        return self._call is not None and not self._call.is_done

    def start(self, step: int, staged: Staged) -> None:
        """Every rank calls it, once no rank's writer is busy."""
        # On the training group, the save's collectives would be matched with DDP's.
        self._peers = self._peers or Peers(self.runtime.interrupt, own_group=True)
        self._bytes = staged.size
        atexit.register(self._at_exit)
        # Not `async_save`, whose thread would keep a process from exiting when a peer is frozen.
        self._call = BackgroundCall(partial(self._run, step, staged, self._peers), "checkpoint")

    def wait(self) -> SaveFailure | None:
        """Returns the last save's failure, if any. A save that stands still counts as a hang."""
        if self._call is None:
            return None
        progress = self.runtime.progress
        with progress.waiting_for(self._call.thread):
            with not_a_hang(progress):  # Nothing shows how far an fsync has got.
                self._call.wait(self._bytes / _SLOWEST_BYTES_A_SECOND)
            return self._call.result()

    def abandon(self) -> None:
        """Stops waiting for the save, whose thread may be blocked until gloo's timeout."""
        self._abandoned.set()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if self._call:
            self._call.wait(_EXIT_WAIT_SECONDS)

    def _run(self, step: int, staged: Staged, peers: Peers) -> SaveFailure | None:
        try:
            failure = self._save(step, staged, peers)
        except (Exception, CheckpointException) as error:
            lost_peer = error.with_traceback(None) if is_collective_error(error) else None
            failure = SaveFailure(_one_line(error), lost_peer=lost_peer)
        finally:
            staged.clear()
            atexit.unregister(self._at_exit)
        if failure is None:
            self.saved = step
        elif peers.rank == 0 and (failure.is_non_finite or not self._is_cut_short()):
            log.warning("the checkpoint of step %d was not saved: %s", step, failure.why)
        return failure

    def _is_cut_short(self) -> bool:
        """Waits a moment, since a peer's death fails the save before the restart begins."""
        if self._is_wrapped:
            self._abandoned.wait(1)
        return self._abandoned.is_set() or self.runtime.interrupt.aborting

    def _save(self, step: int, staged: Staged, peers: Peers) -> SaveFailure | None:
        """Every rank makes the same collectives, whichever of them fails."""
        if non_finite := peers.first(staged.non_finite()):
            return SaveFailure(non_finite, is_non_finite=True)
        unfinished = peers.broadcast(self.folder.unfinished())
        sums: dict[str, int] | str
        try:
            files = contents.write(staged, unfinished, peers, self.runtime.progress)
            sums = {file.name: self.folder.checksum(file) for file in files}
        except (OSError, CheckpointException) as error:
            sums = _one_line(error)
        results = peers.gather(sums)
        problem = self._finish(step, unfinished, results) if peers.rank == 0 else None
        return None if (problem := peers.broadcast(problem)) is None else SaveFailure(problem)

    def _finish(self, step: int, path: Path, results: list[dict[str, int] | str]) -> str | None:
        if self._abandoned.is_set():
            return "a restart came first"
        problem = next((result for result in results if isinstance(result, str)), None)
        files = {name: crc for r in results if isinstance(r, dict) for name, crc in r.items()}
        try:
            if problem is None:
                self.folder.commit(path, step, Manifest(FORMAT, len(results), files))
                self.folder.prune(self._keep, step)
        except OSError as error:
            problem = _one_line(error)
        try:
            self.folder.sweep()
        except OSError as error:
            log.debug("unfinished checkpoints were not removed: %s", error)
        return problem


class Saver:
    """Decides when to save. Every rank calls each method at the same point."""

    def __init__(
        self,
        writer: CheckpointWriter,
        every: int | None,
        grace: float,
        objects: Objects,
        peers: Peers,
    ) -> None:
        self.writer, self._folder, self._every, self._grace = writer, writer.folder, every, grace
        self._gradients, self._peers, self._runtime = objects.gradients, peers, writer.runtime
        self._poll = SavePoll(peers)
        self._begun = writer.saved
        self._began_at = self._ignore_requests_until = 0.0
        self._steps_put_off = 0
        self._sigterm: DeferredSigterm | None = None

    def open(self) -> None:
        self._runtime.reports.declare(saves_on_request=True)
        self._sigterm = DeferredSigterm(self._grace)

    def close(self) -> None:
        if self._sigterm:
            self._sigterm.close()
            self._sigterm = None

    def after_step(self, step: int, stage: _Stage) -> None:
        if self._gradients.are_unreduced:
            return
        every, failure = self._every, None
        # A save stays due until it has begun, so one that a restart abandoned is made up for.
        due = every is not None and step // every > (self._begun or 0) // every
        asked = self._runtime.save_wanted and time.monotonic() >= self._ignore_requests_until
        ending = self._is_ending()
        with api.section("checkpoint", kind="wait"):
            asked, ending, not_now = self._poll.any(
                asked, ending, due and self._must_wait(), now=due
            )
            if asked or ending:
                failure = self._save_and_wait(step, stage)
            elif due and not not_now:
                self._begin(step, stage)
        if ending and failure is None:
            self._log_saved(step)
            self._peers.barrier()  # A peer's exit would interrupt rank 0 before it has logged.
        if asked and (failure is None or failure.is_non_finite):
            if failure and self._peers.rank == 0:
                self._runtime.report_saved(f"step {step} was not saved, since {failure.why}")
            await_restart(self._runtime, self._peers, self._is_ending)
        elif asked:
            self._ignore_requests_until = time.monotonic() + _ASK_AGAIN_SECONDS
        if (asked or ending) and self._sigterm:
            self._sigterm.deliver()

    def at_end(self, step: int, stage: _Stage) -> None:
        """Saves once more. If the weights are NaN it only warns, and the script ends as usual."""
        if self._gradients.are_unreduced and self._peers.rank == 0:
            log.warning(
                "the checkpoint of step %d lacks the gradients that FSDP2 has not reduced", step
            )
        failure = self._save_and_wait(step, stage)
        if failure and failure.lost_peer:
            raise failure.lost_peer  # The fault is then known to be the peer's.
        if failure and not failure.is_non_finite:
            raise NvresError(
                f"the last checkpoint was not saved ({failure.why}); check {self._folder.path}"
            )
        if self._sigterm and self._sigterm.received:
            if failure is None:
                self._log_saved(step)
            self._sigterm.deliver()

    def _must_wait(self) -> bool:
        """Whether to put a save off until the last one ends, or gradients stop accumulating."""
        if self.writer.busy and time.monotonic() - self._began_at > _STUCK_SECONDS:
            warn_once(
                f"save {self._begun}",
                f"the checkpoint of step {self._begun} has taken over {_STUCK_SECONDS} s, and no "
                f"other is saved until it is done; check {self._folder.path}",
            )
        self._steps_put_off += 1
        may_put_off = self._steps_put_off <= MAX_STEPS_PUT_OFF
        return self.writer.busy or (self._gradients.are_accumulating and may_put_off)

    def _log_saved(self, step: int) -> None:
        if self._peers.rank == 0:
            path = self._folder.of_step(step)
            log.warning("SIGTERM: saved the checkpoint of step %d as %s", step, path)

    def _is_ending(self) -> bool:
        return bool(self._sigterm and self._sigterm.received)

    def _save_and_wait(self, step: int, stage: _Stage) -> SaveFailure | None:
        failure = self.writer.wait()
        is_final = failure is None or failure.is_non_finite
        if (failure and failure.lost_peer) or (self._begun == step and is_final):
            return failure
        self._begin(step, stage)
        return self.writer.wait()

    def _begin(self, step: int, stage: _Stage) -> None:
        self._runtime.gate.wait()
        staged = stage()
        self._begun, self._began_at, self._steps_put_off = step, time.monotonic(), 0
        self.writer.start(step, staged)


def _one_line(error: BaseException) -> str:
    cause = cause_of(error)
    return f"{type(cause).__name__}: {cause}".partition("\n")[0]
