"""`Runner`'s entry points, and what each of its ranks runs."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import nvres
from nvres.inprocess.wrapper import Wrapper
from nvres.rank.errors import JobAbort, RestartAbort
from nvres.rank.runtime import get_runtime
from nvres.training.resume import whole_number
from nvres.training.runner.loop import Display, RunnerLoop
from nvres.training.runner.processes import launched_as, run_ranks
from nvres.training.runner.settings import Context, RunnerSettings
from nvres.training.state.values import ObjectState, to_host
from nvres.wire.address import Address
from nvres.wire.errors import NvresError


@dataclass(frozen=True)
class Outcome:
    value: Any
    weights: dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Runner(RunnerSettings):
    """Trains and evaluates with DDP, watched, and restarted in place after a fault.

    It joins the launcher that it is under, or else starts one process for each GPU.
    """

    weights: dict[str, Any] | None = field(default=None, init=False, repr=False)
    """The model's state dict after the last training, on the CPU."""

    def train(self, epochs: int = 1) -> list[dict[str, float]]:
        """Train until that many epochs are done. Returns each one's means, as "train/NAME"."""
        return self._train(epochs, evaluates=False)

    def train_and_eval(self, epochs: int = 1) -> list[dict[str, float]]:
        """Like `train`, with an evaluation after each epoch, as "eval/NAME"."""
        return self._train(epochs, evaluates=True)

    def evaluate(self) -> dict[str, float]:
        """The means for `weights`, else for the newest checkpoint, else for the model as built."""
        self._require("eval_loader")
        outcome = self._run(partial(RunnerLoop.evaluate, weights=self.weights))
        return dict(outcome.value) if outcome else {}

    def _train(self, epochs: int, *, evaluates: bool) -> list[dict[str, float]]:
        self._require("optimizer", "train_loader", *["eval_loader"] * evaluates)
        epochs = whole_number("epochs", epochs, least=0)
        outcome = self._run(partial(RunnerLoop.train, epochs=epochs, evaluates=evaluates))
        self.weights = outcome.weights if outcome else None
        return list(outcome.value) if outcome else []

    def _require(self, *names: str) -> None:
        if missing := [name for name in names if getattr(self, name) is None]:
            raise NvresError(f"this needs Runner({missing[0]}=...)")

    def _run(self, task: Callable[[RunnerLoop], Any]) -> Outcome | None:
        gpus = 0 if self.device == "cpu" else torch.cuda.device_count()
        launched = launched_as()
        count = launched[1] if launched else self.processes or gpus or 1
        self._check(count, gpus, is_launched=bool(launched))
        # `replace` leaves the weights behind.
        work = partial(
            _run_rank, replace(self), task, "cuda" if gpus else "cpu", main_only=not launched
        )
        if not launched:
            outcome: Outcome = run_ranks(work, count, self.address, self.start_method)
            return outcome
        if self.address:
            master = Address.parse(self.address, "address")
            os.environ.update(MASTER_ADDR=master.host, MASTER_PORT=str(master.port))
        return work()

    def _check(self, count: int, gpus: int, *, is_launched: bool) -> None:
        if self.main_rank >= count:
            raise NvresError(f"main_rank is {self.main_rank}, but there are only {count} ranks")
        if self.device == "cuda" and not gpus:
            raise NvresError('device="cuda", but torch finds no GPU; run `nvres doctor`')
        if 0 < gpus < count and not is_launched and self.backend != "gloo":
            raise NvresError(f'{count} processes need as many GPUs, not {gpus}; or device="cpu"')


def _run_rank(
    settings: RunnerSettings,
    task: Callable[[RunnerLoop], Any],
    device_type: str,
    *,
    main_only: bool,
) -> Outcome | None:
    """Runs the task under `watch()` and a `Wrapper`.

    Returns None on a spare, and with `main_only` on all but the main rank.
    """
    runtime = get_runtime()
    rank, size, local_rank = launched_as() or (0, 1, 0)
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    def attempt() -> Outcome | None:
        context = _join_group(settings, device, runtime.progress.generation)
        tensorboard = settings.tensorboard if context.is_main else None
        try:
            display = Display(prints=context.is_main and settings.progress, tensorboard=tensorboard)
            with closing(display):
                loop = RunnerLoop(settings, context, display, runtime)
                value = task(loop)
        except NvresError as error:
            # A restart would only meet it again.
            raise JobAbort(str(error)) from error
        dist.destroy_process_group()
        if main_only and not context.is_main:
            return None
        return Outcome(
            value,
            ObjectState.of(loop.model).mapped(partial(to_host, runtime.progress)).state_dict(),
        )

    process = Context(rank, size, rank == settings.main_rank, device)
    settings.hooks.on_process_start(process)
    try:
        nvres.watch()
        outcome: Outcome | None = Wrapper(**settings.wrapper)(attempt)()
        return outcome
    except RestartAbort as stop:
        raise NvresError(str(stop).removeprefix("nvres: ")) from None
    finally:
        settings.hooks.on_process_end(process)


def _join_group(settings: RunnerSettings, device: torch.device, generation: int) -> Context:
    rank, size, _ = launched_as() or (0, 1, 0)
    method = settings.init_method
    if method.startswith("file://") and generation:
        # An aborted group leaves its keys in the file.
        method += f".{generation}"
    backend = settings.backend or ("nccl" if device.type == "cuda" else "gloo")
    dist.init_process_group(backend, method, rank=rank, world_size=size)
    # The world may have shrunk.
    return Context(rank, size, rank == min(settings.main_rank, size - 1), device)
