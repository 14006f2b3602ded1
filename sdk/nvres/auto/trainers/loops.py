"""Loops that the script writes itself, around accelerate or DeepSpeed's engine."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from nvres import api
from nvres.auto.trainers.common import around, time_as
from nvres.rank.runtime import get_runtime
from nvres.torch_private.fallback import Feature, expect, expect_attributes
from nvres.training.trainers.adapter import figures_of_findings

_ENGINE = "DeepSpeed"
_INSTEAD = "Its steps are timed as those of any loop, without the loss"
ACCELERATE = Feature("recognising accelerate", of="accelerate", instead=_INSTEAD)
DEEPSPEED = Feature("recognising DeepSpeed", of="deepspeed", instead=_INSTEAD)
Method = Callable[..., Any]


def hook(module: str, *, keep_progress: bool) -> None:
    if module.startswith("accelerate"):
        _hook_accelerate(sys.modules[module].Accelerator)
    else:
        _hook_engine(sys.modules[module].DeepSpeedEngine)


@ACCELERATE.guard()
def _hook_accelerate(kind: Any) -> None:
    """`watch()` ends its steps, since its optimizer steps torch's only when one is due."""
    runtime = get_runtime()
    expect(kind.backward, "self", "loss")
    expect_attributes(kind, "log", "prepare_model")
    time_as("checkpoint", "wait", kind, "save_state", "save_model")

    @around(kind, "prepare_model")
    def prepare_model(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        model = method(*args, **kwargs)
        runtime.recorder.trained_models[id(model)] = model
        return model

    @around(kind, "backward")
    def backward(method: Method, /, self: Any, loss: Any, **kwargs: Any) -> Any:
        if self.distributed_type != "DEEPSPEED":
            _add_loss(loss, self.gradient_accumulation_steps)
        return method(self, loss, **kwargs)

    @around(kind, "log")
    def log(method: Method, /, self: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime.findings and isinstance(values, dict):
            values = values | figures_of_findings(runtime)
        return method(self, values, *args, **kwargs)


@DEEPSPEED.guard()
def _hook_engine(kind: Any) -> None:
    """The engine ends its steps, since ZeRO may step torch's optimizer several times in one."""
    runtime = get_runtime()
    recorder = runtime.recorder
    expect_attributes(kind, "backward", "step", "gradient_accumulation_steps")
    time_as("checkpoint", "wait", kind, "save_checkpoint")

    @around(kind, "backward")
    def backward(method: Method, /, self: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.trainer = recorder.trainer or _ENGINE
        recorder.trained_models[id(self)] = self.module
        if recorder.trainer != "Lightning":
            is_scaled = not kwargs.get("scale_wrt_gas", True)
            _add_loss(loss, 1 if is_scaled else self.gradient_accumulation_steps())
        return method(self, loss, *args, **kwargs)

    @around(kind, "step")
    def step(method: Method, /, self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.trainer, before = recorder.trainer or _ENGINE, self.global_steps
        with api.section("optimizer"):
            result = method(self, *args, **kwargs)
        # With several engines, as in a GAN, the one that is furthest on counts.
        is_new = not recorder.numbered or self.global_steps != recorder.step
        if recorder.trainer == _ENGINE and self.global_steps != before and is_new:
            recorder.end_trainers_step(self.global_steps)
            if runtime.findings and self.monitor.enabled:
                figures = figures_of_findings(runtime).items()
                self.monitor.write_events([(*each, self.global_samples) for each in figures])
        return result


def _add_loss(loss: Any, micro_batches: int) -> None:
    if type(loss) is torch.Tensor and loss.dim() == 0:
        get_runtime().recorder.add_loss(loss.detach() / micro_batches)
