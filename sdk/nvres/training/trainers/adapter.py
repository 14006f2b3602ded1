"""What the callbacks for other people's trainers have in common."""

import enum
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from nvres import api
from nvres.log import log
from nvres.rank.runtime import Runtime
from nvres.training.checkpoints.requests import SavePoll, await_restart, not_a_hang
from nvres.training.peers import Peers
from nvres.training.state.values import non_finite_in
from nvres.wire.text import plain

STALLED_SAVE_SECONDS = 30.0
_CHECK_SECONDS = 1.0
_LEAST_BYTES = 1024
"""More than the link's own thread writes between two checks."""
_LEAST_GROWTH_BYTES = 1024 * 1024


class Origin(enum.Enum):
    """Who added a trainer's callback."""

    SCRIPT = enum.auto()
    ALL_RANKS = enum.auto()
    """nvres did, in every rank."""
    SOME_RANKS = enum.auto()
    """nvres did, but perhaps not in every rank. So the callback must make no collective."""


class TrainerAdapter:
    """Reports a trainer's steps, and agrees on its saves.

    Make one each time that the trainer trains, once its process group exists. The trainer has
    restored `step`. `why_not_loaded` is the advice to give if it loaded no checkpoint.
    """

    def __init__(
        self, step: int, why_not_loaded: str, runtime: Runtime, device: torch.device, origin: Origin
    ) -> None:
        self._runtime, self._origin = runtime, origin
        self._peers = Peers(runtime.interrupt, device=device)
        self._poll = None if origin is Origin.SOME_RANKS else SavePoll(self._peers)
        self._is_save_due = False
        # A script that knows nothing of nvres has its logs left alone until there is a finding.
        self._known: set[tuple[str, tuple[int, ...]]] | None
        self._known = None if origin is Origin.SCRIPT else set()
        if origin is Origin.SCRIPT:
            api.watch()
        runtime.reports.declare(saves_on_request=self._poll is not None, reports_resume=True)
        # --keep-progress may have told already, and it knows more.
        if self._peers.rank == 0 and not runtime.reports.has_resumed(runtime.generation, step):
            source = "checkpoint" if step else "fresh"
            reason = "the trainer loaded no later checkpoint" if step else why_not_loaded
            if not (step or runtime.reports.progress_folder):
                reason += ", or see --keep-progress"
            runtime.reports.resumed(runtime.generation, step, source, None, reason)

    def before_update(self) -> None:
        """The ranks agree on a save here, so that a peer's death cannot keep a step from ending."""
        if self._runtime.reports.capabilities.keeps_progress:
            if self._runtime.save_wanted:
                self._runtime.report_saved()  # The restart itself has the last step written.
        elif self._poll:
            with api.section("checkpoint", kind="wait"):
                self._is_save_due |= self._poll.any(self._runtime.save_wanted)[0]

    def end_step(self, number: int, loss: Any = None) -> bool:
        """Reports a step, and returns whether all ranks are to save now."""
        recorder = self._runtime.recorder
        wanted, self._is_save_due = self._is_save_due, False
        recorder.step_numbers.note(number)
        if self._origin is Origin.SCRIPT:
            api.step(number=number, loss=loss)
        else:
            if loss is not None:
                recorder.add_loss(loss)
            recorder.end_trainers_step(number)
        return wanted

    def may_save(self, model: torch.nn.Module, step: int) -> bool:
        """Every rank calls it. Without a save, the restart goes back to the last checkpoint."""
        [is_non_finite] = self._peers.maximum(int(not is_finite(model)))
        if is_non_finite and self._peers.rank == 0:
            problem = f"the weights of step {step} held NaN or infinity, and were not saved"
            log.warning("%s", problem)
            self._runtime.report_saved(problem)
        return not is_non_finite

    def saved(self, is_ending: Callable[[], bool] = bool) -> None:
        """Reports the save, and waits for the restart."""
        await_restart(self._runtime, self._peers, is_ending)

    def new_findings(self) -> list[str] | None:
        """The findings that began since the last call, in words. None if nothing has changed."""
        now = {(finding.kind, finding.ranks): finding for finding in self._runtime.findings}
        known, self._known = self._known, set(now)
        if known == self._known:
            return None
        if self._origin is not Origin.SCRIPT:
            return []  # The job's output has them already.
        fresh = [finding for key, finding in now.items() if key not in (known or ())]
        return [plain(f"{finding.summary}. {finding.advice}") for finding in fresh]


def figures_of_findings(runtime: Runtime) -> dict[str, float]:
    """For a logger: how many hold now, and for each kind its cost and its first culprit."""
    figures = {"nvres/findings": float(len(runtime.findings))}
    for finding in reversed(runtime.findings):
        if finding.cost is not None:
            figures[f"nvres/{finding.kind}/cost"] = finding.cost
        if finding.ranks:
            figures[f"nvres/{finding.kind}/rank"] = float(finding.ranks[0])
    return figures


def is_finite(model: torch.nn.Module) -> bool:
    """Checks this rank's shard. A buffer may hold infinity on purpose, as a mask does."""
    is_non_finite = any(map(non_finite_in, model.parameters()))
    return not (is_non_finite or any("NaN" in non_finite_in(each) for each in model.buffers()))


class SaveWatch:
    """Keeps a trainer's save from counting as a hang, for as long as it is getting on.

    A trainer tells nothing of its progress, so this goes by what the kernel counts. An upload over
    a plain socket shows in none of those counts, and so looks like a standstill.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._closed = threading.Event()
        self._runtime, self._generation = runtime, runtime.generation
        self._counts = _written_and_held()
        threading.Thread(target=self._watch, name="nvres-save-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while True:
            with not_a_hang(self._runtime.progress):
                moved_at = time.monotonic()
                while time.monotonic() - moved_at < STALLED_SAVE_SECONDS:
                    if self._has_ended():
                        return
                    if self._has_moved():
                        moved_at = time.monotonic()
            while not self._has_moved():
                if self._has_ended():
                    return

    def _has_ended(self) -> bool:
        return self._closed.wait(_CHECK_SECONDS) or self._runtime.generation != self._generation

    def _has_moved(self) -> bool:
        before, self._counts = self._counts, _written_and_held()
        if before is None or self._counts is None:
            return True  # Without the counts, never call it a hang.
        written, grown = (now - then for now, then in zip(self._counts, before, strict=True))
        return written >= _LEAST_BYTES or grown >= _LEAST_GROWTH_BYTES


def _written_and_held() -> tuple[int, int] | None:
    """The bytes that this process has written, and its memory, which grows as it serializes."""
    try:
        io, held = (process := psutil.Process()).io_counters(), process.memory_info().rss
    except (psutil.Error, OSError, RuntimeError, ValueError, AttributeError):
        return None  # Some kernels and sandboxes keep no such counts.
    # `write_chars` counts a write only when it returns, and `write_bytes` only those to a disk.
    return io.write_chars + io.write_bytes, held
