"""The ready-made loop's entry points."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from nvres.training.runner.loop import Loop
from nvres.training.runner.processes import launched_as, run_ranks
from nvres.training.runner.rank import Outcome, run_rank
from nvres.training.runner.recipe import Recipe
from nvres.training.settings import whole_number
from nvres.wire.address import Address
from nvres.wire.errors import NvresError


@dataclass(kw_only=True, eq=False)
class Runner(Recipe):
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
        outcome = self._run(partial(Loop.evaluate, weights=self.weights))
        return dict(outcome.value) if outcome else {}

    def _train(self, epochs: int, *, evaluates: bool) -> list[dict[str, float]]:
        self._require("optimizer", "train_loader", *["eval_loader"] * evaluates)
        epochs = whole_number("epochs", epochs, least=0)
        outcome = self._run(partial(Loop.train, epochs=epochs, evaluates=evaluates))
        self.weights = outcome.weights if outcome else None
        return list(outcome.value) if outcome else []

    def _require(self, *names: str) -> None:
        if missing := [name for name in names if getattr(self, name) is None]:
            raise NvresError(f"this needs Runner({missing[0]}=...)")

    def _run(self, task: Callable[[Loop], Any]) -> Outcome | None:
        gpus = 0 if self.device == "cpu" else torch.cuda.device_count()
        launched = launched_as()
        count = launched[1] if launched else self.processes or gpus or 1
        self._check(count, gpus, is_launched=bool(launched))
        # `replace` leaves the weights behind.
        work = partial(
            run_rank, replace(self), task, "cuda" if gpus else "cpu", answers_alone=not launched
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
