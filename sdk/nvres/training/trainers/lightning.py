"""The hooks of nvres's callback for Lightning. That comes as two packages, so neither is named."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import fsspec

from nvres import api
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.training.trainers.adapter import (
    Origin,
    SaveWatch,
    TrainerAdapter,
    figures_of_findings,
    is_finite,
)

_NOT_LOADED = "fit() loaded no checkpoint"


class LightningHooks:
    _origin = Origin.SCRIPT
    _follows_saves = True
    """A restart goes on from the ModelCheckpoint's files too, and not only from an operator's."""
    _trained_in: ClassVar[int | None] = None
    """The last generation in which a `fit` has begun to train."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else os.fspath(path)
        self._adapter: TrainerAdapter | None = None
        self._step = 0
        self._loss: Any = None
        self._is_first_fit = self._trainer_saved = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A restart runs the script from its top, so only the first fit is sure to be the same one.
        runtime = get_runtime()
        self._is_first_fit = stage == "fit" and LightningHooks._trained_in != runtime.generation
        if self._is_first_fit and self._origin is not Origin.SOME_RANKS:
            offer_checkpoint(trainer, trainer.strategy.broadcast(runtime.reports.last_checkpoint))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        LightningHooks._trained_in, self._step = get_runtime().generation, trainer.global_step
        device = trainer.strategy.root_device
        self._adapter = TrainerAdapter(self._step, _NOT_LOADED, get_runtime(), device, self._origin)

    def on_save_checkpoint(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._trainer_saved = True  # Lightning calls this before it saves, and without the path.

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        # By hand, ranks need not step their optimizers equally often.
        if self._adapter and not trainer.lightning_module.automatic_optimization:
            self._adapter.before_update()
        if self._trainer_saved and self._follows_saves and trainer.is_global_zero:
            paths, last = _model_checkpoints(trainer), get_runtime().reports.last_checkpoint
            if is_finite(trainer.lightning_module):
                self._remember(max([last, *paths], key=_modified))
            elif last in paths:
                self._remember("")  # These weights may have overwritten that checkpoint.
        self._trainer_saved = False

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._loss = loss.detach() * trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._adapter and pl_module.automatic_optimization:
            self._adapter.before_update()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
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
            self._await_restart(partial(self._adapter.saved, lambda: trainer.received_sigterm))

    def _await_restart(self, wait: Callable[[], None]) -> None:
        """--keep-progress puts this off until the step's snapshot is taken."""
        wait()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        report_sigterm(trainer, exception)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._adapter = self._loss = None
        self._remember("")  # A script may skip a fit that has finished, and begin with another.

    def _save(self, trainer: Any) -> None:
        path = self._path or _last_checkpoint(trainer)
        with api.section("checkpoint", kind="wait"), closing(SaveWatch(get_runtime())):
            trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:
            self._remember(_absolute(path))

    def _remember(self, path: str) -> None:
        if self._is_first_fit:
            get_runtime().reports.checkpoint(path)

    def _log_findings(self, trainer: Any, adapter: TrainerAdapter) -> None:
        new_findings, every = adapter.new_findings(), getattr(trainer, "log_every_n_steps", 0)
        for line in new_findings or ():
            log.warning("%s", line)
        is_due = every and self._step % every == 0
        is_wanted = self._origin is Origin.SCRIPT or get_runtime().findings
        if new_findings is not None or (is_due and is_wanted):
            for logger in trainer.loggers:
                logger.log_metrics(figures_of_findings(get_runtime()), step=self._step)


def report_sigterm(trainer: Any, error: BaseException | None) -> None:
    """Lightning answers SIGTERM by exiting with code 0, as if it had finished."""
    if isinstance(error, SystemExit) and trainer.received_sigterm:
        get_runtime().report_cut_short(f"ended by SIGTERM after step {trainer.global_step}")


def _last_checkpoint(trainer: Any) -> str:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    return f"{folder}/last.ckpt"


def _model_checkpoints(trainer: Any) -> list[str]:
    """The paths of the ModelCheckpoint files that training can go on from."""
    return [
        _absolute(path)
        for saver in trainer.checkpoint_callbacks
        if not getattr(saver, "save_weights_only", True)
        for path in (saver.last_model_path, saver.best_model_path)
        if path
    ]


def offer_checkpoint(trainer: Any, ours: str) -> None:
    """Have this `fit` load `ours`, unless the script has chosen one that is as new.

    Lightning makes its choice before any callback hears of the fit, so no public hook will do.
    """
    if not ours or not trainer.strategy.reduce_boolean_decision(_modified(ours) > 0):
        return  # It is gone, or some rank's host cannot see it.
    connector: Any = getattr(trainer, "_checkpoint_connector", None)
    if not hasattr(connector, "resume_start"):
        log.warning("this Lightning can't be made to load %s; pass that as ckpt_path", ours)
        return

    original = connector.resume_start

    def resume_start(theirs: Any = None, *args: Any, **kwargs: Any) -> None:
        vars(connector).pop("resume_start", None)
        newest = trainer.strategy.broadcast(max(theirs or "", ours, key=_modified))
        if newest == ours and "weights_only" in kwargs:
            kwargs["weights_only"] = False  # This job wrote it, with whatever the script keeps.
        original(newest, *args, **kwargs)

    connector.resume_start = resume_start


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)  # noqa: PTH100 (it stays a string)


def _modified(path: str | Path) -> float:
    """When the checkpoint was written, or 0 if it does not exist."""
    with suppress(OSError, NotImplementedError):
        if path:
            files, inner_path = fsspec.url_to_fs(str(path))
            return float(files.modified(inner_path).timestamp())
    return 0.0
