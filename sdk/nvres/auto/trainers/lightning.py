"""Gives Lightning's Trainer nvres's callback while it fits, and a checkpoint to load.

Lightning creates the process group inside `fit`, so these hooks are on what comes after that.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nvres.auto.trainers.common import around, ending_steps, is_in_all_ranks, time_as
from nvres.rank.runtime import get_runtime
from nvres.torch_private.fallback import Feature, expect
from nvres.training.keeping import lightning as keeping
from nvres.training.keeping.keeper import Keeper, say_what_a_fault_costs
from nvres.training.keeping.sharded import NoSnapshots, SnapshotKeeper
from nvres.training.peers import Peers
from nvres.training.trainers.adapter import Origin
from nvres.training.trainers.lightning import LightningHooks, offer_checkpoint, report_sigterm
from nvres.wire.sections import EVALUATION

RECOGNISING = Feature(
    "recognising the Trainer", of="lightning", instead="Its steps are timed as any loop's"
)
KEEPING = Feature(
    "--keep-progress", of="lightning", instead="A fault costs the steps since a checkpoint"
)


@RECOGNISING.guard()
def hook(module: str, *, keep_progress: bool) -> None:
    package: Any = sys.modules[module]
    expect(package.trainer.call._call_setup_hook, "trainer")
    expect(package.Trainer._run_stage, "self")
    time_as(EVALUATION, "work", package.loops._EvaluationLoop, "run")
    time_as("checkpoint", "wait", package.Trainer, "save_checkpoint")
    fits: dict[int, _Fit] = {}

    @around(package.trainer.call, "_call_setup_hook")
    def set_up(method: Callable[[Any], None], trainer: Any) -> None:
        if trainer.state.fn == "fit":
            with RECOGNISING.guard():
                fits[id(trainer)] = _Fit(trainer, package.Callback, keep_progress=keep_progress)
        method(trainer)

    @around(package.Trainer, "_run_stage")
    def run_stage(method: Callable[[Any], Any], trainer: Any) -> Any:
        if (fit := fits.pop(id(trainer), None)) is None:
            return method(trainer)
        with fit.training():
            return method(trainer)


class _Fit:
    """Made before Lightning loads a checkpoint."""

    def __init__(self, trainer: Any, base: type, *, keep_progress: bool) -> None:
        self._trainer, self._base, self._runtime = trainer, base, get_runtime()
        self._stack = ExitStack()
        self._keeper: Keeper | SnapshotKeeper | None = None
        is_in_all = is_in_all_ranks(trainer.world_size, keep_progress=keep_progress)
        if not any(isinstance(each, LightningHooks) for each in trainer.callbacks):
            callback = self._add(LightningHooks)
            callback._origin = Origin.ALL_RANKS if is_in_all else Origin.SOME_RANKS
            callback._follows_saves = keep_progress
        if keep_progress and is_in_all:
            with KEEPING.guard():
                keeping.check(trainer)
                suits_snapshots = keeping.suits_snapshots(trainer)
                self._keeper = self._for_shards() if suits_snapshots else self._for_replica()
                if self._keeper and self._keeper.found:
                    keeping.keep_checkpoint_folders(trainer, self._keeper.found)

    def _for_replica(self) -> Keeper | None:
        trainer = self._trainer
        peers = Peers(self._runtime.interrupt, device=trainer.strategy.root_device)
        output, model = str(trainer.default_root_dir), trainer.lightning_module
        keeper = Keeper.for_training(output, model, peers, self._runtime)
        if keeper and keeper.found:
            offer_checkpoint(trainer, str(keeper.found.path / keeping.FILE))
        return keeper

    def _for_shards(self) -> SnapshotKeeper | None:
        trainer = self._trainer
        output, model = str(trainer.default_root_dir), trainer.lightning_module
        try:
            keeper = SnapshotKeeper(output, model, self._runtime)
        except NoSnapshots as error:
            if trainer.is_global_zero:
                why, saves = type(trainer.strategy).__name__, keeping.how_often_saved(trainer)
                say_what_a_fault_costs(why, saves, str(error))
            return None
        keeping.offer_snapshot(trainer, keeper)
        return keeper

    @contextmanager
    def training(self) -> Iterator[None]:
        trainer = self._trainer
        with self._stack as stack:
            # Under ddp_spawn, no callback hears of an exception.
            stack.push(lambda kind, error, trace: report_sigterm(trainer, error))
            stack.enter_context(ending_steps("Lightning"))
            if isinstance(self._keeper, SnapshotKeeper):
                kept = self._add(keeping.KeepShards, trainer, self._keeper, self._runtime)
                stack.enter_context(kept.installed())
            elif self._keeper and (why := keeping.why_no_replica(trainer)):
                if trainer.is_global_zero:
                    say_what_a_fault_costs(why, keeping.how_often_saved(trainer))
            elif self._keeper:
                self._add(keeping.AfterUpdate, self._keeper, is_first=True)
                kept = self._add(keeping.KeepReplica, trainer, self._keeper, self._runtime)
                stack.enter_context(kept.installed())
            yield

    def _add(self, hooks: type, *arguments: Any, is_first: bool = False) -> Any:
        """Unless it is first, it goes before the checkpoint callbacks."""
        trainer, callback = self._trainer, _callback_class(hooks, self._base)(*arguments)
        place = 0 if is_first else len(trainer.callbacks) - len(trainer.checkpoint_callbacks)
        trainer.callbacks.insert(place, callback)
        self._stack.callback(trainer.callbacks.remove, callback)
        return callback


@functools.cache
def _callback_class(hooks: type, base: type) -> type:
    return type(f"nvres.{hooks.__name__}", (hooks, base), {})
