"""Turns on monitoring in a worker, without importing torch before the program does."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

import nvres
from nvres.log import log


def start(watch: bool) -> None:
    _spare_the_job(lambda: nvres.init())
    if watch and "torch" in sys.modules:
        _watch()
    elif watch:
        sys.meta_path.insert(0, _AfterTorch())


def _watch() -> None:
    _spare_the_job(lambda: nvres.watch())


def _spare_the_job(action: Callable[[], object]) -> None:
    try:
        action()
    except Exception as error:
        log.warning("this worker is not monitored: %r. Training goes on.", error)


class _AfterTorch:
    """An import hook. The program may have variables to set before torch reads them."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        # Finding is not yet importing: libraries look for torch to see whether it is there.
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _watch()

            loader.exec_module = execute_and_watch  # type: ignore[method-assign]
        return spec
