"""The ranks' rows before a snapshot. A rank that stands still in this file waits for its peers."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from nvres.training.snapshots.schedule import Row

_POLL = timedelta(milliseconds=50)


class Exchange:
    """All ranks' rows. Ranks that are out of step, as under DDP's `join`, must not be held up."""

    def __init__(self, row: Row, group: Any) -> None:
        self.is_late = False
        size, rank = (group.size(), group.rank()) if group else (1, 0)
        self._table = torch.zeros(size, len(row), dtype=torch.int64, device="cpu")
        self._table.numpy()[rank] = row
        self._work = group and group.allreduce([self._table])

    def rows(self, patience: float) -> list[Row] | None:
        """None if some rank has not sent its own, or is gone."""
        deadline = time.monotonic() + (0 if self.is_late else patience)
        while self._work:
            has_ended = self._work.is_completed()
            with suppress(RuntimeError):  # Raised when the time is up, and for a lost peer.
                if has_ended or time.monotonic() < deadline:
                    self._work.wait(_POLL)
                    break
            if has_ended or time.monotonic() >= deadline:
                self.is_late = True
                return None
        return [Row(*row) for row in self._table.tolist()]
