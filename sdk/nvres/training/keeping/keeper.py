"""Decides when a trainer's state is whole, and has it written when the job is about to end.

Parameters and optimizer change only between `before_update` and `after_step`. At any other time
each replica holds the state of the last step, so nothing large is ever copied ahead of a fault.
The writing makes no collective, and may run on a thread while the training thread is stuck in one.
"""

import secrets
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from nvres import api, device
from nvres.generators import Generators, as_tensor
from nvres.log import log, warn_once
from nvres.rank import faults
from nvres.rank.runtime import Runtime
from nvres.rank.timing.watcher import SafeHook
from nvres.torch_private import training_calls as calls
from nvres.training.keeping.folder import NAME, Kept, ProgressFolder, RankState
from nvres.training.keeping.signals import KeepOnSigterm, handlers_put_off
from nvres.training.keeping.trainings import SAME_OUTPUT, trainings_of
from nvres.training.peers import Peers
from nvres.training.position.loaders import OtherLoaders
from nvres.training.recovery import warn_of_rounding
from nvres.training.state.fingerprint import Fingerprint, bytes_of
from nvres.training.state.values import is_dtensor, size_in_bytes
from nvres.training.trainers.adapter import SaveWatch, is_finite
from nvres.wire import limits
from nvres.wire.restarts import Order, ProgressKept
from nvres.wire.text import clip

_MOST_BUFFER_BYTES = 1024 * 1024
_SECONDS_FOR_UPDATE = 20.0


class KeptTrainer(Protocol):
    def positions(self) -> list[Any]:
        """This rank's place in the data."""

    def note(self) -> Callable[[Path], None]:
        """Copies the small state that all ranks share. Returns what writes the checkpoint."""

    def follows(self, loader: Any) -> bool: ...


class Found(NamedTuple):
    """A checkpoint that an earlier generation of this run has kept."""

    path: Path
    step: int
    state: RankState
    """This rank's own, or else that of the rank that wrote it."""
    is_same_world: bool


class _StepEnd(NamedTuple):
    step: int
    own: RankState
    write: Callable[[Path], None]
    weights: Fingerprint
    event: Any
    """On a GPU, it has passed once the step's update has."""


class _WeightsChanged(Exception):
    pass


class BaseKeeper(ABC):
    """Serves one call of `train` or `fit`. Every rank makes one at the same point."""

    def __init__(self, peers: Peers, runtime: Runtime) -> None:
        self._peers, self._runtime, self._generators = peers, runtime, Generators()
        self.found: Found | None = None

    def restore(self, wrapped: torch.nn.Module) -> None:
        """Every rank calls this once the trainer has loaded `found`, before it does anything."""
        assert self.found
        if not self.found.is_same_world:
            self._warn(
                "the number of ranks has changed, so batches and random numbers differ after step "
                f"{self.found.step}"
            )
        self._generators.restore(self.found.state.random)

    @abstractmethod
    def guarding(self, model: torch.nn.Module, trainer: Any) -> AbstractContextManager[None]: ...

    @abstractmethod
    def after_step(self, step: int) -> None: ...

    def _warn(self, text: str) -> None:
        if self._peers.rank == 0:
            log.warning("%s", text)


class Keeper(BaseKeeper):
    """For replicas, each of which can write the whole checkpoint."""

    _latest_folder: ClassVar[ProgressFolder | None] = None

    @classmethod
    def for_training(
        cls, output: str, model: torch.nn.Module, peers: Peers, runtime: Runtime
    ) -> "Keeper | None":
        """The files go under `output`, unless an earlier generation of the run had another."""
        base = Path() if "://" in output else Path(output)
        root = runtime.reports.progress_folder or str(base.absolute() / NAME / secrets.token_hex(4))
        path = trainings_of(runtime.generation).folder_for_next(Path(root), output, model)
        path, generation = peers.broadcast((path, runtime.generation))
        earlier, cls._latest_folder = cls._latest_folder, None
        if peers.rank == 0:
            runtime.reports.note_progress_folder(root)
            if earlier and earlier.generation == generation:
                earlier.remove()  # The script has caught that training's error, and gone on.
        if path is None:
            if peers.rank == 0:
                warn_once("trainings", f"--keep-progress is off for this training: {SAME_OUTPUT}")
            return None
        cls._latest_folder = ProgressFolder(path, generation, peers.rank)
        return cls(cls._latest_folder, peers, runtime)

    def __init__(self, folder: ProgressFolder, peers: Peers, runtime: Runtime) -> None:
        super().__init__(peers, runtime)
        self._folder = folder
        self._last: _StepEnd | None = None
        self._early: RankState | None = None
        self._updated: tuple[int, Any] | None = None
        """The step that has had its update and has not ended, with the event after that update."""
        self._steps_end_as_updated: bool | None = None
        self._changed = threading.Condition()
        self._is_updating = self._has_failed = self._is_held = self._is_ordered = False
        self._keeping = threading.Lock()
        self.found = self._find()
        """Whoever has the trainer load another checkpoint sets this to None."""

    # Going on from a kept checkpoint.

    def _find(self) -> Found | None:
        seen = max(self._folder.checkpoints(), default=Kept(-1, -1))
        [generation] = self._peers.maximum(seen.generation)
        [step] = self._peers.maximum(seen.step if seen.generation == generation else -1)
        if (kept := Kept(generation, step)).step < 0:
            return None
        own, writers = self._folder.read_states(kept)
        if self._peers.maximum(int(writers is None))[0] or writers is None:
            self._warn(f"not all ranks can read {self._folder.path_of(kept)}, so it is passed over")
            return None
        is_same_world = writers.world_size == self._peers.size
        state = own or writers._replace(is_guess=True)
        return Found(self._folder.path_of(kept), kept.step, state, is_same_world)

    def restore(self, wrapped: torch.nn.Module) -> None:
        assert self.found
        state = self.found.state
        [unsure] = self._peers.maximum(self._peers.rank if state.is_guess else -1)
        if self.found.is_same_world and unsure >= 0:
            self._warn(
                f"rank {unsure} left no record of the end of step {self.found.step}, so random "
                "numbers and buffers may now differ from an undisturbed run's"
            )
        if self._peers.rank == 0:
            warn_of_rounding([wrapped], self._peers.size)
        super().restore(wrapped)
        _put_back(self._small_buffers(), state.buffers)

    # While the trainer trains.

    @contextmanager
    def guarding(self, model: torch.nn.Module, trainer: KeptTrainer) -> Iterator[None]:
        """Around the training. If that ends well, the files are removed."""
        self._model, self._trainer, runtime = model, trainer, self._runtime
        self._buffer_names = _persistent_buffers(model)
        is_finite(model)  # CUDA loads a kernel at its first launch, which a stuck one may hold up.
        seeds = list(self.found.state.other_loaders) if self.found else []
        self._other_loaders = OtherLoaders(seeds, trainer.follows)
        with ExitStack() as stack:
            stack.callback(self._folder.close)
            _hook_backward()
            _guarding.append(self)
            stack.callback(_guarding.remove, self)
            self._other_loaders.open()
            stack.callback(self._other_loaders.close)
            self._sigterm = stack.enter_context(closing(KeepOnSigterm(self._keep_and_go_on)))
            stack.callback(runtime.subscribe(Order, self._on_order))
            runtime.reports.declare(keeps_progress=True)
            try:
                yield
            except BaseException:
                with handlers_put_off():
                    with self._changed:
                        self._has_failed = True
                        self._changed.notify_all()
                    self.keep()
                raise
            finally:
                with self._keeping:
                    self._last = None
                runtime.reports.withdraw_keeping()
        # No rank has ended its last step until all have written their state for it.
        if self._peers.rank == 0 and not self._is_ordered:
            self._folder.remove()

    def _before_backward(self) -> None:
        """On a CPU, no peer can make the update until this rank has sent its gradients."""
        if not (self._is_updating or device.initialized() or calls.in_backward()):
            self._write_early()

    def _write_early(self) -> None:
        """In case this rank dies when its peers can still end the step."""
        self._early = self._own_state(is_early=True)
        self._write_own(self._early)

    def before_update(self) -> None:
        """Every rank calls it. It may be called again before the step ends."""
        if self._is_updating:
            return
        if device.initialized() or self._early is None:
            self._write_early()
        if device.initialized():
            # After this every rank has written, and no aborted collective has spoilt the gradients.
            with api.section("collectives", kind="wait"):
                if self._peers.count() != self._peers.size:
                    raise RuntimeError("a peer's NCCL communicator was aborted before this update")
        with self._changed:
            while self._is_held:
                if self._is_ordered and self._sigterm.was_sent:
                    raise SystemExit(128 + signal.SIGTERM)
                self._changed.wait(0.05)
            self._is_updating = True

    def after_update(self, step: int) -> None:
        """The trainer has counted the step. Its callbacks come next, and may wait for peers."""
        if self._is_updating:
            self._updated = step, device.record_event()

    def after_step(self, step: int) -> None:
        """Does nothing unless there has been an update."""
        if not (self._is_updating and (early := self._early)):
            return
        ended = self._end_of(step)
        is_alike = (ended.own.random, ended.own.buffers) == (early.random, early.buffers)
        self._steps_end_as_updated = is_alike and self._steps_end_as_updated is not False
        with self._changed:
            self._last, self._is_updating = ended, False
            self._early = self._updated = None
            self._changed.notify_all()

    def _end_of(self, step: int) -> _StepEnd:
        self._write_own(own := self._own_state(is_early=False))
        weights = Fingerprint(self._weights(), self._last.weights if self._last else None)
        return _StepEnd(step, own, self._trainer.note(), weights, device.record_event())

    def _own_state(self, *, is_early: bool) -> RankState:
        return RankState(
            updates=self._last.own.updates + 1 if self._last else 1,
            world_size=self._peers.size,
            random=self._generators.states(),
            buffers=_as_bytes(self._small_buffers()),
            loaders=self._trainer.positions(),
            other_loaders=self._other_loaders.seeds(),
            is_early=is_early,
            is_guess=is_early and not self._steps_end_as_updated,
        )

    def _write_own(self, state: RankState) -> None:
        try:
            self._folder.write_own(state)
        except OSError as error:
            warn_once("keeping", f"--keep-progress cannot write ({error}). Training goes on.")

    def _buffers(self) -> list[torch.Tensor]:
        return [owner.get_buffer(name) for owner, name in self._buffer_names]

    def _small_buffers(self) -> list[torch.Tensor]:
        """A forward pass changes buffers, so they are copied at each step if that is cheap."""
        buffers = self._buffers()
        return buffers if size_in_bytes(buffers) <= _MOST_BUFFER_BYTES else []

    def _weights(self) -> list[list[torch.Tensor]]:
        return [[*self._model.parameters(), *(() if self._small_buffers() else self._buffers())]]

    # When the job is about to end. Any thread may be here.

    def _on_order(self, order: Order) -> None:
        if self._runtime.is_being_ended and not self._is_ordered:
            self._is_ordered = True
            threading.Thread(target=self.keep, name="nvres-keep", daemon=True).start()

    def _keep_and_go_on(self) -> None:
        """For SIGTERM, after which a script with a handler of its own may want to train on."""
        self.keep()
        with self._changed:
            self._is_held = self._is_ordered

    def keep(self) -> None:
        """Returns when the last step is written, here or by a peer. No further update begins."""
        runtime = self._runtime
        with self._keeping, closing(SaveWatch(runtime)):
            runtime.progress.atomic = True
            try:
                problem = self._write()
            except Exception as error:
                log.debug("keeping the state failed", exc_info=True)
                problem = f"--keep-progress could not write the state: {faults.summarize(error)}"
                log.warning("%s", problem)
            runtime.progress.atomic = False
        if self._is_ordered or self._has_failed:
            runtime.post(ProgressKept(clip(problem, limits.LINE_CHARS)))

    def _write(self) -> str:
        """Returns what stood in the way, if anything."""
        with self._changed:
            self._is_held = True
            self._changed.wait_for(
                lambda: self._has_failed or not self._is_updating, _SECONDS_FOR_UPDATE
            )
            last, is_whole, updated = self._last, not self._is_updating, self._updated
        if not is_whole and updated:
            with device.on_side_stream(updated[1]):
                last = self._end_of(updated[0])
        elif not is_whole:
            return "the fault came in the middle of an update"
        if last is None:
            return ""
        with device.on_side_stream(last.event):
            if not is_finite(self._model):
                return f"the weights of step {last.step} held NaN or infinity, and were not kept"
            try:
                path = self._folder.commit(
                    last.step, last.own, partial(self._write_unchanged, last)
                )
            except _WeightsChanged:
                return f"the model had changed since step {last.step}, other than by an update"
        if path:
            cut_short = (
                "" if is_whole else "; the trainer's callbacks had not all run for that step"
            )
            log.warning("kept step %d in %s%s", last.step, path, cut_short)
        return ""

    def _write_unchanged(self, last: _StepEnd, folder: Path) -> None:
        """A momentum encoder changes in the forward pass, and an average may be swapped in."""

        def check() -> None:
            if last.weights.differences(Fingerprint(self._weights())):
                raise _WeightsChanged

        check()
        last.write(folder)
        check()  # The training thread may have run meanwhile.


_guarding: list[Keeper] = []


@cache
def _hook_backward() -> None:
    def tell_keeper(args: object, kwargs: object) -> None:
        for keeper in _guarding[-1:]:
            keeper._before_backward()

    SafeHook("backward passes", tell_keeper).attach(calls.hook_backward)


def is_sharded(model: torch.nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def say_what_a_fault_costs(why: str, saves: str | None, no_snapshots: str = "") -> None:
    """`saves` says how often the trainer does, as in "every 500 steps"."""
    cost = f"the steps since the trainer's last checkpoint, which it saves {saves}"
    cost = cost if saves else "all steps, since the trainer saves no checkpoint to go on from"
    cost += f". There are no snapshots: {no_snapshots}" if no_snapshots else ""
    log.warning(
        "--keep-progress: no rank holds the whole state (%s), so a fault costs %s", why, cost
    )


def _persistent_buffers(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str]]:
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return [
        (owner, name)
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if id(buffer) in saved and type(buffer) is torch.Tensor and buffer.layout is torch.strided
    ]


def _as_bytes(tensors: list[torch.Tensor]) -> bytes:
    if not tensors:
        return b""
    flat = [each.detach().reshape(-1).view(torch.uint8).to(tensors[0].device) for each in tensors]
    return bytes_of(torch.cat(flat).cpu())


def _put_back(tensors: list[torch.Tensor], data: bytes) -> None:
    if data and len(data) == size_in_bytes(tensors):
        parts = as_tensor(data).split([each.nbytes for each in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.detach().copy_(part.clone().view(tensor.dtype).view(tensor.shape))
