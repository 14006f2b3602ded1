"""Follows a script through its loops, and remembers what it needs besides its objects.

After a restart the script runs again from its top. So the restored random state and flags wait
until the script has come to the loop that it was in, and the code before that draws what it drew
the first time.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from nvres.generators import Generators, States, generators_in, seed_all
from nvres.log import warn_once
from nvres.rank.runtime import Runtime
from nvres.training.peers import Peers
from nvres.training.position import loaders
from nvres.training.position.reader import BatchReader
from nvres.training.state.holding import HeldState
from nvres.training.state.objects import Attributes, Objects
from nvres.training.state.values import (
    GENERATOR,
    LoopState,
    Position,
    Records,
    TrainingState,
    derive_seed,
)

LoopId = tuple[str, int]
"""Tells a script's loops apart by what each counts, "steps" or "epochs", and up to how many."""


class LoopTracker:
    """Keeps the position and the `LoopState`. Checkpoints store its records, which are:

    generator/NAME, attributes   random states, and the modules' flags and counters
    epoch                        the random states at the top of this epoch
    place                        this rank's own epoch and batch
    loop, broken off             the outermost loop that is running; those that `break` has left
    inner                        which of this epoch's loops over batches is running, from 1
    several loaders              whether an epoch has read more than one loader
    other loaders, data/...      see `OtherLoaders` and `DataRecords`
    """

    def __init__(
        self,
        objects: Objects,
        restored: TrainingState,
        peers: Peers,
        owner: Hashable,
        runtime: Runtime,
        *,
        is_fresh: bool,
    ) -> None:
        self.position = restored.position
        self.is_behind = True
        """True until the script has come to the loop that it was in before the restart."""
        self._objects, self._peers, self._is_fresh = objects, peers, is_fresh
        self._restored = restored.loop_state
        self._records = records = Records(
            {name: data for name, data in self._restored.items() if not name.startswith(GENERATOR)}
        )
        self._generators = Generators()
        self._generators.added = {f"given/{name}": g for name, g in objects.generators.items()}
        self._attributes: Attributes | None = None
        self._reader = BatchReader(records.loop_state, self._generators, owner, runtime)
        self.other_loaders = loaders.OtherLoaders(
            records.get("other loaders") or [], self._reader.reads
        )
        self._after_step: Position | None = None
        """Where the step that is under way will end."""
        self._set_aside: HeldState | None = None
        """The objects' state, held while code that ran before the restart runs again."""
        self._inner_loops, self._has_looped = 0, False

    def loop_state(self) -> LoopState:
        if self.is_behind or self._attributes is None:
            return self._restored
        records, position = self._records, self._after_step or self.position
        records.put("attributes", self._attributes.changes())
        records.put("other loaders", self.other_loaders.seeds())
        records.put("place", (position.epoch, position.batches))
        states = self._generators.states() if position.seed is None else {}
        return records.loop_state | {GENERATOR + name: state for name, state in states.items()}

    def enter(self, loop: LoopId | None, loader: Iterable[Any] | None) -> bool:
        """Begins a loop, or for None an inner one. False if it had ended before the restart."""
        records = self._records
        # What the script has set before its first loop does not count as changed by training.
        self._attributes = self._attributes or Attributes(self._objects.wrapped)
        was_inside = self.is_behind and bool(records.get("inner"))
        if loop and self.is_behind:
            is_past = self._is_past(loop)
            # What follows a finished loop runs again, and so does the top of an unfinished epoch.
            if is_past or (loop[0] == "epochs" and was_inside and not self._has_run_out(loop)):
                self._set_aside = self._set_aside or HeldState.of(self._objects)
                return not is_past
        self._inner_loops += loop is None
        if self.is_behind and not loop and self._inner_loops < (records.get("inner") or 0):
            return False
        if loader is not None and self.position.seed is None:
            self._adopt(loader, was_inside)
        self._catch_up()
        records.put("inner", 0 if loop else self._inner_loops)
        if loop:
            last = records.get("loop")
            if last not in (None, loop) and not self._has_run_out(last) and self._has_looped:
                records.put("broken off", [*(records.get("broken off") or ()), last])
            records.put("loop", loop)
            self._has_looped = True
        return True

    def read(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The rest of this epoch's batches."""
        taken = self.position.batches // self._peers.size
        if self.position.seed is not None:
            return _read_seeded(loader, lambda: self.position, self._peers.rank, taken)
        return self._reader.read(self.position.epoch, taken)

    def begin_step(self, *, took_batch: bool = False) -> None:
        now = self.position
        if not took_batch:
            _seed_step(now, self._peers.rank)
        batches = now.batches + (self._peers.size if took_batch else 0)
        self._after_step = replace(now, step=now.step + 1, batches=batches)

    def end_step(self) -> bool:
        """Returns False if no step was under way."""
        if not self._after_step:
            return False
        self.position, self._after_step = self._after_step, None
        return True

    def begin_epoch(self) -> None:
        self._inner_loops = 0
        if self.is_behind:
            self._generators.restore(self._records.get("epoch") or {})
        elif self.position.seed is None:
            self._records.put("epoch", self._generators.states())
        if (seed := self.position.seed) is not None:
            seed_all(derive_seed(seed, "start", self.position.epoch, self._peers.rank))

    def next_epoch(self) -> None:
        """Moves on within one loop over batches. Ranks need not do so at the same step."""
        self._move(epoch=self.position.epoch + 1, batches=0)

    def end_epoch(self) -> None:
        self._catch_up()
        self.next_epoch()
        self._records.put("inner", 0)

    def forget_batches(self) -> None:
        """A world of another size gets other batches, so only their order is kept."""
        self._reader.records.remove("first", "last", "workers")

    def release(self) -> None:
        self._set_aside = None
        self._reader.release()

    def reset(self) -> None:
        """Leaves the modules and loaders that outlive a restart as the first run found them."""
        if self._attributes:
            self._attributes.reset()
        self.other_loaders.end_workers()

    def _move(self, **place: int) -> None:
        self.position = replace(self.position, **place)
        self._after_step = self._after_step and replace(self._after_step, **place)

    def _has_run_out(self, loop: LoopId) -> bool:
        position = self._after_step or self.position
        return (position.step if loop[0] == "steps" else position.epoch) >= loop[1]

    def _is_past(self, loop: LoopId) -> bool:
        has_ended = self._has_run_out(loop) or loop in (self._records.get("broken off") or ())
        return has_ended and self._records.get("loop") not in (None, loop)

    def _adopt(self, loader: Iterable[Any], was_inside: bool) -> None:
        records = self._records
        if not self._reader.adopt(loader, in_mid_epoch=was_inside or self.position.batches > 0):
            self._move(batches=0)
            records.put("several loaders", self._inner_loops > 1 or records.get("several loaders"))
            if not self._is_fresh and records.get("several loaders"):
                _warn_if_stateful(loader)
        elif self._reader.is_behind and not self.is_behind:
            restored = self._restored_generators().items()
            self._generators.restore({n: s for n, s in restored if n.startswith("loader")})

    def _catch_up(self) -> None:
        """Takes back what the code that ran again has done, and puts the restored state in use."""
        if self.is_behind:
            held, self._set_aside, objects = self._set_aside, None, self._objects
            if held:
                states = held.release()
                objects.load({n: state.on_mesh_of(objects.all[n]) for n, state in states.items()})
            assert self._attributes is not None
            self.is_behind = False
            self._attributes.restore(self._records.get("attributes") or {})
            self._generators.restore(self._restored_generators())

    def _restored_generators(self) -> States:
        names = (name for name in self._restored if name.startswith(GENERATOR))
        return {name.removeprefix(GENERATOR): self._restored[name] for name in names}


def _warn_if_stateful(loader: object) -> None:
    """Of several loaders in an epoch, only the one that was being read is restored."""
    if getattr(loader, "persistent_workers", False) or generators_in(loader, ""):
        warn_once(
            "several loaders",
            "of an epoch's loaders, only the one that was being read gets back its own generators "
            "and persistent workers, so another's batches may now differ from an undisturbed run's",
        )


# A checkpoint of format 1 holds no random state, and derives all random numbers from one seed. A
# run that began with one must go on doing so, to compute what it would have.


def _seed_step(position: Position, rank: int) -> None:
    if position.seed is not None:
        seed_all(derive_seed(position.seed, "step", position.step, rank))


def _read_seeded(
    loader: Iterable[Any], position: Callable[[], Position], rank: int, skip: int
) -> Iterator[Any]:
    start = position()
    assert start.seed is not None
    seed = derive_seed(start.seed, "epoch", start.epoch, rank)
    batches = _open_seeded(loader, start.epoch, skip, seed)
    _seed_step(start, rank)
    for batch in batches:
        yield batch
        _seed_step(position(), rank)
    seed_all(derive_seed(seed, "end"))


def _open_seeded(loader: Any, epoch: int, skip: int, seed: int) -> Iterator[Any]:
    """Fetches the first batch before it returns, since samplers shuffle only then."""
    seed_all(seed)
    loaders.set_epoch(loader, epoch)
    for sampler in loaders.samplers_of(loader):
        if hasattr(sampler, "generator"):
            sampler.generator = torch.Generator().manual_seed(derive_seed(seed, "order"))
    if isinstance(loader, DataLoader):
        loader.generator = torch.Generator().manual_seed(derive_seed(seed, "workers"))
    # Stop one batch short, so that the first batch used is fetched as it would be in mid-epoch.
    unread = skip - 1 if skip > 1 and loaders.can_skip_unread(loader) else 0
    changes = (
        {"batch_sampler": loaders.SkippingSampler(loader.batch_sampler, unread)} if unread else {}
    )
    batches = loaders.open_loader(loader, changes)
    if skip:
        next(islice(batches, skip - unread - 1, None), None)
        return batches
    return chain(list(islice(batches, 1)), batches)
