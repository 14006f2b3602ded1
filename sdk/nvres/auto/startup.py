"""The hooks of a process under `nvres exec`. They load the rest of nvres only when they fire."""

import functools
import sys
from typing import Any

from nvres.auto.imports import after_import, call_safely

_TORCHRUN = "torch.distributed.run"


@functools.cache
def attach() -> None:
    """Turn nvres on when this process creates its default process group, if it ever does.

    `nvres exec` does this in each process, and Ray takes it as a `worker_process_setup_hook`.
    """
    after_import("torch", _hook_group_creation)
    after_import(_TORCHRUN, _hook_torchrun)


def _hook_group_creation() -> None:
    from nvres.torch_private.training_calls import hook_group_creation

    if sys.modules["torch"].distributed.is_available():
        hook_group_creation(_GroupCreation())
        # `python -m` is about to run torchrun's module as a script, which no import hook would see.
        if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == _TORCHRUN:
            from nvres.auto.torchrun import run_module_by_import

            run_module_by_import(_TORCHRUN)


def _hook_torchrun() -> None:
    from nvres.auto.torchrun import hand_over_runs

    hand_over_runs(sys.modules[_TORCHRUN])


class _GroupCreation:
    """The rank begins before the call, which may be where the job hangs."""

    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        def become_rank() -> object:
            from nvres.auto.ranks import on_group_creation

            return on_group_creation(args, kwargs)

        return call_safely(become_rank)

    def after(self, token: Any, returned: bool) -> None:
        if returned:
            call_safely(token)
