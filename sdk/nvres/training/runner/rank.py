"""One process of a `Runner`: `watch()` and `Wrapper` round the loop."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import nvres
from nvres.inprocess.exception import JobAbort, RestartAbort
from nvres.inprocess.wrapper import Wrapper
from nvres.rank.runtime import get_runtime
from nvres.training.parts import Part, to_host
from nvres.training.runner.display import Display
from nvres.training.runner.hooks import Context
from nvres.training.runner.loop import Loop
from nvres.training.runner.processes import launched_as
from nvres.training.runner.recipe import Recipe
from nvres.wire.errors import NvresError


@dataclass(frozen=True)
class Outcome:
    value: Any
    weights: dict[str, Any]


def run_rank(
    recipe: Recipe, task: Callable[[Loop], Any], device_type: str, *, answers_alone: bool
) -> Outcome | None:
    """None on a spare, and with `answers_alone` on all but the main rank."""
    rank, size, local_rank = launched_as() or (0, 1, 0)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    def attempt() -> Outcome | None:
        context = _join_group(recipe, device)
        tensorboard = recipe.tensorboard if context.is_main else None
        try:
            display = Display(prints=context.is_main and recipe.progress, tensorboard=tensorboard)
            with closing(display):
                loop = Loop(recipe, context, display)
                value = task(loop)
        except NvresError as error:
            # A restart would only meet it again.
            raise JobAbort(str(error)) from error
        dist.destroy_process_group()
        if answers_alone and not context.is_main:
            return None
        return Outcome(value, Part.of(loop.model).mapped(to_host).state_dict())

    process = Context(rank, size, rank == recipe.main_rank, device)
    recipe.hooks.on_process_start(process)
    try:
        nvres.watch()
        outcome: Outcome | None = Wrapper(**recipe.wrapper)(attempt)()
        return outcome
    except RestartAbort as stop:
        raise NvresError(str(stop).removeprefix("nvres: ")) from None
    finally:
        recipe.hooks.on_process_end(process)


def _join_group(recipe: Recipe, device: torch.device) -> Context:
    rank, size, _ = launched_as() or (0, 1, 0)
    method = recipe.init_method
    if method.startswith("file://") and get_runtime().progress.generation:
        # An aborted group leaves its keys in the file.
        method += f".{get_runtime().progress.generation}"
    backend = recipe.backend or ("nccl" if device.type == "cuda" else "gloo")
    dist.init_process_group(backend, method, rank=rank, world_size=size)
    # The world may have shrunk.
    return Context(rank, size, rank == min(recipe.main_rank, size - 1), device)
