"""The loaders. Each gives four batches an epoch."""

import random
from itertools import islice

import numpy as np
import torch
from torch.utils import data

WIDTH, BATCH, BATCHES = 6, 4, 4


def sample(number):
    noise = random.random() + np.random.rand() + torch.rand(()).item()
    return torch.linspace(-1, 1, WIDTH).mul(number + noise).sin()


class Augmented(data.Dataset):
    def __init__(self, size):
        self.size, self.jitter = size, np.random.default_rng(1)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index + self.jitter.random())


class Stream(data.IterableDataset):
    def __init__(self, kind, rank):
        self.kind, self.epoch = kind, 0
        self.numbers = [100 * rank + n for n in range(BATCH * BATCHES)]

    def __iter__(self):
        self.epoch += 1
        if self.kind == "shuffled_in_place":
            random.shuffle(self.numbers)
        numbers = list(self.numbers)
        if self.kind == "stream":
            random.shuffle(numbers)
        if self.kind == "counting_stream":
            random.Random(self.epoch).shuffle(numbers)
        if worker := data.get_worker_info():
            numbers = numbers[worker.id :: worker.num_workers]
        while numbers:
            reach = min(6, len(numbers)) if self.kind == "shuffle_buffer" else 1
            yield sample(numbers.pop(int(torch.randint(reach, ()))))


class Share:
    def __init__(self, batches, rank, size):
        self.batches, self.rank, self.size = batches, rank, size

    def __iter__(self):
        return islice(self.batches, self.rank, None, self.size)


def loader_for(plan, rank, size):
    workers = {"num_workers": plan.workers, "persistent_workers": plan.persistent}
    own, whole = Augmented(BATCH * BATCHES), Augmented(BATCH * BATCHES * size)
    if plan.data in ("distributed", "script_sets_epoch"):
        sampler = data.DistributedSampler(whole, size, rank)
        return data.DataLoader(whole, BATCH, sampler=sampler, **workers)
    if plan.data == "shared_shuffle":
        batches = data.BatchSampler(data.RandomSampler(whole), BATCH, drop_last=False)
        return data.DataLoader(whole, batch_sampler=Share(batches, rank, size), **workers)
    if plan.data in ("shuffled", "own_generator"):
        generator = torch.Generator().manual_seed(rank) if plan.data == "own_generator" else None
        return data.DataLoader(own, BATCH, shuffle=True, generator=generator, **workers)
    return data.DataLoader(Stream(plan.data, rank), BATCH, **workers)
