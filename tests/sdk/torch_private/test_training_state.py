"""What `Resume` takes from torch's insides."""

import ctypes
from contextlib import nullcontext

import pytest
import torch
from torch.utils.data import DataLoader

from nvres.torch_private import training_state
from nvres.torch_private.fallback import Feature


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setattr(Feature, "turn_off", lambda _, error: pytest.fail(repr(error)))


def test_tensors_have_versions_and_are_handled_in_bulk():
    tensors = [torch.ones(4), torch.ones(9)]
    assert training_state.norms(tensors).tolist() == [2, 3]
    before = training_state.identities(tensors)
    training_state.copy_all(tensors[:1], [torch.zeros(4)])
    assert not tensors[0].any() and training_state.identities(tensors) != before


def test_memory_knows_how_many_tensors_share_it():
    tensor = torch.ones(4)
    assert training_state.count_sharers(tensor.untyped_storage()) == 1
    alias = tensor.data
    assert training_state.count_sharers(alias.untyped_storage()) == 2


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.data.zero_(),
        lambda tensor: tensor.numpy().fill(0),
        lambda tensor: ctypes.memset(tensor.data_ptr(), 0, 4),
        lambda tensor: tensor.untyped_storage().resize_(0),
    ],
)
def test_a_copy_on_write_is_made_by_any_write_and_by_no_read(write):
    tensor = torch.ones(4)
    copy = training_state.copy_on_write(tensor)
    assert tensor.sum() == copy.sum() and training_state.is_unwritten(tensor, copy)
    write(tensor)
    assert copy.all() and not training_state.is_unwritten(tensor, copy)


def test_an_optimizer_lists_its_hooks():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(print)
    assert training_state.count_step_hooks(optimizer) == 2


def test_a_scaler_can_be_made_to_forget_that_it_has_unscaled():
    weight = torch.ones(1, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=2)
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    training_state.forget_unfinished_step(scaler)
    scaler.unscale_(optimizer)
    assert weight.grad == 0.5


def test_persistent_workers_keep_what_they_were_started_with_and_can_be_ended():
    loader = DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    with training_state.replaced(loader, batch_sampler=[[3]], collate_fn=sum):
        assert list(loader) == [3]
    assert training_state.has_workers_left(loader) and list(loader) == [3]
    training_state.end_workers(loader)
    started = []
    undo = training_state.wrap_start_of_workers(lambda each: nullcontext(started.append(each)))
    assert [batch.tolist() for _ in range(2) for batch in loader] == [[0, 1], [2, 3]] * 2
    undo()
    assert started == [loader]


def test_a_module_lists_buffers_that_are_none():
    module = torch.nn.Module()
    table = training_state.buffer_table(module)
    module.register_buffer("cache", None)
    assert table == {"cache": None}
