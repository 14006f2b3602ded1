"""Annotations that name what is imported only for type checking."""

import sys

import pytest

from nvres.inprocess import Compose, FrozenState, Wrapper
from nvres.inprocess.compose import call_hook
from nvres.straggler.callables import timed

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are not deferred")


def defined(source):
    exec(source, names := {})
    return names["function"]


@pytest.mark.parametrize(
    "annotation", ["CallWrapper", "inprocess.CallWrapper | None", "Optional[CallWrapper]"]
)
def test_a_wrapped_function_still_gets_its_call_wrapper(annotation):
    function = defined(f"def function(a: Model, call: {annotation}) -> Loss: return call.iteration")
    assert Wrapper(enabled=False)(function)("model") == 0


def test_hooks_are_called_by_their_signatures():
    hook = defined("def function(state: Frozen, train_ex: Error): return state, train_ex")
    state = FrozenState(rank=0, world_size=1)
    assert call_hook(hook, state) is state
    assert Compose(hook, divmod)(7, 2) == (3, 1)


def test_a_timed_function_has_its_arguments_filtered():
    function = defined("def function(batch: Batch): return batch")
    assert (
        timed(function, new_timer=None, accepts=lambda bound: bound.arguments["batch"] < 0)(1) == 1
    )
