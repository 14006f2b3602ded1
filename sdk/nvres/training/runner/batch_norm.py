"""Batch norm over all ranks' samples. torch has its own only for GPUs."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def synchronised(model: nn.Module, device: torch.device) -> nn.Module:
    if device.type == "cuda":
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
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


def _forward(norm: Any, batch: Tensor) -> Tensor:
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
