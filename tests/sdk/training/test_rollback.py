"""What can be kept after an abort, and what must not be."""

import copy

import pytest
import torch
from torch import nn

from nvres.rank.runtime import get_runtime
from nvres.training.memory import rollback as rollback_module
from nvres.training.memory.backups import PeerBackups
from nvres.training.memory.guard import UpdateGuard
from nvres.training.memory.rollback import Rollback, StateLost
from nvres.training.state.objects import Objects
from nvres.training.state.values import Position, StateVersion
from tests.sdk.training.helpers import assert_same, small_training, take_step


@pytest.fixture(autouse=True)
def large_models(monkeypatch):
    monkeypatch.setattr(rollback_module, "_SMALL_MODEL_BYTES", 0)
    yield
    get_runtime().interrupt.reset()


class Guarded:
    def __init__(self, undo, steps=2, step=take_step):
        self.given, self.step = small_training(), 0
        self.objects = Objects(self.given, (), get_runtime().progress)
        self.rollback = Rollback(self.objects, undo, set())
        self.guard = UpdateGuard(
            self.rollback, PeerBackups(0, {}, get_runtime()), dict, get_runtime()
        )
        self.guard.begin(StateVersion(0, 0, 0), Position())
        self.objects.gradients.open()
        self.guard.open()
        for _ in range(steps):
            step(**self.given)
            self.end_step()

    def end_step(self):
        self.step += 1
        self.objects.gradients.note_boundary(ends_step=True)
        self.guard.at_boundary(
            StateVersion(0, 0, self.step), Position(step=self.step), ends_step=True
        )

    def states(self):
        return copy.deepcopy({name: thing.state_dict() for name, thing in self.given.items()})

    def copied_numbers(self):
        return sum(
            each.numel() for savepoint in self.rollback._savepoints for each in savepoint.copies
        )

    def assert_keeps(self, expected, passed=0):
        fresh = small_training(seed=1)
        Objects(fresh, (), get_runtime().progress).load(self.rollback.roll_back(passed)[1].objects)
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
    run.assert_keeps(expected)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_undo_takes_back_a_whole_step(steps):
    run = Guarded(undo=True, steps=steps)
    expected = run.states()
    take_step(**run.given)
    run.assert_keeps(expected)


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
def test_without_undo_nothing_is_kept_once_a_weight_has_changed(change, why):
    run = Guarded(undo=False)
    change(**run.given)
    with pytest.raises(StateLost, match=f"step 2 had changed {why}"):
        run.rollback.roll_back()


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
    run.assert_keeps(expected)


@pytest.mark.parametrize("habit", [0, 12], ids=["from the start", "all of a sudden"])
def test_gradients_that_are_not_zeroed_are_not_lost_in_silence(habit):
    def step(model, optimizer, schedule):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).sum().backward()
        optimizer.step()

    run = Guarded(undo=False, steps=habit + 1, step=step)
    run.given["model"](torch.randn(6, 4)).sum().backward()
    with pytest.raises(StateLost, match="adds to gradients that an earlier update left"):
        run.rollback.roll_back()


def test_gradients_that_add_up_are_told_from_others_that_are_zeroed_in_place():
    def backward(model, **_):
        model[0].zero_grad(set_to_none=False)
        model(torch.randn(6, 4)).sum().backward()

    run = Guarded(False, 12, lambda **given: backward(**given) or given["optimizer"].step())
    backward(**run.given)
    with pytest.raises(StateLost, match="adds to gradients"):
        run.rollback.roll_back()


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
    run.assert_keeps(expected)


def test_the_interrupt_is_held_from_the_update_to_the_boundary():
    run = Guarded(undo=False)
    assert not get_runtime().interrupt.is_held
    take_step(**run.given)
    assert get_runtime().interrupt.is_held
    run.end_step()
    assert not get_runtime().interrupt.is_held


def test_of_several_savepoints_the_one_that_the_device_stopped_at_is_kept():
    run, states = Guarded(undo=True, steps=0), []
    for step in range(4):
        point = run.rollback.observe(StateVersion(0, 1, step), Position(step=step), {})
        run.rollback.add_savepoint(point, votes=step, passed=min(step, 1))
        states.append(run.states())
        take_step(**run.given)
    assert [run.rollback.step_after(passed) for passed in (1, 2, 3)] == [1, 2, 3]
    run.assert_keeps(states[2], passed=2)


def test_a_buffer_that_a_step_points_at_its_data_is_put_back_without_touching_the_data():
    run, batch = Guarded(undo=False), torch.ones(8)
    expected = run.states()
    run.given["model"][1].running_mean = batch
    run.assert_keeps(expected)
    assert_same(batch, torch.ones(8))


def test_tensors_of_any_kind_can_be_fingerprinted():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Conv2d(2, 2, 2, dtype=torch.bfloat16))
    model.to(memory_format=torch.channels_last).register_buffer("none", torch.empty(0))
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9)
    model[0](torch.tensor([1, 1])).sum().backward()
    optimizer.step()
    rollback = Rollback(
        Objects({"model": model, "optimizer": optimizer}, (), get_runtime().progress), False, set()
    )
    rollback.add_savepoint(rollback.observe(StateVersion(0, 0, 0), Position(), {}))
    rollback.roll_back()
    model[1].weight.data[-1, -1, 0, 0] += 1
    with pytest.raises(StateLost):
        rollback.roll_back()
