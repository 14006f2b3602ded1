"""Chains hooks, and calls them whichever signature they have."""

import inspect
from collections.abc import Callable
from typing import Any

from nvres.inprocess.state import FrozenState, State

__all__ = ["Compose"]

Hook = Callable[..., Any]


class Compose:
    """`Compose(a, b, c)(x)` is `a(b(c(x)))`, so the last part runs first.

    It counts as an instance of the class that its parts have in common.
    """

    def __init__(self, *instances: Hook) -> None:
        for part in instances:
            if isinstance(part, type):
                raise TypeError(f"Compose takes instances: write {part.__name__}() instead")
            if not callable(part):
                raise TypeError(f"Compose takes hooks, and {part!r} cannot be called")
        self.instances = instances

    def __call__(self, value: Any, *train_ex: BaseException | None) -> Any:
        """Given the older signature's second argument, it also returns a pair."""
        error = train_ex[0] if train_ex else getattr(value, "fn_exception", None)
        for part in leaves(self):
            value, error = _call(part, value, error)
        return (value, error) if train_ex else value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance consults this as well as the real type.
        parts = leaves(self)
        bases = type(parts[0]).__mro__ if parts else (object,)
        return next(base for base in bases if all(isinstance(part, base) for part in parts))

    def __reduce__(self) -> tuple[type, tuple[Hook, ...]]:
        return type(self), self.instances

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.instances))})"


def leaves(hook: Hook | None) -> list[Hook]:
    """A hook's parts in running order."""
    if isinstance(hook, Compose):
        return [leaf for part in reversed(hook.instances) for leaf in leaves(part)]
    return [] if hook is None else [hook]


def call_hook(hook: Hook | None, state: FrozenState) -> FrozenState:
    """Run a hook of either signature. A part that returns no state leaves it as it was."""
    error = state.fn_exception
    for part in leaves(hook):
        result, error = _call(part, state, error)
        if isinstance(result, State):
            state = result.freeze()
        elif isinstance(result, FrozenState):
            state = result
    return state


def _call(hook: Hook, value: Any, error: BaseException | None) -> tuple[Any, BaseException | None]:
    result = hook(value, error) if _takes_train_ex(hook) else hook(value)
    if isinstance(value, State | FrozenState) and isinstance(result, tuple) and len(result) == 2:
        result, error = result
    return (value if result is None else result), error


def _takes_train_ex(hook: Hook) -> bool:
    try:
        second = list(inspect.signature(hook).parameters.values())[1]
    except (IndexError, TypeError, ValueError):
        return False
    positional = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
    # Any other default is the hook's own, as in `lambda state, model=model: ...`.
    return positional and (second.name == "train_ex" or second.default is second.empty)
