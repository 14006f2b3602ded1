"""--keep-progress for the Trainer of Transformers, and so for TRL's.

A step ends before the trainer logs, evaluates and saves for it. So a start that goes on from there
does those first, as the trainer would have.
"""

import copy
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import transformers.trainer
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from nvres.log import log
from nvres.rank.runtime import Runtime
from nvres.torch_private.fallback import expect, expect_attributes, nothing, overridden, patched
from nvres.training.keeping.batches import FollowedLoader, following
from nvres.training.keeping.keeper import BaseKeeper, Found, Keeper, is_sharded
from nvres.training.keeping.sharded import SnapshotKeeper
from nvres.training.keeping.small_state import note_optimizer
from nvres.training.position.loaders import is_stock
from nvres.training.snapshots.reader import SnapshotLost

_OURS, _SCHEDULER = "nvres-trainer-state.pt", "scheduler.pt"
_K = TypeVar("_K", bound=BaseKeeper)


def check() -> None:
    """Raises unless this release of Transformers has the private parts that are used here."""
    after_step = ("self", "tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval")
    expect(Trainer._maybe_log_save_evaluate, *after_step, "start_time")
    expect_attributes(transformers.trainer, "skip_first_batches", "Trainer._load_from_checkpoint")
    expect_attributes(TrainerCallback, "on_pre_optimizer_step")


def why_no_replica(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.is_fsdp_enabled:
        return "FSDP"
    return "the model is sharded" if is_sharded(trainer.model) else None


def suits_snapshots(trainer: Any) -> bool:
    """Whether its shards are DTensors. Raises as `check` does."""
    if trainer.is_deepspeed_enabled or trainer.args.auto_find_batch_size:
        return False  # The second may begin again from an earlier step, with other batches.
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2:
        return False
    expect(Trainer._inner_training_loop, "self", "batch_size", "args", "resume_from_checkpoint")
    expect(Trainer._load_optimizer_and_scheduler, "self", "checkpoint")
    return True


def how_often_saved(args: Any) -> str | None:
    if args.save_only_model or args.save_strategy == "no":
        return None
    if args.save_strategy == "steps":
        is_share = args.save_steps < 1
        return (
            f"every {args.save_steps:.0%} of the run"
            if is_share
            else f"every {args.save_steps} steps"
        )
    return "after each epoch" if args.save_strategy == "epoch" else "at each best evaluation"


class AfterUpdate(TrainerCallback):
    """It has to come right after the callback that decides on evaluations and saves."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.after_update(state.global_step)


class _KeepProgress(TrainerCallback, Generic[_K]):
    """It has to be the last callback, so that a step has ended when its turn comes."""

    def __init__(self, trainer: Any, keeper: _K, runtime: Runtime, ignore_keys: Any) -> None:
        self._trainer, self._keeper, self._runtime = trainer, keeper, runtime
        self._ignore_keys = ignore_keys
        self._found = keeper.found
        self._stack, self._until_first_epoch = ExitStack(), ExitStack()
        self._loader: Any = None
        """The DataLoader inside accelerate's, if it can be followed."""
        self._followed = FollowedLoader(runtime)
        self._fetches_for_each = 1
        self._skipped = self._taken = 0
        """The batches that the trainer's own resuming left out of this epoch, and those since."""
        self._goes_on_in_epoch = self._has_begun = False

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Around the trainer's loop, which is given the path of what the keeper has found."""
        found, trainer, module = self._found, self._trainer, transformers.trainer
        with self._stack as stack:
            skip = functools.partial(self._skip, module.skip_first_batches)
            stack.enter_context(patched(module, "skip_first_batches", skip))
            stack.enter_context(following(self._choose))
            if found:
                once = stack.enter_context(self._until_first_epoch)
                once.enter_context(patched(trainer.args, "eval_on_start", False))
                once.enter_context(patched(trainer.args, "ignore_data_skip", False))
            yield

    # The trainer's events.

    def on_train_begin(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        outer = details["train_dataloader"]
        if type(outer).__name__ == "DataLoaderDispatcher" and not outer.split_batches:
            self._fetches_for_each = args.world_size  # Rank 0 fetches for all.
        self._followed = FollowedLoader(self._runtime, self._fetches_for_each)
        self._follow(outer)
        if self._loader is None and state.is_world_process_zero:
            log.warning(
                "--keep-progress cannot follow a %s, so after a restart random numbers and "
                "batches may differ from an undisturbed run's",
                type(getattr(outer, "base_dataloader", outer)).__name__,
            )
        if not self._has_begun:  # `auto_find_batch_size` may begin several times.
            self._stack.enter_context(self._keeper.guarding(self._trainer.model, self))
        self._has_begun = True
        if self._found:
            self._go_on(self._found, outer)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        self._until_first_epoch.close()
        self._follow(details["train_dataloader"])
        self._skipped = self._taken = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._taken += 1

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._taken += 1  # A further batch of this step is next.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._keeper.after_step(state.global_step)

    # What the keeper asks for.

    def follows(self, loader: Any) -> bool:
        return loader is self._loader

    def positions(self) -> list[Any]:
        position = self._followed.position(self._taken * self._fetches_for_each)
        return [] if self._loader is None else [position, self._skipped, self._taken]

    def note_small_state(self) -> Callable[[Path], None]:
        trainer = self._trainer
        state, logged = copy.copy(trainer.state), len(trainer.state.log_history)
        state.total_flos += trainer.current_flos * trainer.args.world_size
        scaler = trainer.accelerator.scaler
        files = {
            _SCHEDULER: copy.deepcopy(trainer.lr_scheduler.state_dict()),
            **({"scaler.pt": scaler.state_dict()} if scaler else {}),
            _OURS: {
                "control": dataclasses.asdict(trainer.control),
                "callbacks": [copy.deepcopy(each.state()) for each in self._stateful_callbacks()],
            },
        }
        return functools.partial(_write_small_state, state, logged, files)

    # Going on.

    def _go_on(self, found: Found, outer: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        ours = torch.load(found.path / _OURS, weights_only=False)
        for callback, saved in zip(self._stateful_callbacks(), ours["callbacks"], strict=False):
            vars(callback).update(saved.get("attributes", {}))
        vars(trainer.control).update(ours["control"], should_log=False)
        has_ended_epoch = float(state.epoch).is_integer()
        if found.is_same_world and found.state.loaders and self._loader is not None:
            self._goes_on_in_epoch = not has_ended_epoch
            if has_ended_epoch:
                self._read_out(found, outer, int(state.epoch) - 1)
        self._keeper.restore(trainer.model_wrapped)
        if state.is_world_process_zero and _has_unsaved_state(trainer.args):
            log.warning(
                "TRL saves neither completions that serve several steps nor a reference model "
                "that it updates, so the weights may now differ from an undisturbed run's"
            )
        self._log_save_evaluate()
        if has_ended_epoch:
            trainer.control = trainer.callback_handler.on_epoch_end(
                trainer.args, state, trainer.control
            )
            self._log_save_evaluate()

    def _log_save_evaluate(self) -> None:
        trainer = self._trainer
        loss, epoch = torch.zeros((), device=trainer.args.device), int(trainer.state.epoch)
        model = trainer.model_wrapped
        trainer._maybe_log_save_evaluate(
            loss, None, model, None, epoch, self._ignore_keys, time.time()
        )

    def _read_out(self, found: Found, outer: Any, epoch: int) -> None:
        """Persistent workers carry their random state on from the epoch that has ended."""
        position, skipped, _ = found.state.loaders
        if not skipped and self._loader.persistent_workers:
            outer.set_epoch(epoch)
            self._followed.resume_at(position)
            next(iter(self._loader), None)

    def _skip(self, skip_first_batches: Callable[..., Any], outer: Any, count: int) -> Any:
        """The trainer calls this in the first epoch, to leave out the batches that are done."""
        if self._found and self._trainer.control.should_training_stop:
            return []  # The kept step was the last, and the trainer would take one more.
        if self._found and self._goes_on_in_epoch:
            position, self._skipped, self._taken = self._found.state.loaders
            if self._skipped + self._taken != count:
                log.warning("the trainer miscounts this epoch's batches, and may end it elsewhere")
            self._followed.resume_at(position)
            return (
                self._follow(skip_first_batches(outer, self._skipped)) if self._skipped else outer
            )
        # A stream is skipped by reading it, and so those batches count as taken.
        is_stream = isinstance(getattr(outer, "dataset", None), IterableDataset)
        self._skipped, self._taken = (0, count) if is_stream else (count, 0)
        return self._follow(skip_first_batches(outer, count))

    def _follow(self, outer: Any) -> Any:
        inner = getattr(outer, "base_dataloader", None)
        self._loader = inner if is_stock(inner) else None
        return outer

    def _choose(self, loader: Any) -> Callable[[Any], Iterator[Any]] | None:
        if not self.follows(loader) or self._followed.is_opening:
            return None
        # Training was to stop with the last epoch, but the trainer asks only after a step.
        return (
            (lambda _: iter(()))
            if self._trainer.control.should_training_stop
            else self._followed.open
        )

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]


class KeepReplica(_KeepProgress[Keeper]):
    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around `train`, which is given the path of what the keeper has found."""
        trainer = self._trainer
        with self._following():
            if self._found:
                # A subclass may load a layout of its own, which is not what was written.
                trainer._load_from_checkpoint = Trainer._load_from_checkpoint.__get__(trainer)
                self._until_first_epoch.callback(delattr, trainer, "_load_from_checkpoint")
            yield

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._keeper.before_update()

    def note(self) -> Callable[[Path], None]:
        trainer = self._trainer
        write_small_state, optimizer = self.note_small_state(), note_optimizer(trainer.optimizer)

        def write(folder: Path) -> None:
            _write_model(trainer.accelerator.unwrap_model(trainer.model), folder)
            torch.save(optimizer(), folder / "optimizer.pt")
            write_small_state(folder)

        return write


class KeepShards(_KeepProgress[SnapshotKeeper]):
    @contextmanager
    def installed(self) -> Iterator[None]:
        """Around `train`, which keeps the checkpoint that it would load without a snapshot."""
        with overridden(self._trainer, "_inner_training_loop", self._train):
            yield

    def _train(self, loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer reads its step before it shards the model, and only then can a snapshot load.

        If that fails the loop begins again, as it does for `auto_find_batch_size`.
        """
        trainer, once = self._trainer, self._until_first_epoch
        while found := self._keeper.found:
            self._found = found
            with suppress(SnapshotLost), self._following():
                once.enter_context(overridden(trainer, "_load_from_checkpoint", nothing))
                once.enter_context(overridden(trainer, "_load_optimizer_and_scheduler", self._load))
                return loop(*args, **kwargs | {"resume_from_checkpoint": str(found.path)})
        self._found = None
        self._keeper.report_start()
        with self._following():
            return loop(*args, **kwargs)

    def _load(self, _: object, checkpoint: str) -> None:
        self._keeper.load(self._trainer.model, self.optimizers())
        scheduler = torch.load(Path(checkpoint, _SCHEDULER), weights_only=False)
        self._trainer.lr_scheduler.load_state_dict(scheduler)
        self._keeper.report_start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self.on_save(args, state, control)
        super().on_step_end(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.save_only_model:
            self._keeper.note_save(state.global_step)

    def optimizers(self) -> list[Any]:
        return [self._trainer.optimizer]


def _write_small_state(state: Any, logged: int, files: dict[str, Any], folder: Path) -> None:
    for name, contents in files.items():
        torch.save(contents, folder / name)
    state.log_history = state.log_history[:logged]
    state.save_to_json(str(folder / "trainer_state.json"))


def _has_unsaved_state(args: Any) -> bool:
    uses = getattr(args, "num_iterations", 1) * (getattr(args, "steps_per_generation", 0) or 0)
    return uses > args.gradient_accumulation_steps or getattr(args, "sync_ref_model", False)


def _write_model(model: Any, folder: Path) -> None:
    """Transformers' own `save_pretrained` writes nothing except on rank 0."""
    if type(model).__module__.startswith("peft."):
        model.save_pretrained(folder)
    else:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
