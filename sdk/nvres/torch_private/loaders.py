"""The parts of a DataLoader that resuming in the middle of an epoch needs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader

from nvres.torch_private.fallback import Feature, nothing

_WORKERS = Feature(
    "restarting a loader's persistent workers",
    instead="After a restart their random numbers may differ, which Resume then says",
)


@contextmanager
def replaced(loader: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, even forbidden ones. An iterator made meanwhile keeps them."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(before)


@_WORKERS.or_else(lambda around: nothing)
def wrap_start_of_workers(
    around: Callable[[Any], AbstractContextManager[None]],
) -> Callable[[], None]:
    """Has every DataLoader start its persistent workers inside `around`. Returns the undo."""
    kind: Any = DataLoader
    start = kind._get_iterator

    def wrapped(loader: Any) -> Any:
        with around(loader) if loader.persistent_workers else nullcontext():
            return start(loader)

    def undo() -> None:
        nonlocal around
        around = nullcontext
        if kind._get_iterator is wrapped:  # Else another library has wrapped it since.
            kind._get_iterator = start

    kind._get_iterator = wrapped
    return undo


@_WORKERS.or_else(lambda loader: False)
def has_workers_left(loader: DataLoader[Any]) -> bool:
    """Whether persistent workers are there from an earlier epoch."""
    return loader._iterator is not None


@_WORKERS.or_else(nothing)
def end_workers(loader: Any) -> None:
    """Ends the persistent workers, so that the next epoch starts new ones."""
    iterator, loader._iterator = loader._iterator, None
    if iterator is not None:
        iterator._shutdown_workers()
