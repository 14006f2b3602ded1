"""nvres for Lightning's Trainer. Needs `pip install 'nvres[lightning]'`."""

import os
from typing import Any

import nvres
from nvres.log import log
from nvres.training.requests import not_a_hang
from nvres.training.trainers import Companion

try:
    import lightning.pytorch as pl
except ImportError as error:
    raise ImportError(f"{error}; run: pip install 'nvres[lightning]'") from error

__all__ = ["Callback"]


class Callback(pl.Callback):
    """Times sections and steps, logs findings, and saves before an operator's restart.

    The checkpoint goes to `path`, by default `last.ckpt` in the ModelCheckpoint's folder, which
    is where `fit(ckpt_path="last")` looks.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else os.fspath(path)
        self._companion: Companion | None = None
        self._step = 0
        self._loss: Any = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._companion, self._step = Companion(), trainer.global_step

    def on_before_backward(self, trainer: pl.Trainer, pl_module: Any, loss: Any) -> None:
        self._loss = loss.detach() * trainer.accumulate_grad_batches

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        # While gradients accumulate, a batch ends no step.
        if self._companion is None or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        wanted = self._companion.end_step(self._step, self._loss)
        if trainer.is_global_zero:
            self._log_findings(trainer, self._companion)
        if wanted:
            with nvres.section("checkpoint", kind="wait"), not_a_hang():
                trainer.save_checkpoint(self._path or _last_checkpoint(trainer))
            self._companion.saved(lambda: trainer.received_sigterm)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._companion = self._loss = None

    def _log_findings(self, trainer: pl.Trainer, companion: Companion) -> None:
        news, every = companion.news(), getattr(trainer, "log_every_n_steps", 0)
        for line in news or ():
            log.warning("%s", line)
        if news is not None or (every and self._step % every == 0):
            for logger in trainer.loggers:
                logger.log_metrics(companion.findings(), step=self._step)


def _last_checkpoint(trainer: pl.Trainer) -> str:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    return f"{folder}/last.ckpt"
