"""Finds the user's line behind a call of torch's."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from nvres.rank.faults import stack_of
from nvres.torch_private.dynamo import never_compiled
from nvres.torch_private.training_state import unwrapped
from nvres.wire.locations import Location, is_library, location, own_line

_MOST_EVENTS = 200_000
_location = lru_cache(maxsize=256)(location)


def caller() -> Location | None:
    """Like `own_line` of the whole stack, but cheap enough for every step."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return own_line(stack_of(sys._getframe(1)))
    return _location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


class NextCall:
    """Finds the line that next runs a model, by whichever of its methods.

    A profile function sees that without a hook on the model, which would recompile it. It ends at
    the model's first layer, or after a fraction of a second's work.
    """

    def __init__(self, model: nn.Module, found: Callable[[Location], None]) -> None:
        self._modules = set(map(id, model.modules()))
        self._methods = _methods_of(model)
        self._found = found
        self._events = 0

    def start(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._see)

    @never_compiled(nor_callees=True)
    def _see(self, frame: FrameType, event: str, _: Any) -> None:
        self._events += 1
        if self._events > _MOST_EVENTS:
            sys.setprofile(None)
        elif event == "call" and frame.f_code.co_name == "forward" and self._trains(frame):
            sys.setprofile(None)
            if line := own_line(stack_of(self._outside_model(frame))):
                self._found(line)

    def _trains(self, frame: FrameType) -> bool:
        module = frame.f_locals.get("self")
        is_ours = isinstance(module, nn.Module) and id(unwrapped(module)) in self._modules
        return is_ours and torch.is_grad_enabled()

    def _outside_model(self, inner: FrameType) -> FrameType | None:
        frame = outside = inner.f_back
        while frame:
            if frame.f_code in self._methods:
                outside = frame.f_back
            frame = frame.f_back
        return outside


def _methods_of(model: nn.Module) -> set[CodeType]:
    classes = {base for module in model.modules() for base in type(module).__mro__}
    functions = (each for kind in classes for each in vars(kind).values())
    inner = (inspect.unwrap(each) for each in functions if inspect.isfunction(each))
    return {each.__code__ for each in inner if inspect.isfunction(each)}
