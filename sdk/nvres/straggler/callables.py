"""Functions and methods that are timed without a change to their source."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(frozen=True)
class CallableId:
    """The attribute `name` of a module, a class or an instance.

    `arg_filter_fn` gets each call's bound arguments, and only calls that it accepts are timed.
    `extra_args_fn` and `ignored_args` are accepted and have no effect: no argument is recorded.
    """

    obj: object
    name: str
    arg_filter_fn: Callable[[inspect.BoundArguments], bool] | None = None
    extra_args_fn: Callable[[inspect.BoundArguments], dict[str, Any]] | None = None
    ignored_args: tuple[str, ...] | None = None

    def __str__(self) -> str:
        if inspect.ismodule(self.obj):
            return f"{self.obj.__name__}.{self.name}"
        if isinstance(self.obj, type):
            return f"{self.obj.__module__}.{self.obj.__name__}.{self.name}"
        return f"{type(self.obj).__name__}.{self.name}"


class Replacements:
    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[object, object]] = {}

    def wrap(self, target: CallableId, decorate: Callable[[Any], Any]) -> None:
        """Wrapping an attribute again changes nothing."""
        key = id(target.obj), target.name
        if key in self._originals:
            return
        function = getattr(target.obj, target.name)
        if not callable(function):
            raise TypeError(f"{target} cannot be timed, because it is not callable")
        stored = inspect.getattr_static(target.obj, target.name, None)
        if isinstance(target.obj, type) and isinstance(stored, staticmethod | classmethod):
            wrapper = type(stored)(decorate(stored.__func__))
        else:
            wrapper = decorate(function)
        own = getattr(target.obj, "__dict__", {target.name: function}).get(target.name, _ABSENT)
        setattr(target.obj, target.name, wrapper)
        self._originals[key] = target.obj, own

    def restore(self) -> None:
        while self._originals:
            (_, name), (owner, original) = self._originals.popitem()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
