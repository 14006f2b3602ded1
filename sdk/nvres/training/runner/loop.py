"""One rank's training and evaluation, from building the model to the last epoch."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from nvres import api
from nvres.generators import seed_all
from nvres.rank.runtime import Runtime
from nvres.training.peers import Peers
from nvres.training.position.loaders import length_of
from nvres.training.resume import Resume
from nvres.training.runner.batches import (
    EpochMetrics,
    Shard,
    Sums,
    add,
    checked_outputs,
    means_of,
    sharded,
    size_of,
    sums_of,
    to_device,
)
from nvres.training.runner.settings import Context, RunnerSettings
from nvres.training.state.values import derive_seed
from nvres.wire.errors import NvresError
from nvres.wire.sections import EVALUATION


class Display:
    """The main rank's progress bar, its line for each epoch, and TensorBoard's scalars."""

    def __init__(self, *, prints: bool, tensorboard: str | os.PathLike[str] | None) -> None:
        self._prints = prints
        self._bar: tqdm[Any] | None = None
        self._board: Any = None
        if tensorboard is not None:
            try:
                from torch.utils.tensorboard.writer import SummaryWriter
            except ImportError:
                raise NvresError("tensorboard= needs: pip install 'nvres[tensorboard]'") from None
            self._board = SummaryWriter(os.fspath(tensorboard))

    def begin(self, title: str, total: int | None, done: int = 0) -> None:
        self._end_bar()
        if self._prints:
            # In a log file a bar is only noise, so it needs a terminal.
            self._bar = tqdm(desc=title, total=total, initial=done, leave=False, disable=None)

    def batch(self, step: int, metrics: dict[str, float]) -> None:
        if self._bar is not None:
            self._bar.set_postfix(metrics, refresh=False)
            self._bar.update()
        self._record(step, {f"batch/{name}": value for name, value in metrics.items()})

    def summary(self, title: str, step: int, metrics: dict[str, float]) -> None:
        figures = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
        self.say(f"{title}: {figures}")
        self._record(step, metrics)

    def say(self, line: str) -> None:
        self._end_bar()
        if self._prints:
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._end_bar()
        if self._board:
            self._board.close()

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class RunnerLoop:
    def __init__(
        self, settings: RunnerSettings, context: Context, display: Display, runtime: Runtime
    ) -> None:
        self._settings, self._context, self._display = settings, context, display
        self._hooks, self._runtime = settings.hooks, runtime
        torch.manual_seed(settings.seed)
        seed_all(settings.seed % 2**32)
        model = settings.model()
        if settings.sync_batch_norm:
            model = _sync_batch_norm(model, context.device)
        self.model = context.model = model.to(context.device)
        self._peers: Peers | None = None

    def train(self, epochs: int, *, evaluates: bool) -> list[dict[str, float]]:
        settings, context, metrics = self._settings, self._context, EpochMetrics()
        assert settings.optimizer is not None
        ddp = DistributedDataParallel(self.model, **settings.ddp)
        context.optimizer = settings.optimizer(self.model)
        context.scheduler = settings.scheduler(context.optimizer) if settings.scheduler else None
        training = self._data(settings.train_loader, fill=True)
        evaluation = self._data(settings.eval_loader, fill=False) if evaluates else None
        state = {"optimizer": context.optimizer, "scheduler": context.scheduler, "tally": metrics}
        resume = Resume(settings.checkpoints, model=self.model, **state, **settings.resume)
        if resume.restore() == "checkpoint":
            done = f"{len(metrics.history)} of {epochs} epochs done"
            self._display.say(f"resumed from {settings.checkpoints} at step {resume.step}, {done}")
        context.step, context.training = resume.step, True
        self._hooks.on_run_start(context)
        # Ranks need different dropout.
        seed_all(derive_seed(settings.seed, "training", context.rank))
        for context.epoch in resume.epochs(epochs):
            row = _named("train", self._train_epoch(ddp, resume, metrics, *training))
            if evaluation:
                row |= _named("eval", self._evaluate_epoch(*evaluation))
            if context.scheduler and settings.schedule_by == "epoch":
                _step_scheduler(context.scheduler, row.get("eval/loss", row["train/loss"]))
            self._display.summary(f"epoch {context.epoch + 1}/{epochs}", context.step, row)
            metrics.end_epoch({"epoch": context.epoch, **row})
        context.training = True
        self._hooks.on_run_end(context)
        return metrics.history

    def evaluate(self, weights: dict[str, Any] | None) -> dict[str, float]:
        context = self._context
        if weights is not None:
            self.model.load_state_dict(weights)
        elif self._settings.checkpoints is not None:
            resume = Resume(self._settings.checkpoints, model=self.model)
            if resume.restore() == "fresh":
                raise NvresError(f"{self._settings.checkpoints} has no checkpoint; train first")
            context.step = resume.step
        self._hooks.on_run_start(context)
        metrics = self._evaluate_epoch(*self._data(self._settings.eval_loader, fill=False))
        self._display.summary("evaluation", context.step, _named("eval", metrics))
        self._hooks.on_run_end(context)
        return metrics

    def _data(
        self, build: Callable[[], Iterable[Any]] | None, *, fill: bool
    ) -> tuple[Iterable[Any], Shard | None]:
        assert build is not None
        context = self._context
        return sharded(build(), context.rank, context.world_size, self._settings.seed, fill=fill)

    def _train_epoch(
        self,
        ddp: nn.Module,
        resume: Resume,
        metrics: EpochMetrics,
        loader: Any,
        shard: Shard | None,
    ) -> dict[str, float]:
        context = self._context
        self._begin_epoch(training=True)
        self._display.begin(f"epoch {context.epoch + 1}", length_of(loader), resume.batch)
        for context.step, batch in resume.batches(loader):
            if shard:
                mine, together = shard.counts(resume.batch)
                weight = mine * context.world_size / together
            else:
                mine, weight = size_of(batch) or 1, 1.0
            add(metrics.sums, self._train_batch(ddp, batch, mine, weight))
            self._hooks.on_batch_end(context)
            self._display.batch(context.step + 1, context.metrics)
            api.step(work=mine or None, loss=context.metrics["loss"])
        context.step = resume.step
        return self._end_epoch(metrics.sums)

    def _train_batch(self, ddp: nn.Module, batch: Any, samples: int, weight: float) -> Sums:
        context = self._context
        assert context.optimizer is not None
        context.optimizer.zero_grad()
        sums = self._forward(ddp, batch, samples)
        # DDP averages over ranks. The weight makes that an average over samples.
        (context.outputs["loss"] * weight).backward()
        with api.section("metrics", kind="wait"):
            packed = torch.stack(list(sums.values()))
            dist.all_reduce(packed)
            self._runtime.gate.wait()
        sums = dict(zip(sums, packed.tolist(), strict=True))
        context.metrics = means_of(sums, f"at step {context.step}")
        self._hooks.before_update(context)
        context.optimizer.step()
        if context.scheduler and self._settings.schedule_by == "step":
            _step_scheduler(context.scheduler, context.metrics["loss"])
        return sums

    @torch.no_grad()
    def _evaluate_epoch(self, loader: Iterable[Any], shard: Shard | None) -> dict[str, float]:
        context, sums = self._context, Sums()
        self._peers = self._peers or Peers(self._runtime.interrupt)
        # Since DDP's last broadcast, each rank has added its own batch to the running statistics.
        for buffer in filter(torch.Tensor.is_contiguous, self.model.buffers()):
            dist.broadcast(buffer, 0)
        self._begin_epoch(training=False)
        self._display.begin("evaluation", length_of(loader))
        for number, batch in enumerate(loader):
            samples = shard.counts(number)[0] if shard else size_of(batch) or 1
            # This bypasses DDP, so ranks may have different numbers of batches.
            with api.section(EVALUATION):
                add(sums, self._forward(self.model, batch, samples))
            self._hooks.on_batch_end(context)
            self._display.batch(context.step, {})
        total = Sums()
        with api.section("metrics", kind="wait"):
            for more in self._peers.gather({name: float(value) for name, value in sums.items()}):
                add(total, more)
        return self._end_epoch(total)

    def _forward(self, model: nn.Module, batch: Any, samples: int) -> Sums:
        context = self._context
        context.batch, context.outputs, context.metrics = to_device(batch, context.device), {}, {}
        self._hooks.on_batch_start(context)
        context.outputs = checked_outputs(self._settings.step(model, context.batch))
        return sums_of(context.outputs, samples, context.device)

    def _begin_epoch(self, *, training: bool) -> None:
        self._context.training, self._context.metrics = training, {}
        self.model.train(training)
        self._hooks.on_epoch_start(self._context)

    def _end_epoch(self, sums: Sums) -> dict[str, float]:
        context = self._context
        phase = "training" if context.training else "evaluation"
        means = context.metrics = means_of(sums, f"in {phase}, after step {context.step}")
        self._hooks.on_epoch_end(context)
        return means


def _named(phase: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{phase}/{name}": value for name, value in metrics.items()}


def _step_scheduler(scheduler: Any, loss: float) -> None:
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        scheduler.step(loss)
    else:
        scheduler.step()


def _sync_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """Has batch norm use all ranks' samples. torch can do that itself only on GPUs."""
    if device.type == "cuda":
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.forward = partial(_batch_norm_forward, module)  # type: ignore[method-assign]
    return model


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone())
        return total


def _batch_norm_forward(norm: Any, batch: Tensor) -> Tensor:
    if not norm.training:
        output: Tensor = type(norm).forward(norm, batch)
        return output
    # Channels last. In double precision, since the variance is a difference of large sums.
    values: Tensor = batch.movedim(1, -1).double()
    rows = values.reshape(-1, norm.num_features)
    sums = torch.stack([rows.sum(0), rows.square().sum(0), torch.full_like(rows[0], len(rows))])
    total, squares, count = _SumOverRanks.apply(sums)  # type: ignore[no-untyped-call]
    mean = total / count
    variance = squares / count - mean.square()
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            share = 1 / norm.num_batches_tracked.item() if norm.momentum is None else norm.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), share)
            norm.running_var.lerp_(unbiased.to(norm.running_var.dtype), share)
    values = (values - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        values = values * norm.weight
    if norm.bias is not None:
        values = values + norm.bias
    return values.to(batch.dtype).movedim(-1, 1).contiguous()
