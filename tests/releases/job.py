"""Two ranks, one slow, with one fault. It uses only names that the first release had.

Usage: job.py CHECKPOINTS STEPS [SECONDS_A_STEP]
"""

import json
import sys
import time

import torch
import torch.distributed as dist

import nvres
from nvres.inprocess import CallWrapper, Wrapper


@Wrapper()
def train(folder, steps, pause, call: CallWrapper):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    resume = nvres.Resume(folder, every=40, model=model, optimizer=optimizer)
    source = resume.restore()
    for step in resume.steps(steps):
        with nvres.section("compute"):
            time.sleep(pause * (1 + 2 * dist.get_rank()))
        if (step, call.iteration, dist.get_rank()) == (30, 0, 1):
            raise RuntimeError("a sample fault")
        optimizer.zero_grad()
        loss = model(torch.ones(1, 3) * (step % 3)).square().mean()
        loss.backward()
        optimizer.step()
        nvres.step(loss=loss)
    state = {
        "weights": [each.tolist() for each in model.parameters()],
        "momentum": [each["momentum_buffer"].tolist() for each in optimizer.state.values()],
    }
    if dist.get_rank() == 0:
        print(json.dumps({"source": source, "step": resume.step, "state": state}), flush=True)
    dist.destroy_process_group()


nvres.watch()
train(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]) if sys.argv[3:] else 0)
