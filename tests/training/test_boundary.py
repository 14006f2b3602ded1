"""What can be salvaged after an abort, and what must not be."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from nvres.inprocess.interrupt import INTERRUPT
from nvres.inprocess.monitor_thread import RankShouldRestart
from nvres.torch_private.model_state import saved_buffers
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


def assert_salvages(boundary, expected):
    state = {name: part.state_dict() for name, part in boundary.salvage().parts.items()}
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


@pytest.fixture
def abort_while_the_gpu_catches_up(monkeypatch):
    """The CPU is ahead, and nothing has gone wrong until it waits for the stream."""

    def begin():
        stream = SimpleNamespace(synchronize=INTERRUPT.begin_abort)
        cuda = SimpleNamespace(
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: False,
            current_stream=lambda: stream,
        )
        monkeypatch.setattr("nvres.training.guard.torch", SimpleNamespace(cuda=cuda))

    return begin


def test_gradients_of_an_aborted_collective_are_not_applied(abort_while_the_gpu_catches_up):
    objects, boundary, _ = guarded(undo=False)
    expected = states_of(objects)
    abort_while_the_gpu_catches_up()
    with pytest.raises(RankShouldRestart):
        take_step(**objects)
    assert_salvages(boundary, expected)


def test_nor_are_those_that_a_closure_made_kept(abort_while_the_gpu_catches_up):
    objects, boundary, guard = guarded(undo=False)
    objects["optimizer"].step(abort_while_the_gpu_catches_up)
    with pytest.raises(RankShouldRestart):
        guard.mark(Progress(0, 3))
    assert boundary.salvage() is None


def test_torch_still_tells_which_buffers_are_saved():
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert saved_buffers(nn.Sequential(module)) == [(module, "kept")]
