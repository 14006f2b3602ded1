"""What can be salvaged after an abort, and what must not be."""

import copy

import pytest
import torch
from torch import nn

from nvres.rank.runtime import get_runtime
from nvres.training import boundary as boundary_module
from nvres.training.boundary import Boundary, NotWhole
from nvres.training.guard import Guard
from nvres.training.mirror import Mirror
from nvres.training.objects import Objects
from nvres.training.progress import Age, Progress
from tests.sdk.training.helpers import assert_same, small_training, take_step


@pytest.fixture(autouse=True)
def large_models(monkeypatch):
    monkeypatch.setattr(boundary_module, "_SMALL_MODEL_BYTES", 0)
    yield
    get_runtime().interrupt.reset()


class Guarded:
    def __init__(self, undo, steps=2, step=take_step):
        self.given, self.step = small_training(), 0
        self.objects = Objects(self.given, ())
        self.boundary = Boundary(self.objects, undo, set())
        self.guard = Guard(self.boundary, self.objects, Mirror(0, {}), dict)
        self.guard.begin(Age(0, 0, 0), Progress())
        self.objects.gradients.open()
        self.guard.open()
        for _ in range(steps):
            step(**self.given)
            self.mark()

    def mark(self):
        self.step += 1
        self.objects.gradients.note_boundary(ends_step=True)
        self.guard.mark(Age(0, 0, self.step), Progress(step=self.step), ends_step=True)

    def states(self):
        return copy.deepcopy({name: thing.state_dict() for name, thing in self.given.items()})

    def copied_numbers(self):
        return sum(each.numel() for mark in self.boundary._marks for each in mark.copies)

    def assert_salvages(self, expected, passed=0):
        fresh = small_training(seed=1)
        Objects(fresh, ()).load(self.boundary.salvage(passed)[1].parts)
        state = {name: thing.state_dict() for name, thing in fresh.items()}
        assert_same(state["model"], expected["model"])
        assert_same(state["optimizer"]["state"], expected["optimizer"]["state"])
        assert state["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
        assert state["schedule"] == expected["schedule"]


def test_buffers_and_learning_rates_are_those_of_the_boundary():
    run = Guarded(undo=False)
    expected = run.states()
    run.given["model"](torch.randn(6, 4)).sum().backward()
    run.given["model"][1].running_var = torch.zeros(8)
    run.given["schedule"].step()
    assert run.given["optimizer"].param_groups[0]["lr"] == 0.005
    run.assert_salvages(expected)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_undo_takes_back_a_whole_step(steps):
    run = Guarded(undo=True, steps=steps)
    expected = run.states()
    take_step(**run.given)
    run.assert_salvages(expected)


def swap_two_numbers(model, optimizer, schedule):
    numbers = model[0].weight.detach().numpy()[-1]
    numbers[:2] = numbers[1], numbers[0]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (take_step, "model by its update"),
        (swap_two_numbers, "model by a write outside"),
        (lambda model, **_: setattr(model[3].bias, "data", torch.ones(1)), "model by a write"),
        (lambda model, optimizer, **_: optimizer.state[model[3].bias]["step"].data.zero_(), "opti"),
    ],
)
def test_without_undo_nothing_is_salvaged_once_a_weight_has_changed(change, why):
    run = Guarded(undo=False)
    change(**run.given)
    with pytest.raises(NotWhole, match=f"step 2 had changed {why}"):
        run.boundary.salvage()


def test_only_weights_that_steps_change_before_their_update_are_copied():
    def step(**objects):
        swap_two_numbers(**objects)
        take_step(**objects)

    buffers = sum(buffer.numel() for buffer in small_training()["model"].buffers())
    assert Guarded(undo=None).copied_numbers() == buffers
    assert Guarded(undo=False, step=step).copied_numbers() == buffers
    run = Guarded(undo=None, step=step)
    assert run.copied_numbers() == buffers + run.given["model"][0].weight.numel()
    expected = run.states()
    swap_two_numbers(**run.given)
    run.assert_salvages(expected)


@pytest.mark.parametrize("habit", [0, 12], ids=["from the start", "all of a sudden"])
def test_gradients_that_are_not_zeroed_are_not_lost_in_silence(habit):
    def step(model, optimizer, schedule):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).sum().backward()
        optimizer.step()

    run = Guarded(undo=False, steps=habit + 1, step=step)
    run.given["model"](torch.randn(6, 4)).sum().backward()
    with pytest.raises(NotWhole, match="adds to gradients that an earlier update left"):
        run.boundary.salvage()


def test_gradients_that_add_up_are_told_from_others_that_are_zeroed_in_place():
    def backward(model, **_):
        model[0].zero_grad(set_to_none=False)
        model(torch.randn(6, 4)).sum().backward()

    run = Guarded(False, 12, lambda **given: backward(**given) or given["optimizer"].step())
    backward(**run.given)
    with pytest.raises(NotWhole, match="adds to gradients"):
        run.boundary.salvage()


def test_a_gradient_that_comes_back_as_the_same_tensor_was_dropped_all_the_same():
    def backward(model, **_):
        """As DDP does with `gradient_as_bucket_view`."""
        views = [parameter.grad for parameter in model.parameters()]
        model.zero_grad()
        model(torch.randn(6, 4)).sum().backward()
        for parameter, view in zip(model.parameters(), views, strict=True):
            parameter.grad = parameter.grad if view is None else view.copy_(parameter.grad)

    run = Guarded(False, 12, lambda **given: backward(**given) or given["optimizer"].step())
    expected = run.states()
    backward(**run.given)
    run.assert_salvages(expected)


def test_the_interrupt_is_held_from_the_update_to_the_boundary():
    run = Guarded(undo=False)
    assert not get_runtime().interrupt.is_held
    take_step(**run.given)
    assert get_runtime().interrupt.is_held
    run.mark()
    assert not get_runtime().interrupt.is_held


def test_of_several_marks_the_one_that_the_device_stopped_at_is_salvaged():
    run, states = Guarded(undo=True, steps=0), []
    for step in range(4):
        point = run.boundary.observe(Age(0, 1, step), Progress(step=step), {})
        run.boundary.mark(point, votes=step, passed=min(step, 1))
        states.append(run.states())
        take_step(**run.given)
    assert [run.boundary.step_after(passed) for passed in (1, 2, 3)] == [1, 2, 3]
    run.assert_salvages(states[2], passed=2)


def test_a_buffer_that_a_step_points_at_its_data_is_put_back_without_touching_the_data():
    run, batch = Guarded(undo=False), torch.ones(8)
    expected = run.states()
    run.given["model"][1].running_mean = batch
    run.assert_salvages(expected)
    assert_same(batch, torch.ones(8))


def test_tensors_of_any_kind_can_be_fingerprinted():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Conv2d(2, 2, 2, dtype=torch.bfloat16))
    model.to(memory_format=torch.channels_last).register_buffer("none", torch.empty(0))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
    model[0](torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    boundary = Boundary(Objects({"model": model, "optimizer": optimizer}, ()), False, set())
    boundary.mark(boundary.observe(Age(0, 0, 0), Progress(), {}))
    boundary.salvage()
    model[1].weight.data[-1, -1, 0, 0] += 1
    with pytest.raises(NotWhole):
        boundary.salvage()
