"""A vote that the GPUs take among themselves, in turn with the work that the CPU has queued.

Each GPU reads whether its rank's gate is open, and adds the vote's number if so. The sum is right
only if all of them got there with open gates, so before any of nvres's aborts, and alive. That
proves that the collectives before it were sound.
"""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nvres import device

MOST_AHEAD = 4
"""How many votes the CPU may be ahead of the device by."""


class Votes:
    """Only `cast` and `wait` call the device. What it found out, it writes to pinned memory."""

    def __init__(self, index: int, group: Any) -> None:
        """With no group, a GPU votes alone, which proves only that its own gate was open."""
        self.count = 0
        self._gpu, self._group = device.initialized(), group
        self._size = group.size() if group else 1
        self._device = torch.device(device.accelerator_type(), index)
        self._decided: deque[Any] = deque(maxlen=MOST_AHEAD + 1)
        with self._gpu.device(index):
            self._shared = torch.tensor([1, 0, 0], device="cpu").pin_memory()
            # Twice the votes that have passed, and 1 more once one has failed. One word can't be
            # read half written.
            self._tally = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._is_open, self._reached, self._seen_tally = self._shared.split(1)
        self._words = self._shared.numpy()

    @property
    def passed(self) -> int:
        """Always the first so many, since none passes after one has failed."""
        return int(self._words[2]) // 2

    @property
    def has_failed(self) -> bool:
        return bool(self._words[2] % 2)

    @property
    def may_pass(self) -> bool:
        """Whether the last one has passed or still can, given that the gate is closed by now."""
        return int(self._words[1]) == self.count and not self.has_failed

    @property
    def is_capturing(self) -> bool:
        return bool(self._gpu.is_current_stream_capturing())

    def close(self) -> None:
        """Those that the device has yet to reach fail, on all ranks."""
        self._words[0] = 0

    def cast(self) -> Tensor:
        """Queue one. Returns whether it passed, on the device."""
        number = self.count = self.count + 1
        with self._gpu.device(self._device.index):
            # Before the gate is read, so whoever has closed it can tell whether that was in time.
            self._reached.copy_(torch.full_like(self._tally, number), non_blocking=True)
            total = self._is_open.to(self._device, non_blocking=True) * number
            if self._size > 1:
                dist.all_reduce(total, group=self._group)
            passes: Tensor = (total == number * self._size) & (self._tally == 2 * (number - 1))
            self._tally = torch.where(passes, self._tally + 2, self._tally | 1)
            self._seen_tally.copy_(self._tally, non_blocking=True)
            decided = self._gpu.Event()
            decided.record(self._gpu.current_stream(self._device.index))
        self._decided.append(decided)
        return passes

    def wait(self, ahead: int = 0) -> None:
        """Until no more than so many are undecided."""
        if self.count - self.passed > ahead and len(self._decided) > ahead:
            self._decided[-1 - ahead].synchronize()
