"""What a script gives to `Runner`: its arguments and its hooks."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from nvres.training.resume import whole_number
from nvres.wire.address import Address
from nvres.wire.errors import NvresError


@dataclass
class Context:
    """Where the loop is. The process hooks get only the first four fields."""

    rank: int
    world_size: int
    is_main: bool
    device: torch.device
    model: nn.Module | None = None
    """The model, without its DDP wrapper."""
    optimizer: Optimizer | None = None
    scheduler: Any = None
    training: bool = False
    """False in evaluation."""
    epoch: int = 0
    step: int = 0
    batch: Any = None
    """The batch, on the device. `on_batch_start` may replace it."""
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


@dataclass(kw_only=True, eq=False)
class RunnerSettings:
    """`Runner`'s docstring describes them."""

    model: Callable[[], nn.Module]
    step: Callable[[nn.Module, Any], Any]
    optimizer: Callable[[nn.Module], Optimizer] | None = None
    scheduler: Callable[[Optimizer], Any] | None = None
    schedule_by: Literal["step", "epoch"] = "step"
    train_loader: Callable[[], Iterable[Any]] | None = None
    eval_loader: Callable[[], Iterable[Any]] | None = None
    hooks: Hooks = field(default_factory=Hooks)
    seed: int = 0

    checkpoints: str | os.PathLike[str] | None = None
    progress: bool = True
    tensorboard: str | os.PathLike[str] | None = None
    main_rank: int = 0

    processes: int | None = None
    device: Literal["cpu", "cuda"] | None = None
    backend: str | None = None
    init_method: str = "env://"
    address: str | None = None
    start_method: Literal["spawn", "fork", "forkserver"] = "spawn"
    sync_batch_norm: bool = False

    ddp: Mapping[str, Any] = field(default_factory=dict)
    resume: Mapping[str, Any] = field(default_factory=dict)
    wrapper: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("model", "step", "optimizer", "scheduler", "train_loader", "eval_loader"):
            given = getattr(self, name)
            is_optional = given is None and name not in ("model", "step")
            if not is_optional and (not callable(given) or isinstance(given, nn.Module)):
                raise NvresError(
                    f"{name} takes a function, which each process calls, "
                    f"not a {type(given).__name__}"
                )
        if not isinstance(self.hooks, Hooks):
            raise NvresError("hooks takes an instance of a subclass of nvres.training.Hooks")
        for name, allowed in (
            ("schedule_by", ("step", "epoch")),
            ("device", ("cpu", "cuda", None)),
            ("start_method", ("spawn", "fork", "forkserver")),
        ):
            if getattr(self, name) not in allowed:
                raise NvresError(f"{name} takes one of {allowed}, not {getattr(self, name)!r}")
        whole_number("main_rank", self.main_rank, least=0)
        whole_number("seed", self.seed, least=0)
        if self.processes is not None:
            whole_number("processes", self.processes, least=1)
        if self.address is not None:
            Address.parse(self.address, "address")
