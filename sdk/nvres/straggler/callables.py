"""Times functions and methods without a change to their source."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from nvres.rank.timing.sections import untimed
from nvres.signatures import signature_of
from nvres.torch_private.dynamo import never_compiled, traced_as

_P = ParamSpec("_P")
_R = TypeVar("_R")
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
    """Replaces attributes with wrappers, and remembers how to put them back."""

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


def timed(
    function: Callable[_P, _R],
    new_timer: Callable[[], AbstractContextManager[None]],
    accepts: Callable[[inspect.BoundArguments], bool] | None = None,
) -> Callable[_P, _R]:
    """Wrap the function so that each call whose arguments are accepted runs inside a new timer."""

    @traced_as(untimed)
    @never_compiled(nor_callees=True)
    def timer(args: Any, kwargs: Any) -> Any:
        if accepts and not accepts(signature_of(function).bind(*args, **kwargs)):
            return nullcontext()
        return new_timer()

    @functools.wraps(function)
    @never_compiled(nor_callees=False)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with timer(args, kwargs):
            return function(*args, **kwargs)

    return wrapper
