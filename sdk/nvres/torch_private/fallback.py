"""Turns a feature off, with one warning, on a torch that has changed the private API it needs.

    COPYING = Feature("copying tensors in bulk", instead="They are copied one by one")

    @COPYING.or_else(_copy_each)
    def copy_all(targets, sources): ...

    with COPYING.guard():
        expect(torch.some._function, "first", "second")

Guard only what runs none of the user's code, so that no error of theirs is taken for torch's.
Before patching a function that their code calls, `expect` its signature. A fallback must be safe:
where a check cannot be made, it gives the answer that leads to the slower and surer way.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, ParamSpec, TypeVar

from nvres.log import warn_once

# RuntimeError is left out, since it is how torch reports a failed device, peer or allocation.
_CHANGED = (AssertionError, AttributeError, ImportError, LookupError, TypeError, ValueError)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class Feature:
    def __init__(
        self, name: str, *, instead: str, needs: "Feature | None" = None, of: str = "torch"
    ) -> None:
        """`instead` says what happens without it. It is also off while the one it `needs` is.

        `of` names the package whose private API it uses.
        """
        self._name, self._instead, self._needs, self._package = name, instead, needs, of
        self._has_failed = False
        self._guard = _Guard(self)

    @property
    def is_on(self) -> bool:
        return not self._has_failed and (self._needs is None or self._needs.is_on)

    def turn_off(self, error: Exception) -> None:
        if self.is_on:
            version = getattr(sys.modules.get(self._package), "__version__", "")
            warn_once(
                self._name,
                f"{self._name} is off on {self._package} {version}, after {error!r}. "
                f"{self._instead}. To get it back, upgrade nvres or install an earlier release "
                f"of {self._package}.",
            )
        self._has_failed = True

    def guard(self) -> "_Guard":
        """Ends the block and turns the feature off if torch has changed. It runs even when off."""
        return self._guard

    def or_else(
        self, fallback: Callable[..., Any]
    ) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
        """Guards a function. Once the feature is off, `fallback` gets its arguments."""

        def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
            @functools.wraps(function)
            def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Any:
                if not self.is_on:
                    return fallback(*args, **kwargs)
                try:
                    return function(*args, **kwargs)
                except _CHANGED as error:
                    # If this fails too, the arguments are at fault and the feature stays on.
                    result = fallback(*args, **kwargs)
                    self.turn_off(error)
                    return result

            return guarded

        return decorate


class _Guard(ContextDecorator):
    """A class, since a generator would cost several times as much in every step."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, _CHANGED):
            self._feature.turn_off(error)
            return True
        return False


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute that exists, until the block ends."""
    # From a class, `getattr` would give a method without the descriptor that binds it.
    original = getattr(owner, "__dict__", {}).get(name, getattr(owner, name))
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def overridden(owner: object, name: str, instead: Callable[..., Any]) -> Iterator[None]:
    """Until the block ends, one object's method is `instead`, which gets the method first."""
    setattr(owner, name, functools.partial(instead, getattr(owner, name)))
    try:
        yield
    finally:
        vars(owner).pop(name, None)


def nothing(*args: object, **kwargs: object) -> None:
    return None


def expect(function: Callable[..., Any], *names: str) -> None:
    """Raises TypeError unless its parameters begin with these."""
    found = tuple(inspect.signature(function).parameters)
    if found[: len(names)] != names:
        raise TypeError(f"{function.__qualname__} takes ({', '.join(found)})")


def expect_attributes(owner: object, *names: str) -> None:
    """Raises AttributeError unless it has all of them."""
    operator.attrgetter(*names)(owner)
