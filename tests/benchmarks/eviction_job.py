"""The job of bench_eviction, and of the tests that evict: DDP, paced by sleeping.

It runs until there is a file `finish`. The forward pass takes SLOWER times as long where that
variable is set, as on one node, or only on the rank SLOW_RANK if that is set too.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import nvres
from nvres.inprocess import Wrapper

STEP_SECONDS = 0.1


class Paced(torch.nn.Linear):
    def forward(self, inputs):
        is_slow = os.environ.get("SLOW_RANK") in (None, str(dist.get_rank()))
        time.sleep(STEP_SECONDS * (float(os.environ.get("SLOWER", "1")) if is_slow else 1))
        return super().forward(inputs)


def build():
    torch.manual_seed(0)
    return Paced(8, 8)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 64 + rank))


def train(options):
    dist.init_process_group("gloo")
    if "sharded" in options:
        from torch.distributed.fsdp import fully_shard  # It takes seconds to import.

        model = fully_shard(build(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(build())
    optimizer, folder = optimizer_of(model), None if "no-folder" in options else "saved"
    for step in nvres.Resume(folder, model=model, optimizer=optimizer).steps(10**9):
        inputs = batch(step, dist.get_rank())
        optimizer.zero_grad()
        (loss := (model(inputs) - inputs).square().mean()).backward()
        dist.all_reduce(finish := torch.tensor(int(Path("finish").exists())))
        optimizer.step()
        if dist.get_rank() == 0:
            with Path("steps").open("a") as file:
                print(json.dumps([step, time.monotonic(), loss.item()]), file=file)
        if finish:
            break
    del model
    dist.destroy_process_group()


def steps_in(folder):
    """Each step that rank 0 has taken: its number, when it ended, and its loss."""
    path = folder / "steps"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


if __name__ == "__main__":
    (Wrapper()(train) if "wrapped" in sys.argv else train)(sys.argv[1:])
