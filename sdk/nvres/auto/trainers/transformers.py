"""Gives the Trainer of Transformers nvres's callback while it trains, and a checkpoint to load."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from nvres.auto.trainers.common import around, ending_steps, is_in_all_ranks, time_as
from nvres.rank.runtime import get_runtime
from nvres.torch_private.fallback import Feature, expect
from nvres.training.keeping import transformers as keeping
from nvres.training.keeping.keeper import Keeper, say_what_a_fault_costs
from nvres.training.keeping.sharded import NoSnapshots, SnapshotKeeper
from nvres.training.peers import Peers
from nvres.training.trainers.adapter import Origin, figures_of_findings, is_finite
from nvres.wire.sections import EVALUATION

RECOGNISING = Feature(
    "recognising the Trainer", of="transformers", instead="Its steps are timed as any loop's"
)
KEEPING = Feature(
    "--keep-progress", of="transformers", instead="A fault costs the steps since a checkpoint"
)


@RECOGNISING.guard()
def hook(module: str, *, keep_progress: bool) -> None:
    expect(Trainer.train, "self", "resume_from_checkpoint", "trial", "ignore_keys_for_eval")
    time_as(EVALUATION, "work", Trainer, "evaluation_loop")
    time_as("checkpoint", "wait", Trainer, "_save_checkpoint", "save_model")

    @around(Trainer, "train")
    def train(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(method).bind(*args, **kwargs)
        with ExitStack() as stack:
            with RECOGNISING.guard():
                _prepare(call.arguments, stack, keep_progress=keep_progress)
            return method(*call.args, **call.kwargs)


def _prepare(given: dict[str, Any], stack: ExitStack, *, keep_progress: bool) -> None:
    """`given` has the arguments of `train`, and may be changed."""
    # It imports the Trainer, and so may be what this module is being imported for.
    from nvres.training.transformers import Callback

    trainer, runtime = given["self"], get_runtime()
    is_in_all = is_in_all_ranks(trainer.args.world_size, keep_progress=keep_progress)
    stack.enter_context(ending_steps("Transformers"))
    saves = _LastSave(trainer, follows_all=keep_progress)
    # It comes before the callback that waits for an operator's restart.
    stack.enter_context(_added(trainer, saves, place=1))
    if not any(isinstance(each, Callback) for each in trainer.callback_handler.callbacks):
        stack.enter_context(_added(trainer, _FindingsInLogs(), place=1))
        callback = Callback(trainer)
        callback._origin = Origin.ALL_RANKS if is_in_all else Origin.SOME_RANKS
        stack.enter_context(_added(trainer, callback))
    if not is_in_all or given.get("trial") is not None:
        return
    peers = Peers(runtime.interrupt, device=trainer.args.device)
    step = saves.offer(given, peers)
    if not keep_progress:
        return
    with KEEPING.guard():
        keeping.check()
        if why := keeping.why_no_replica(trainer):
            _keep_shards(given, stack, step, why)
            return
        keeper = Keeper.for_training(trainer.args.output_dir, trainer.model, peers, runtime)
        if keeper is None:
            return
        if keeper.found and keeper.found.step >= step:
            given["resume_from_checkpoint"] = str(keeper.found.path)
        else:
            keeper.found = None
        kept = keeping.KeepReplica(trainer, keeper, runtime, given.get("ignore_keys_for_eval"))
        stack.enter_context(_added(trainer, keeping.AfterUpdate(keeper), place=1))
        stack.enter_context(_added(trainer, kept))
        stack.enter_context(kept.installed())


def _keep_shards(given: dict[str, Any], stack: ExitStack, saved: int, why: str) -> None:
    trainer, runtime, problem = given["self"], get_runtime(), ""
    if keeping.suits_snapshots(trainer):
        try:
            keeper = SnapshotKeeper(trainer.args.output_dir, trainer.model, runtime)
        except NoSnapshots as error:
            problem = str(error)
        else:
            keeper.compare_with(saved)
            kept = keeping.KeepShards(trainer, keeper, runtime, given.get("ignore_keys_for_eval"))
            stack.enter_context(_added(trainer, kept))
            stack.enter_context(kept.installed())
            return
    if trainer.args.process_index == 0:
        say_what_a_fault_costs(why, keeping.how_often_saved(trainer.args), problem)


@contextmanager
def _added(trainer: Any, callback: TrainerCallback, place: int | None = None) -> Iterator[None]:
    """Last, unless a place is given. Place 0 is that of the trainer's DefaultFlowCallback."""
    callbacks = trainer.callback_handler.callbacks
    callbacks.insert(len(callbacks) if place is None else place, callback)
    try:
        yield
    finally:
        with suppress(ValueError):
            trainer.callback_handler.callbacks.remove(callback)


class _FindingsInLogs(TrainerCallback):
    """Adds to the trainer's own rows, since a script may expect a loss in each of them."""

    def on_log(self, args: Any, state: Any, control: Any, **details: Any) -> None:
        if "loss" in (logs := details.get("logs") or {}) and get_runtime().findings:
            for row in (logs, *state.log_history[-1:]):
                row.update(figures_of_findings(get_runtime()))


class _LastSave(TrainerCallback):
    """Has a restart go on from the trainer's own checkpoint, if that was saved to that end.

    An operator's was, and with --keep-progress all are. A restart runs the script from its top, so
    only its first `train` is sure to be the same one.
    """

    _trained_in: ClassVar[int | None] = None

    def __init__(self, trainer: Any, *, follows_all: bool) -> None:
        self._trainer, self._follows_all, self._runtime = trainer, follows_all, get_runtime()
        self._is_first = _LastSave._trained_in != self._runtime.generation
        _LastSave._trained_in = self._runtime.generation

    def offer(self, given: dict[str, Any], peers: Peers) -> int:
        """Leaves the script's own choice if that is as far on. Returns the step to be loaded."""
        theirs = given.get("resume_from_checkpoint")
        if theirs is True:
            with suppress(OSError):
                theirs = get_last_checkpoint(self._trainer.args.output_dir)
        ours = peers.broadcast(self._runtime.reports.last_checkpoint if self._is_first else "")
        # A rank that can't read it has step 0, and so the least counts.
        their_step, our_step = (-n for n in peers.maximum(-_step_of(theirs), -_step_of(ours)))
        if our_step > their_step:
            given["resume_from_checkpoint"] = ours
        return max(our_step, their_step)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_wanted = self._follows_all or self._runtime.save_wanted
        if is_wanted and self._is_first and state.is_world_process_zero:
            is_usable = not args.save_only_model and is_finite(self._trainer.model)
            path = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
            if is_usable:
                self._runtime.reports.checkpoint(str(path))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_first and state.is_world_process_zero:
            self._runtime.reports.checkpoint("")


def _step_of(checkpoint: Any) -> int:
    """0 if there is none, or it is not whole."""
    with suppress(OSError, ValueError, LookupError):
        if checkpoint:
            return int(
                json.loads(Path(checkpoint, "trainer_state.json").read_bytes())["global_step"]
            )
    return 0
