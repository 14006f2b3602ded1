"""What can be salvaged after an abort, and what must not be."""

import copy

import pytest
import torch
from torch import nn

from nvres.inprocess.interrupt import INTERRUPT
from nvres.torch_private.model_state import count_step_hooks, norms, saved_buffers
from nvres.training.boundary import Boundary
from nvres.training.guard import Guard
from nvres.training.progress import Progress
from tests.training.helpers import assert_same, small_training, take_step


@pytest.fixture(autouse=True)
def no_abort_is_left():
    yield
    INTERRUPT.reset()


def guarded(undo, steps=2):
    objects = small_training()
    boundary = Boundary(objects, undo)
    guard = Guard(boundary, objects)
    guard.open()
    guard.mark(Progress(0))
    for step in range(steps):
        take_step(**objects)
        guard.mark(Progress(0, step + 1))
    return objects, boundary, guard


def assert_salvages(boundary, expected, passed=0):
    state = {name: part.state_dict() for name, part in boundary.salvage(passed).parts.items()}
    assert_same(state["model"], expected["model"])
    assert_same(state["optimizer"]["state"], expected["optimizer"]["state"])
    assert state["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert state["schedule"] == expected["schedule"]


def states_of(objects):
    return copy.deepcopy({name: thing.state_dict() for name, thing in objects.items()})


def test_buffers_and_learning_rates_are_those_of_the_boundary():
    objects, boundary, _ = guarded(undo=False)
    expected = states_of(objects)
    objects["model"](torch.randn(6, 4)).sum().backward()
    objects["model"][1].running_var = torch.zeros(8)
    objects["schedule"].step()
    assert objects["optimizer"].param_groups[0]["lr"] == 0.005
    assert_salvages(boundary, expected)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_undo_takes_back_a_whole_step(steps):
    objects, boundary, _ = guarded(undo=True, steps=steps)
    expected = states_of(objects)
    take_step(**objects)
    assert_salvages(boundary, expected)


def test_without_undo_nothing_is_salvaged_once_a_parameter_has_changed():
    objects, boundary, _ = guarded(undo=False)
    take_step(**objects)
    assert boundary.salvage() is None

    objects, boundary, _ = guarded(undo=False)
    nn.init.zeros_(objects["model"][3].bias)
    assert boundary.salvage() is None


def test_the_interrupt_is_held_from_the_update_to_the_boundary():
    objects, _, guard = guarded(undo=False)
    assert not INTERRUPT.is_held
    take_step(**objects)
    assert INTERRUPT.is_held
    guard.mark(Progress(0, 3))
    assert not INTERRUPT.is_held


def test_of_several_marks_the_one_that_the_device_stopped_at_is_salvaged():
    objects = small_training()
    boundary, states = Boundary(objects, undo=True), []
    for step in range(4):
        boundary.mark(Progress(0, step), votes=step, passed=min(step, 1))
        states.append(states_of(objects))
        take_step(**objects)
    assert [boundary.step_after(passed) for passed in (1, 2, 3)] == [1, 2, 3]
    assert_salvages(boundary, states[2], passed=2)


def test_without_undo_a_mark_holds_only_if_the_next_update_was_not_let_through():
    objects, boundary, _ = guarded(undo=False)
    boundary.update_begins(vote=1)
    assert_salvages(boundary, states_of(objects), passed=0)
    assert boundary.salvage(passed=1) is None


def test_torch_still_has_norms_in_bulk_and_lists_an_optimizer_s_hooks():
    assert norms([torch.ones(4), torch.ones(9).double()]).tolist() == [2, 3]
    optimizer = small_training()["optimizer"]
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    assert count_step_hooks(optimizer) == 2


def test_torch_still_tells_which_buffers_are_saved():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert saved_buffers(nn.Sequential(module)) == [(module, "kept")]
