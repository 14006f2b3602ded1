"""What runs in a DataLoader's workers, to keep their random state and to outlast SIGTERM."""

import os
import secrets
import signal
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from nvres.generators import Generators, States, generators_in

_listening: "weakref.WeakValueDictionary[str, WorkerStates]" = weakref.WeakValueDictionary()


class WorkerStates:
    """Follows the random state of a DataLoader's workers, so that new ones can go on from it.

    A worker sends its state along with each batch. Unpickling takes it off again, so whoever reads
    the loader gets the bare batch.
    """

    def __init__(self, loader: DataLoader[Any], states: list[States] | None) -> None:
        """The workers begin with `states`, or else as torch seeds them."""
        self._token, count = secrets.token_hex(8), loader.num_workers
        _listening[self._token] = self
        self._kept = (loader.prefetch_factor or 0) + 3
        self._arrived = [{0: states[n] if states else {}} for n in range(count)]
        """For each worker, its random state by the number of batches that it had made."""
        self._before_epoch: list[int] | None = [0] * count
        self.changes = {
            "collate_fn": _Collate(loader.collate_fn, self._token),
            "worker_init_fn": WorkerInit(loader.worker_init_fn, states),
        }

    def begin_epoch(self, *, last_was_read_out: bool) -> None:
        """If the last epoch was cut short, the workers may still be making batches for it."""
        self._before_epoch = [max(each) for each in self._arrived] if last_was_read_out else None

    def states_after(self, rounds: int) -> list[States] | None:
        """Each worker's state once it had made `rounds` batches of this epoch."""
        if self._before_epoch is None:
            return None
        pairs = zip(self._arrived, self._before_epoch, strict=True)
        found = [arrived.get(before + rounds) for arrived, before in pairs]
        return None if None in found else [each for each in found if each is not None]

    def note(self, worker: int, made: int, states: States) -> None:
        self._arrived[worker][made] = states
        self._arrived[worker].pop(made - self._kept, None)


@dataclass
class WorkerInit:
    wrapped: Callable[[int], None] | None
    states: list[States] | None = None

    def __call__(self, worker: int) -> None:
        _outlive_sigterm()
        if self.wrapped:
            self.wrapped(worker)
        if self.states:
            _generators_of_worker().restore(self.states[worker])


@dataclass
class _Collate:
    wrapped: Callable[[Any], Any]
    token: str
    made: int = 0
    generators: Generators | None = None

    def __call__(self, samples: Any) -> Any:
        batch, worker = self.wrapped(samples), get_worker_info()
        assert worker is not None
        self.generators = self.generators or _generators_of_worker()
        self.made += 1
        return _BatchWithState((self.token, worker.id, self.made, self.generators.states(), batch))


@dataclass
class _BatchWithState:
    contents: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self.contents


def _unpack(token: str, worker: int, made: int, states: States, batch: Any) -> Any:
    if workers := _listening.get(token):
        workers.note(worker, made, states)
    return batch


def _generators_of_worker() -> Generators:
    generators = Generators()
    generators.added = generators_in(getattr(get_worker_info(), "dataset", None), "dataset")
    return generators


def _outlive_sigterm() -> None:
    """Has a loader's worker ignore SIGTERM from anyone but its parent.

    Schedulers signal every process of a job, and a worker's death would raise in its rank before
    that could save.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_parent, name="nvres-term", daemon=True).start()
