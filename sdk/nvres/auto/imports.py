"""Calls back when the script has imported a module, without importing it for the script."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from nvres.log import log


def after_import(name: str, callback: Callable[[], object]) -> None:
    """At once if the module is there. An error in the callback is only a warning."""
    if name in sys.modules:
        call_safely(callback)
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def call_safely(action: Callable[[], object]) -> object:
    try:
        return action()
    except Exception as error:
        log.warning("this process is not monitored in full: %r. Training goes on.", error)
        return None


class _Finder:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name, self._callback = name, callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        # Finding is not yet importing: libraries look for torch to see whether it is there.
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    call_safely(self._callback)

            loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
