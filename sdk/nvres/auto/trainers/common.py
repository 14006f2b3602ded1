"""What the hooks of all trainers share."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from nvres import api
from nvres.log import log
from nvres.rank.runtime import get_runtime
from nvres.rank.timing.watcher import SafeHook
from nvres.torch_private import groups
from nvres.torch_private.training_calls import hook_backward, hook_group_creation
from nvres.wire.telemetry import SectionKind

_PRESENT, _VERDICT = "nvres/present", "nvres/all-present"
_SECONDS_TO_BE_PRESENT = 10.0


def around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """Has the decorated function called in place of a method, with that as its first argument."""

    def replace(instead: Callable[..., Any]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            if (runtime := get_runtime()).link is None and runtime.identity is None:  # No rank.
                return method(*args, **kwargs)
            return instead(method, *args, **kwargs)

        setattr(owner, name, replaced)

    return replace


def time_as(section: str, kind: SectionKind, owner: object, *names: str) -> None:
    def timed(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with api.section(section, kind):
            return method(*args, **kwargs)

    for name in names:
        around(owner, name)(timed)


@contextmanager
def ending_steps(trainer: str) -> Iterator[None]:
    """The outermost trainer ends the steps, and not an engine or an optimizer inside it."""
    recorder = get_runtime().recorder
    before, recorder.trainer = recorder.trainer, trainer
    try:
        yield
    finally:
        recorder.trainer = before


def note_presence(*, keep_progress: bool) -> None:
    """Call this when the default group has been created."""
    if get_runtime().link and (store := groups.default_store()) is not None:
        with suppress(RuntimeError):  # The store has failed, which the script is about to see.
            store.add(f"{_PRESENT}/{keep_progress}", 1)


def note_presence_in_each_group(*, keep_progress: bool) -> None:
    def after_creation(returned: bool) -> None:
        if returned:
            note_presence(keep_progress=keep_progress)

    if torch.distributed.is_available():
        SafeHook("group creation", lambda *_: after_creation).attach(hook_group_creation)


def is_in_all_ranks(trainers_size: int, *, keep_progress: bool) -> bool:
    """Whether we may add collectives. A launcher may have left nvres out on another host.

    All ranks get the same answer, since the first to give one decides.
    """
    world, store = groups.default_group(), groups.default_store()
    if (size := world.size() if world else 1) != trainers_size:
        if keep_progress:
            log.warning(
                "--keep-progress is off: the trainer uses %d of %d ranks", trainers_size, size
            )
        return False
    if size == 1:
        return True
    if store is None:
        return False
    deadline, key = time.monotonic() + _SECONDS_TO_BE_PRESENT, f"{_PRESENT}/{keep_progress}"
    while (count := store.add(key, 0)) < size and not store.check([_VERDICT]):
        if time.monotonic() > deadline:
            log.warning(
                "only %d of %d ranks have nvres on with these flags, so it cannot save for the "
                "trainer; give all hosts the same flags, and under nvres exec its PYTHONPATH and "
                "NVRES_EXEC",
                *(count, size),
            )
            break
        time.sleep(0.05)
    return bool(store.compare_set(_VERDICT, "", str(count >= size)) == b"True")


def warn_if_none_trains() -> None:
    """At the first backward pass, for a script that --keep-progress can do nothing for."""

    @functools.cache
    def check() -> None:
        runtime = get_runtime()
        is_rank_0 = runtime.identity is not None and runtime.identity.rank == 0
        if is_rank_0 and not runtime.reports.capabilities.reports_resume:
            log.warning(
                "--keep-progress is for the trainers of Transformers and Lightning. In this loop "
                "a fault costs the steps since the checkpoint that it loads; see nvres.Resume"
            )

    SafeHook("backward passes", lambda args, kwargs: check()).attach(hook_backward)
