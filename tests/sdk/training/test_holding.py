"""A held state is safe from all that the script does, and is copied only where it has to be."""

import copy
import gc

import pytest
import torch

from nvres.rank.progress import Progress
from nvres.rank.runtime import get_runtime
from nvres.torch_private import training_state
from nvres.training.state.holding import HeldState
from nvres.training.state.objects import Objects
from tests.sdk.training.helpers import assert_same, small_training, take_step


def trained():
    given = small_training()
    take_step(**given)
    return given


def objects_of(given):
    return Objects(given, (), Progress(get_runtime().recorder))


def weights(given):
    parameters = dict(given["model"].named_parameters())
    return {"model": parameters, "optimizer": given["optimizer"].state_dict()["state"]}


def hold(given):
    objects = objects_of(given)
    return HeldState({name: objects.weights(name) for name in objects.all}, objects)


def addresses(tensors):
    return [tensor.data_ptr() for tensor in tensors]


def moments(given):
    return [tensor for state in given["optimizer"].state.values() for tensor in state.values()]


def assert_holds(held, expected):
    fresh = small_training(seed=1)
    objects_of(fresh).load(held.release())
    assert_same(weights(fresh), expected)


def test_nothing_is_copied_once_the_objects_are_gone_even_if_weights_are_tied():
    given = trained()
    given["model"].tied = given["model"][0].weight
    before = addresses([*given["model"].parameters(), *moments(given)])
    held = hold(given)
    del given
    gc.collect()
    held.secure()
    states = held.release()
    after = addresses([*states["model"].tensors.values(), *states["optimizer"].tensors.values()])
    assert set(after) == set(before)


def test_an_optimizer_that_lives_on_is_not_copied_unless_it_is_written_to():
    given = trained()
    before = addresses(moments(given))
    held = hold(given)
    held.secure()
    moments(given)[1].zero_()
    after = addresses(held.release()["optimizer"].tensors.values())
    now = addresses(moments(given))
    assert after == before and [n for n, address in enumerate(now) if address != before[n]] == [1]


@pytest.mark.parametrize("can_tell", [True, False], ids=["as it is", "with a changed torch"])
def test_objects_that_live_on_may_train_meanwhile_and_keep_their_parameters_in_place(
    monkeypatch, can_tell
):
    monkeypatch.setattr(training_state._SHARING, "_has_failed", not can_tell)
    given = trained()
    expected, before = copy.deepcopy(weights(given)), addresses(given["model"].parameters())
    held = HeldState.of(objects_of(given))
    take_step(**given)
    assert_holds(held, expected)
    assert addresses(given["model"].parameters()) == before


def test_a_load_that_is_not_the_last_leaves_the_state_whole():
    given = trained()
    expected = copy.deepcopy(weights(given))
    held = HeldState.of(objects := objects_of(given))
    objects.load(held.release())
    held.secure()
    take_step(**given)
    assert_holds(held, expected)


@pytest.mark.parametrize("owner", ["a view", "an array", "another process"])
def test_memory_that_outlives_its_parameter_is_copied(owner):
    given = trained()
    weight = given["model"][0].weight
    if owner == "a view":
        memory = weight.data[1:]
    elif owner == "an array":
        memory = weight.detach().numpy().copy()
        weight.data = torch.from_numpy(memory)
    else:
        name = weight.share_memory_().untyped_storage()._share_fd_cpu_()
        memory = torch.empty(0).set_(torch.UntypedStorage._new_shared_fd_cpu(*name))
    expected, held = copy.deepcopy(weights(given)), hold(given)
    del given, weight
    gc.collect()
    held.secure()
    memory[...] = 0
    assert_holds(held, expected)
