"""nvres for Lightning's Trainer. Needs `pip install 'nvres[lightning]'`."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, ClassVar

from nvres import api
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.training.trainers import SaveWatch, TrainerAdapter, is_finite

try:
    import lightning.pytorch as pl
    from lightning.fabric.utilities.cloud_io import get_filesystem
    from lightning.pytorch.callbacks import ModelCheckpoint
except ImportError as error:
    raise ImportError(f"{error}; run: pip install 'nvres[lightning]'") from error

__all__ = ["Callback"]

_NOT_LOADED = "fit() loaded no checkpoint"


class Callback(pl.Callback):
    """Times sections and steps, logs findings, and saves before an operator's restart.

    The checkpoint goes to `path`, by default `last.ckpt` in the ModelCheckpoint's folder. After a
    restart, `fit` goes on from the newest checkpoint of this run, wherever that is.
    """

    _trained_in: ClassVar[int | None] = None
    """The last generation in which a `fit` has begun to train."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else os.fspath(path)
        self._adapter: TrainerAdapter | None = None
        self._step = 0
        self._loss: Any = None
        self._is_first_fit = self._trainer_saved = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # A restart runs the script from its top, so only the first fit is sure to be the same one.
        runtime = get_runtime()
        self._is_first_fit = stage == "fit" and Callback._trained_in != runtime.generation
        if self._is_first_fit and runtime.generation > 0:
            _offer_checkpoint(trainer, trainer.strategy.broadcast(runtime.reports.last_checkpoint))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        Callback._trained_in, self._step = get_runtime().generation, trainer.global_step
        self._adapter = TrainerAdapter(self._step, _NOT_LOADED, get_runtime())

    def on_save_checkpoint(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._trainer_saved = True  # Lightning calls this before it saves, and without the path.

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._trainer_saved and trainer.is_global_zero:
            paths, last = _model_checkpoints(trainer), get_runtime().reports.last_checkpoint
            if is_finite(trainer.lightning_module):
                self._remember(max([last, *paths], key=_modified))
            elif last in paths:
                self._remember("")  # These weights may have overwritten that checkpoint.
        self._trainer_saved = False

    def on_before_backward(self, trainer: pl.Trainer, pl_module: Any, loss: Any) -> None:
        self._loss = loss.detach() * trainer.accumulate_grad_batches

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        # While gradients accumulate, a batch ends no step.
        if self._adapter is None or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        wanted = self._adapter.end_step(self._step, self._loss)
        if trainer.is_global_zero:
            self._log_findings(trainer, self._adapter)
        if wanted:
            if self._adapter.may_save(trainer.lightning_module, self._step):
                self._save(trainer)
            self._adapter.saved(lambda: trainer.received_sigterm)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._adapter = self._loss = None
        self._remember("")  # A script may skip a fit that has finished, and begin with another.

    def _save(self, trainer: pl.Trainer) -> None:
        path = self._path or _last_checkpoint(trainer)
        with api.section("checkpoint", kind="wait"), closing(SaveWatch(get_runtime())):
            trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:
            self._remember(_absolute(path))

    def _remember(self, path: str) -> None:
        if self._is_first_fit:
            get_runtime().reports.checkpoint(path)

    def _log_findings(self, trainer: pl.Trainer, adapter: TrainerAdapter) -> None:
        new_findings, every = adapter.new_findings(), getattr(trainer, "log_every_n_steps", 0)
        for line in new_findings or ():
            log.warning("%s", line)
        if new_findings is not None or (every and self._step % every == 0):
            for logger in trainer.loggers:
                logger.log_metrics(adapter.findings(), step=self._step)


def _last_checkpoint(trainer: pl.Trainer) -> str:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    return f"{folder}/last.ckpt"


def _model_checkpoints(trainer: pl.Trainer) -> list[str]:
    """The paths of the ModelCheckpoint files that training can go on from."""
    return [
        _absolute(path)
        for saver in trainer.checkpoint_callbacks
        if isinstance(saver, ModelCheckpoint) and not saver.save_weights_only
        for path in (saver.last_model_path, saver.best_model_path)
        if path
    ]


def _offer_checkpoint(trainer: pl.Trainer, ours: str) -> None:
    """Have this `fit` load `ours`, unless the script has chosen one that is as new.

    Lightning makes its choice before any callback hears of the fit, so no public hook will do.
    """
    if not ours or not trainer.strategy.reduce_boolean_decision(_modified(ours) > 0):
        return  # It is gone, or some rank's host cannot see it.
    connector: Any = getattr(trainer, "_checkpoint_connector", None)
    if not hasattr(connector, "resume_start"):
        log.warning("this Lightning can't be made to load %s; pass that as ckpt_path", ours)
        return

    def resume_start(theirs: Any = None, *args: Any, **kwargs: Any) -> None:
        del connector.resume_start
        newest = max(theirs or "", ours, key=_modified)
        connector.resume_start(trainer.strategy.broadcast(newest), *args, **kwargs)

    connector.resume_start = resume_start


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)  # noqa: PTH100 (it stays a string)


def _modified(path: str | Path) -> float:
    """When the checkpoint was written, or 0 if it does not exist."""
    with suppress(OSError, NotImplementedError):
        if path:
            return float(get_filesystem(path).modified(str(path)).timestamp())
    return 0.0
