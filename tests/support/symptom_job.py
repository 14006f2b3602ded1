"""A plain DDP script that does something after each step, as named by its first argument.

The line that a finding should name ends in a comment with that name.
"""

import gc
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

CULPRIT = 1
EVERY = 15


def line_of(name):
    lines = Path(__file__).read_text().split("\n")
    return next(n for n, line in enumerate(lines, 1) if line.endswith(f"  # {name}"))


class SlowDisk:
    def write(self, data):
        time.sleep(0.6 * (len(data) > 100_000))  # save
        return len(data)

    def flush(self):
        pass


class Tracker:
    def __init__(self):
        self.outputs = defaultdict(list)

    def note(self, output):
        self.outputs["loss"].append(float(output.sum().detach()))
        self.outputs["logits"].append(output.detach().repeat(16384, 1))  # leak


class Job:
    def __init__(self, kind):
        self.kind, self.is_culprit = kind, dist.get_rank() == CULPRIT
        self.model = DistributedDataParallel(torch.nn.Linear(16, 4))
        self.tracker, self.cache = Tracker(), {}
        self.rows = [[] for _ in range(6_000_000 * (kind == "gc" and self.is_culprit))]

    def logger(self, step, output):
        if step % EVERY == 0 and self.is_culprit:
            time.sleep(float(os.getenv("PAUSE", "0.4")))  # logger

    def awaited(self, step, output):
        self.logger(step, output)
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    def everyone(self, step, output):
        if step % EVERY == 0:
            time.sleep(0.4)  # everyone

    def gc(self, step, output):
        if step % EVERY == 0 and self.is_culprit:
            gc.collect()  # gc

    def gil(self, step, output):
        if step % EVERY == 0 and self.is_culprit:
            sum(range(40_000_000))  # gil

    def save(self, step, output):
        if step % EVERY == 0:
            if self.is_culprit:
                torch.save(torch.zeros(100_000), SlowDisk())
            dist.barrier()

    def healthy(self, step, output):
        """Evaluation, a cheap save, a pause that comes once, and a cache that fills up."""
        if step % EVERY == 0:
            with torch.no_grad():
                for _ in range(5):
                    time.sleep(0.12)
                    self.model.module(torch.randn(8, 16))
            torch.save(self.model.state_dict(), os.devnull)
        time.sleep(step == 20)
        self.cache[step % 30] = np.ones(400_000)

    def leak(self, step, output):
        if self.is_culprit:
            self.tracker.note(output)

    def workers(self, step, output):
        pass


def train(kind, steps):
    job, step = Job(kind), 0
    optimizer = torch.optim.SGD(job.model.parameters(), lr=0.01)
    options = {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.4)}
    loader = DataLoader(torch.randn(8 * EVERY, 16), 8, **options if kind == "workers" else {})
    while step < steps:
        for batch in loader:  # workers
            time.sleep(float(os.getenv("STEP", "0.02")))
            optimizer.zero_grad()
            output = job.model(batch)
            output.square().mean().backward()
            optimizer.step()
            step += 1
            getattr(job, kind)(step, output)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], int(sys.argv[2]))
    dist.destroy_process_group()
