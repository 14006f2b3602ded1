"""The position in the data carries over."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from nvres import Resume
from nvres.training import NvresError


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
