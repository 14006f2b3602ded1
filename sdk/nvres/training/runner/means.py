"""Means over samples, whatever the sizes of the batches and shards they came in."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from nvres.wire.errors import NvresError

_SAMPLES = ""

Sums = dict[str, Any]
"""Each metric's sum over some samples, and under the empty name how many they are."""


def sums_of(outputs: Mapping[str, Any], samples: int, device: torch.device) -> Sums:
    """As tensors on the device, so that nothing waits for it."""
    return {
        name: torch.as_tensor(value).detach().to(device, torch.float64).reshape(()) * samples
        for name, value in sorted({_SAMPLES: 1, **outputs}.items())
    }


def add(total: Sums, more: Sums) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0.0) + value


def means_of(sums: Sums, where: str) -> dict[str, float]:
    samples = sums.get(_SAMPLES)
    if not samples:
        raise NvresError(f"there were no samples {where}; check the loader")
    means = {name: value / samples for name, value in sums.items() if name != _SAMPLES}
    if not math.isfinite(means["loss"]):
        raise NvresError(
            f"the loss is {means['loss']} {where}, so the run stops; "
            "check the data and the learning rate"
        )
    return means


class Tally:
    """The epoch's sums so far and the finished epochs' means, as state for `Resume`."""

    def __init__(self) -> None:
        self.sums: Sums = {}
        # Text, which costs nothing to copy at each step.
        self._history = "[]"

    @property
    def history(self) -> list[dict[str, float]]:
        return list(json.loads(self._history))

    def end_epoch(self, row: dict[str, float]) -> None:
        self._history, self.sums = json.dumps([*self.history, row]), {}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self._history = state["sums"], state["history"]
