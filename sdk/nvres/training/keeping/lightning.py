"""--keep-progress for Lightning's Trainer.

A step ends when its batch has, before any validation. So a start that goes on from there begins
with the second half of that pass of Lightning's loop.
"""

import copy
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from nvres.log import log
from nvres.rank.runtime import Runtime
from nvres.torch_private.fallback import expect, expect_attributes, overridden, patched
from nvres.training.keeping.batches import FollowedLoader, following
from nvres.training.keeping.keeper import BaseKeeper, Found, Keeper, is_sharded
from nvres.training.keeping.sharded import SnapshotKeeper
from nvres.training.keeping.small_state import note_optimizer
from nvres.training.position.loaders import is_stock
from nvres.training.snapshots.reader import SnapshotLost
from nvres.training.trainers.lightning import LightningHooks

FILE = "last.ckpt"
_METRICS, _FOLDERS = "nvres-metrics.pt", "nvres-folders.pt"
_K = TypeVar("_K", bound=BaseKeeper)


def check(trainer: Any) -> None:
    """Raises unless this release of Lightning has the private parts that are used here."""
    expect(trainer.fit_loop.epoch_loop.advance, "data_fetcher")
    expect(trainer.fit_loop.epoch_loop.on_advance_end, "data_fetcher")
    expect_attributes(trainer.fit_loop, "_combined_loader", "_data_fetcher", "on_iteration_done")
    expect_attributes(
        trainer, "_checkpoint_connector.dump_checkpoint", "fit_loop.epoch_loop._results"
    )
    expect_attributes(trainer, "_logger_connector._callback_metrics")


def why_no_replica(trainer: Any) -> str | None:
    """Ask once the model and the optimizers are set up."""
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}:
        return type(trainer.strategy).__name__
    if any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
        return "ZeroRedundancyOptimizer"
    return "the model is sharded" if is_sharded(trainer.lightning_module) else None


def suits_snapshots(trainer: Any) -> bool:
    """Whether its shards are DTensors. Raises as `check` does."""
    if not any(kind.__name__ == "ModelParallelStrategy" for kind in type(trainer.strategy).__mro__):
        return False
    expect(trainer._checkpoint_connector.resume_start, "checkpoint_path")
    return bool(trainer.strategy.restore_checkpoint_after_setup)


def how_often_saved(trainer: Any) -> str | None:
    for saver in trainer.checkpoint_callbacks:
        if not getattr(saver, "save_weights_only", True) and (saver.save_top_k or saver.save_last):
            if steps := getattr(saver, "_every_n_train_steps", 0):
                return f"every {steps} steps"
            interval = getattr(saver, "_train_time_interval", None)
            return f"every {interval}" if interval else "at most once in an epoch or a validation"
    return None


def keep_checkpoint_folders(trainer: Any, found: Found) -> None:
    """In a new `version_N` folder, a ModelCheckpoint would forget which model is the best."""
    folders = torch.load(found.path / _FOLDERS)
    for saver, folder in zip(trainer.checkpoint_callbacks, folders, strict=False):
        if folder and getattr(saver, "dirpath", "") is None:
            saver.dirpath = folder


class AfterUpdate:
    """It has to be the first callback. Like those below, it is mixed into either package's."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._keeper.after_update(trainer.global_step)


class _KeepProgress(Generic[_K]):
    def __init__(self, trainer: Any, keeper: _K, runtime: Runtime) -> None:
        self._trainer, self._keeper, self._runtime = trainer, keeper, runtime
        if keeper.found and trainer.ckpt_path != str(keeper.found.path / FILE):
            keeper.found = None
        self._found = keeper.found
        self._followed: dict[int, FollowedLoader] = {}
        """By the loader's place among the training loaders."""
        self._has_begun = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around the stage of `fit` that trains, when the checkpoint has been loaded."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        if self._found and self._found.state.loaders:  # Lightning's own resuming can't, ours can.
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
        with ExitStack() as stack:
            stack.enter_context(following(self._choose))
            stack.enter_context(overridden(loop, "advance", self._advance))
            stack.enter_context(overridden(loop, "on_advance_end", self._end_step))
            stack.enter_context(self._keeper.guarding(trainer.lightning_module, self))
            yield

    def _advance(self, advance: Callable[[Any], None], data_fetcher: Any) -> None:
        is_first, self._has_begun = not self._has_begun, True
        if is_first:
            self._warn_of_loaders()
        if is_first and self._found:
            self._go_on(self._found)
        else:
            advance(data_fetcher)

    def _end_step(self, on_advance_end: Callable[[Any], None], data_fetcher: Any) -> None:
        self._after_batch()
        on_advance_end(data_fetcher)

    def _after_batch(self) -> None:
        self._keeper.after_step(self._trainer.global_step)

    def _go_on(self, found: Found) -> None:
        """In place of the batch that is done already. From here on, this is no resumed run."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        loop.on_iteration_done()
        loop.epoch_loop.on_iteration_done()
        loop.epoch_loop.val_loop.on_iteration_done()
        metrics, epoch_means = torch.load(found.path / _METRICS)
        trainer._logger_connector._callback_metrics.update(metrics | epoch_means)
        readers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
        monitored = {getattr(each, "monitor", None) for each in readers}
        for name in sorted(monitored & epoch_means.keys()) if trainer.is_global_zero else ():
            log.warning("this epoch's %r is monitored, and now lacks some batches or ranks", name)
        self._keeper.restore(trainer.strategy.model)

    # What the keeper asks for.

    def follows(self, loader: Any) -> bool:
        return self._place_of(loader) is not None

    def positions(self) -> list[Any]:
        ahead = len(getattr(self._trainer.fit_loop._data_fetcher, "batches", ()))
        return [(n, each.position(each.fetched - ahead)) for n, each in self._followed.items()]

    def _own_files(self) -> dict[str, bytes]:
        folders = (getattr(each, "dirpath", None) for each in self._trainer.checkpoint_callbacks)
        names = [each and str(each) for each in folders]
        return {_FOLDERS: _saved(names), _METRICS: _saved(self._metrics())}

    def _metrics(self) -> list[dict[str, torch.Tensor]]:
        """The latest, and this epoch's means: with no batch left, it would log none to monitor."""
        latest = dict(self._trainer._logger_connector._callback_metrics)
        means: dict[str, Any] = {}
        for result in list(self._trainer.fit_loop.epoch_loop._results.values()):
            is_mean = result.is_tensor and result.meta.on_epoch and result.meta.is_mean_reduction
            if is_mean and result.cumulated_batch_size:
                mean = result.value / result.cumulated_batch_size
                means |= {result.meta.name: mean, result.meta.forked_name(False): mean}
        return [
            {name: value.cpu() for name, value in each.items() if torch.is_tensor(value)}
            for each in (latest, means)
        ]

    # The loaders.

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _place_of(self, loader: Any) -> int | None:
        """Lightning itself restores a loader that has a state of its own."""
        if not is_stock(loader) or hasattr(loader, "state_dict"):
            return None
        return next((n for n, each in enumerate(self._loaders()) if each is loader), None)

    def _choose(self, loader: Any) -> Callable[[Any], Iterator[Any]] | None:
        if (place := self._place_of(loader)) is None:
            return None
        if place not in self._followed:
            self._followed[place] = FollowedLoader(self._runtime)
            if (
                (found := self._found)
                and found.is_same_world
                and place in dict(found.state.loaders)
            ):
                self._followed[place].resume_at(dict(found.state.loaders)[place])
        return None if self._followed[place].is_opening else self._followed[place].open

    def _warn_of_loaders(self) -> None:
        for loader in self._loaders() if self._trainer.is_global_zero else ():
            if not (self.follows(loader) or hasattr(loader, "state_dict")):
                log.warning(
                    "--keep-progress cannot follow a %s, so after a restart the epoch's batches "
                    "begin again; use a DataLoader, or give it state_dict() and load_state_dict()",
                    type(loader).__name__,
                )


class KeepReplica(_KeepProgress[Keeper]):
    """It has to come after every callback that makes a collective before the update."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._sparing_this_process(), super().installed():
            yield

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._keeper.before_update()

    def note(self) -> Callable[[Path], None]:
        trainer, plugin = self._trainer, self._trainer.precision_plugin
        fit_loop, optimizers = (
            trainer.fit_loop.state_dict(),
            list(map(note_optimizer, trainer.optimizers)),
        )
        schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        as_it_was = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "lr_schedulers": copy.deepcopy(schedulers),
            **({type(plugin).__qualname__: scaler} if (scaler := plugin.state_dict()) else {}),
        }
        # A ModelCheckpoint's state is of the files that there are, so its latest is the right one.
        others = (each for each in trainer.callbacks if each not in trainer.checkpoint_callbacks)
        callbacks = {each.state_key: dict(state) for each in others if (state := each.state_dict())}

        def write(folder: Path) -> None:
            # If the fault came among the callbacks, the batch has yet to be counted as complete.
            for counts in map(fit_loop["epoch_loop.batch_progress"].get, ("total", "current")):
                counts["completed"] = counts["processed"]
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False) | as_it_was
            checkpoint["optimizer_states"] = [state_dict() for state_dict in optimizers]
            checkpoint["loops"]["fit_loop"] = fit_loop
            checkpoint["callbacks"] |= callbacks
            torch.save(checkpoint, folder / FILE)
            _write_files(self._own_files(), folder)

        return write

    @contextmanager
    def _sparing_this_process(self) -> Iterator[None]:
        """Lightning's launcher kills all ranks within 5 s of a death, so keep the state first."""
        is_standalone = type(self._trainer.fit_loop).__module__.startswith("pytorch_lightning")
        package = "lightning_fabric" if is_standalone else "lightning.fabric"
        module = sys.modules.get(f"{package}.strategies.launchers.subprocess_script")
        observer: Any = getattr(module, "_ChildProcessObserver", None)
        if (kill_all := getattr(observer, "_terminate_all", None)) is None:
            yield
            return

        def keep_and_kill_all(thread: Any) -> None:
            self._keeper.keep()
            kill_all(thread)

        with patched(observer, "_terminate_all", keep_and_kill_all):
            yield


class KeepShards(_KeepProgress[SnapshotKeeper]):
    @contextmanager
    def installed(self) -> Iterator[None]:
        self._waits: list[Callable[[], None]] = []
        with ExitStack() as stack:
            stack.enter_context(overridden(self._trainer.strategy, "save_checkpoint", self._save))
            for each in self._trainer.callbacks:
                if isinstance(each, LightningHooks):
                    stack.enter_context(overridden(each, "_await_restart", self._wait_later))
            stack.enter_context(super().installed())
            yield

    def _save(self, save: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        if "optimizer_states" in checkpoint:
            self._keeper.note_save(self._trainer.global_step)
        save(checkpoint, *args, **kwargs)

    def _wait_later(self, _: object, wait: Callable[[], None]) -> None:
        self._waits.append(wait)

    def _after_batch(self) -> None:
        super()._after_batch()
        while self._waits:
            self._keeper.await_snapshot()
            self._waits.pop()()

    def optimizers(self) -> list[Any]:
        return list(self._trainer.optimizers)

    def note_small_state(self) -> Callable[[Path], None]:
        trainer, strategy = self._trainer, self._trainer.strategy
        # Our own callback would take this for a save, and the strategy would gather the shards.
        theirs = [each for each in trainer.callbacks if not isinstance(each, LightningHooks)]
        with (
            patched(trainer, "callbacks", theirs),
            overridden(
                strategy, "lightning_module_state_dict", lambda _: strategy.model.state_dict()
            ),
            overridden(strategy, "optimizer_state", lambda _, optimizer: optimizer.state_dict()),
        ):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        for name in ("state_dict", "optimizer_states"):
            checkpoint.pop(name, None)
        return partial(_write_files, self._own_files() | {FILE: _saved(checkpoint)})


def offer_snapshot(trainer: Any, keeper: SnapshotKeeper) -> None:
    """Has this `fit` load the newest snapshot, unless the checkpoint that it would load is later.

    Its strategy loads only once the model is sharded and the optimizers exist.
    """
    connector, strategy = trainer._checkpoint_connector, trainer.strategy
    original = connector.resume_start

    def resume_start(theirs: Any = None, *args: Any, **kwargs: Any) -> None:
        vars(connector).pop("resume_start", None)
        step = _step_of(theirs, kwargs.get("weights_only")) if trainer.is_global_zero else 0
        keeper.compare_with(strategy.broadcast(step))
        while keeper.found:
            with suppress(SnapshotLost):
                keeper.load(trainer.lightning_module, trainer.optimizers)
                break
        keeper.report_start()
        if keeper.found:
            with overridden(strategy, "load_checkpoint", _load_small_state):
                original(str(keeper.found.path / FILE))
        else:
            original(theirs, *args, **kwargs)

    connector.resume_start = resume_start


def _step_of(checkpoint: Any, weights_only: bool | None) -> int:
    """0 if there is none. What can't be read is left for Lightning to complain of."""
    with suppress(Exception):
        file = path / "meta.pt" if (path := Path(checkpoint)).is_dir() else path
        return int(torch.load(file, "cpu", mmap=True, weights_only=weights_only)["global_step"])
    return 0


def _load_small_state(_: object, path: str, **__: Any) -> Any:
    return torch.load(path, "cpu", weights_only=False)


def _saved(contents: object) -> bytes:
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).write_bytes(data)
