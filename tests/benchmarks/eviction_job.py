"""The job of bench_eviction, and of the tests that evict: DDP, paced by sleeping.

`eviction_job.py LOOP STEP_SECONDS STEPS`. The forward pass takes SLOWER times as long where that
variable is set, as on one node, or only on the rank SLOW_RANK if that is set too.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nvres
from nvres.inprocess import Wrapper

LOOP, STEP_SECONDS, STEPS = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])


class Paced(torch.nn.Linear):
    def forward(self, inputs):
        is_slow = os.environ.get("SLOW_RANK") in (None, str(dist.get_rank()))
        time.sleep(STEP_SECONDS * (float(os.environ.get("SLOWER", "1")) if is_slow else 1))
        return super().forward(inputs)


def train():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(Paced(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in nvres.Resume("saved", model=model, optimizer=optimizer).steps(STEPS):
        inputs = torch.randn(4, 8, generator=torch.manual_seed(step * 64 + dist.get_rank()))
        optimizer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            weights = model.module.weight.double().sum().item()
            with Path("steps").open("a") as file:
                print(json.dumps([step, time.monotonic(), weights]), file=file)
    del model
    dist.destroy_process_group()


{"wrapped": Wrapper()(train), "plain": train}[LOOP]()
