"""What the callbacks for other people's trainers have in common."""

import resource
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import nvres
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.training.finite import bad_numbers_in
from nvres.training.peers import Peers
from nvres.training.requests import Vote, await_restart, not_a_hang
from nvres.wire.text import plain

STALLED_SAVE_SECONDS = 30.0
_LOOK_SECONDS = 1.0
_LEAST_BYTES = 1024
"""More than the link's own thread writes between two looks."""
_LEAST_GROWTH_BYTES = 1024 * 1024


class Companion:
    """One for each time that a trainer trains, made once its process group exists.

    The trainer has restored `step`. `why_not_loaded` is the advice if that took no checkpoint.
    """

    def __init__(self, step: int, why_not_loaded: str) -> None:
        self._peers = Peers()
        self._vote = Vote(self._peers)
        self._known: set[tuple[str, tuple[int, ...]]] | None = None
        nvres.watch()
        get_runtime().reports.declare(saves_on_request=True, reports_resume=True)
        if self._peers.rank == 0 and step:
            reason = "the trainer loaded no later checkpoint"
            get_runtime().reports.resumed(
                get_runtime().generation, step, "checkpoint", None, reason
            )
        elif self._peers.rank == 0:
            get_runtime().reports.resumed(
                get_runtime().generation, step, "fresh", None, why_not_loaded
            )

    def end_step(self, number: int, loss: Any = None) -> bool:
        """Whether all ranks are to save now."""
        get_runtime().recorder.step_numbers.note(
            number
        )  # It is complete, even if the vote now fails.
        with nvres.section("checkpoint", kind="wait"):
            [wanted] = self._vote.any(get_runtime().save_wanted)
        nvres.step(number=number, loss=loss)
        return wanted

    def may_save(self, model: torch.nn.Module, step: int) -> bool:
        """All ranks ask. Without a save, the restart goes back to the last good checkpoint."""
        [is_spoilt] = self._peers.highest(int(not is_finite(model)))
        if is_spoilt and self._peers.rank == 0:
            problem = f"the weights of step {step} held NaN or infinity, and were not saved"
            log.warning("%s", problem)
            get_runtime().report_saved(problem)
        return not is_spoilt

    def saved(self, is_ending: Callable[[], bool] = bool) -> None:
        """Waits for the restart."""
        # Only one rank writes, and the others mustn't report before it has.
        self._peers.highest(0)
        await_restart(is_ending)

    @staticmethod
    def has_findings() -> bool:
        return bool(get_runtime().findings)

    def findings(self) -> dict[str, float]:
        """For a logger: how many hold now, and for each kind its cost and its first culprit."""
        figures = {"nvres/findings": float(len(get_runtime().findings))}
        for finding in reversed(get_runtime().findings):
            if finding.cost is not None:
                figures[f"nvres/{finding.kind}/cost"] = finding.cost
            if finding.ranks:
                figures[f"nvres/{finding.kind}/rank"] = float(finding.ranks[0])
        return figures

    def news(self) -> list[str] | None:
        """The findings that began since the last call, in words. None if nothing has changed."""
        now = {(finding.kind, finding.ranks): finding for finding in get_runtime().findings}
        known, self._known = self._known, set(now)
        if known == self._known:
            return None
        fresh = [finding for key, finding in now.items() if key not in (known or ())]
        return [plain(f"{finding.summary}. {finding.advice}") for finding in fresh]


def is_finite(model: torch.nn.Module) -> bool:
    """Of this rank's part. A buffer may hold infinity on purpose, as a mask does."""
    is_spoilt = any(map(bad_numbers_in, model.parameters()))
    return not (is_spoilt or any("NaN" in bad_numbers_in(each) for each in model.buffers()))


class SaveWatch:
    """Keeps a trainer's save from counting as a hang, for as long as it is getting on.

    A trainer tells nothing of its progress, so this goes by what the kernel counts.
    """

    def __init__(self) -> None:
        self._closed = threading.Event()
        self._generation = get_runtime().generation
        self._counts = _written_and_held()
        threading.Thread(target=self._watch, name="nvres-save-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while True:
            with not_a_hang():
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
        return self._closed.wait(_LOOK_SECONDS) or get_runtime().generation != self._generation

    def _has_moved(self) -> bool:
        before, self._counts = self._counts, _written_and_held()
        if before is None or self._counts is None:
            return True  # Unknown never acts.
        written, grown = (now - then for now, then in zip(self._counts, before, strict=True))
        return written >= _LEAST_BYTES or grown >= _LEAST_GROWTH_BYTES


def _written_and_held() -> tuple[int, int] | None:
    """Bytes that this process has written, and bytes of memory: a state is serialized first."""
    try:
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        # `wchar` counts a write only when it returns, and `write_bytes` only those to a disk.
        return int(counts["wchar"]) + int(counts["write_bytes"]), pages * resource.getpagesize()
    except (OSError, ValueError, LookupError):
        return None
