"""Where a script's own code goes in `Runner`'s loop."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


@dataclass
class Context:
    """Where the loop is. The process hooks get only the first four fields."""

    rank: int
    world_size: int
    is_main: bool
    device: torch.device
    model: nn.Module | None = None
    """Without its DDP wrapper."""
    optimizer: Optimizer | None = None
    scheduler: Any = None
    training: bool = False
    """False in evaluation."""
    epoch: int = 0
    step: int = 0
    batch: Any = None
    """On the device. `on_batch_start` may replace it."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """What the step function gave for this rank's batch."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Means over all ranks: of a training batch at its end, and of an epoch at its end."""


class Hooks:
    """Override any of these. They run on every rank, in training and in evaluation.

    A restart calls `on_run_start` again, and the start hooks of the epoch and batch it cut short.
    """

    def on_process_start(self, context: Context) -> None: ...

    def on_process_end(self, context: Context) -> None: ...

    def on_run_start(self, context: Context) -> None: ...

    def on_run_end(self, context: Context) -> None: ...

    def on_epoch_start(self, context: Context) -> None: ...

    def on_epoch_end(self, context: Context) -> None: ...

    def on_batch_start(self, context: Context) -> None: ...

    def before_update(self, context: Context) -> None:
        """The gradients are averaged and not yet applied: the place to clip them."""

    def on_batch_end(self, context: Context) -> None: ...
