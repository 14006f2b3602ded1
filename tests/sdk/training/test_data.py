"""The position in the data carries over."""

import itertools
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nvres import Resume
from nvres.training import NvresError
from tests.sdk.training.helpers import names
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("NVRES_DISABLE", "1")


class Noisy(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.reads += 1
        return index + torch.rand(()) / 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(11.0))


def take(folder, loader, total):
    torch.manual_seed(3)
    batches = Resume(folder, model=nn.Linear(1, 1)).batches(loader, total)
    return [(step, batch.tolist(), torch.rand(()).item()) for step, batch in batches]


@pytest.mark.parametrize(
    "loader",
    [DataLoader(Noisy(), 3, shuffle=True), DataLoader(Stream(), 3), list(torch.rand(4, 3))],
    ids=["shuffled and augmented", "a stream", "a list"],
)
def test_stopping_at_any_step_changes_no_batch(tmp_path, loader):
    pieces = [take(tmp_path, loader, total) for total in range(1, 11)]
    assert list(itertools.chain(*pieces)) == take(None, loader, 10)


class Marked(Noisy):
    """Its reads leave a mark on the disk, since they happen in workers."""

    def __init__(self, log):
        self.log = log

    def __getitem__(self, index):
        with self.log.open("a") as file:
            file.write(".")
        return index + random.random() / 2


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_go_on_with_their_own_random_numbers_and_read_little_again(tmp_path, persistent):
    def loader():
        workers = {"num_workers": 2, "persistent_workers": persistent, "prefetch_factor": 1}
        return DataLoader(Marked(tmp_path / "reads"), shuffle=True, **workers)

    torch.manual_seed(3)
    nn.Linear(1, 1)
    plain = itertools.chain.from_iterable(itertools.repeat(loader()))
    expected = [(n, next(plain).tolist(), torch.rand(()).item()) for n in range(44)]
    pieces = take(tmp_path / "saved", loader(), 30)
    (tmp_path / "reads").unlink()
    pieces += take(tmp_path / "saved", loader(), 33)
    assert len((tmp_path / "reads").read_text()) == 3 + 2
    assert pieces + take(tmp_path / "saved", loader(), 44) == expected


def test_a_loader_is_left_as_it_was_and_may_be_read_by_the_script_too():
    loader = DataLoader(Noisy(), 3, shuffle=True, num_workers=1, persistent_workers=True)
    before = {name: value for name, value in vars(loader).items() if name != "_iterator"}
    take(None, loader, 2)
    assert before.items() <= vars(loader).items() and loader.sampler.generator is None
    assert sorted(int(value) for batch in loader for value in batch) == list(range(11))


def test_workers_that_the_script_has_started_with_a_look_at_a_batch(tmp_path):
    def peek_and_take(folder, total):
        loader = DataLoader(Noisy(), 3, shuffle=True, num_workers=1, persistent_workers=True)
        torch.manual_seed(0)
        next(iter(loader))
        return take(folder, loader, total)

    assert peek_and_take(tmp_path, 6) + peek_and_take(tmp_path, 9) == peek_and_take(None, 9)


def test_a_loader_that_cannot_give_its_batches_again_is_told_of(tmp_path, warnings):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().random(9))

    take(tmp_path, DataLoader(Unseeded()), 2)
    assert [step for step, *_ in take(tmp_path, DataLoader(Unseeded()), 11)] == list(range(2, 11))
    [warning] = warnings()
    assert "did not give batch 1 of epoch 0 again" in warning


def test_another_loader_begins_at_its_first_batch_and_the_same_one_goes_on():
    resume, first = Resume(None, model=nn.Linear(1, 1)), "abcd"
    loops = (first, 1), (first, 3), ("wxyz", 5)
    assert "".join(batch for loop in loops for _, batch in resume.batches(*loop)) == "abcwx"


@pytest.mark.parametrize(("offset", "epochs"), [(None, [0, 1, 2]), (5, [5, 6, 7])])
def test_set_epoch_is_called_unless_the_script_does_that(offset, epochs):
    class Loader:
        epoch = -1

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    resume, loader, seen = Resume(None, model=nn.Linear(1, 1)), Loader(), []
    for epoch in resume.epochs(3):
        if offset:
            loader.set_epoch(epoch + offset)
        seen += [batch for _, batch in resume.batches(loader)]
    assert seen == epochs


@pytest.mark.filterwarnings("ignore")
def test_a_batch_may_be_of_any_kind():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    batches = [torch.eye(2).to_sparse_csr(), jagged, np.array([None]), {"a": [object()]}, None]
    assert len(list(Resume(None, model=nn.Linear(1, 1)).batches(batches, 5))) == 5


def test_a_restart_passes_over_the_loaders_that_its_epoch_is_done_with(tmp_path):
    def run(folder, stop):
        resume = Resume(folder, 1, model=nn.Linear(1, 1))
        for _ in resume.epochs(2):
            for loader in ("ab", "xyz"):
                for step, batch in resume.batches(loader):
                    if step == stop:
                        until(lambda: names(folder)[-1:] == [f"step-{stop:09d}"])
                        return
                    until(lambda: "nvres-checkpoint" not in str(threading.enumerate()))
                    yield batch

    assert "".join([*run(tmp_path, 3), *run(tmp_path, None)]) == "abxyzabxyz"


def test_a_validation_loader_s_persistent_workers_draw_their_seed_only_once(tmp_path):
    def draws(folder, total):
        torch.manual_seed(0)
        validation = DataLoader(range(2), num_workers=1, persistent_workers=True)
        steps = Resume(folder, model=nn.Identity()).steps(total) if folder else range(total)
        return [(len(list(validation)), torch.rand(()).item()) for _ in steps]

    assert draws(tmp_path, 2) + draws(tmp_path, 4) == draws(None, 4)


def test_each_epoch_has_every_sample_in_a_new_order():
    steps = take(None, DataLoader(Noisy(), 3, shuffle=True), 8)
    samples = [int(value) for _, batch, _ in steps for value in batch]
    assert sorted(samples[:11]) == sorted(samples[11:]) == list(range(11))
    assert samples[:11] != samples[11:]


def test_batches_that_are_done_are_not_read_again(tmp_path):
    take(tmp_path, DataLoader(Noisy(), 1), 9)
    data = Noisy()
    take(tmp_path, DataLoader(data, 1), 10)
    assert data.reads == 2


def test_epochs_go_on_from_the_middle_of_one(tmp_path):
    take(tmp_path, list(torch.arange(3)), 4)
    resume = Resume(tmp_path, model=nn.Linear(1, 1))
    seen = [(epoch, *pair) for epoch in resume.epochs(3) for pair in resume.batches("abc")]
    assert seen == [(1, 4, "b"), (1, 5, "c"), (2, 6, "a"), (2, 7, "b"), (2, 8, "c")]


def test_a_step_left_by_break_counts():
    resume, seen = Resume(None, model=nn.Linear(1, 1)), []
    for epoch in resume.epochs(2):
        for step, batch in resume.batches("abc"):
            seen.append((epoch, step, batch))
            if batch == "b":
                break
    assert seen == [(0, 0, "a"), (0, 1, "b"), (1, 2, "a"), (1, 3, "b")]


@pytest.mark.parametrize(
    ("loader", "total", "message"),
    [([], 1, "gave no batch"), (iter([1]), 1, "no iterator"), ([1], None, "either a total")],
)
def test_a_loop_that_cannot_work_says_why(loader, total, message):
    with pytest.raises(NvresError, match=message):
        take(None, loader, total)
