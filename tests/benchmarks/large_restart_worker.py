"""One rank of the benchmark of large restarts: `large_restart_worker.py LAYOUT FAULT ROUNDS`.

With the FAULT "none" it is the plain script, which measures the floor. Times are on the host's
monotonic clock, and a round is one run of the function.
"""

import gc
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nvres
from nvres.inprocess import CallWrapper, Wrapper
from tests.support.jobs import say, take_peak

layout, fault, rounds = sys.argv[1], sys.argv[2], int(sys.argv[3])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH, LAYERS = 2048, 20  # With AdamW's two moments, 1.0 GB.
BATCH = 8 if layout == "fsdp2" else 256
WARM_STEPS = 2
"""DDP rebuilds its buckets in the second step, so the first and last runs take that many."""


def make(layers):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))


def make_with_optimizer():
    model = make(LAYERS)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def build():
    if layout != "fsdp2":
        model, optimizer = outside or make_with_optimizer()
        return nn.parallel.DistributedDataParallel(model), optimizer
    mesh = init_device_mesh("cpu", (SIZE,))
    with torch.device("meta"):
        model = make(LAYERS * SIZE)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.uniform_(parameter.detach().to_local(), -0.03, 0.03)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def take_step(model, optimizer):
    model(torch.randn(BATCH, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def timed(what, function, *arguments):
    began = time.monotonic()
    result = function(*arguments)
    say(took=what, seconds=time.monotonic() - began)
    return result


def copy_state():
    """As cheap as it can be: over gloo to a peer, or for shards within the host."""
    source = torch.ones(WIDTH, WIDTH)
    copies = [torch.empty_like(source) for _ in range(3 * LAYERS)]
    for copy in copies:
        if layout == "fsdp2":
            copy.copy_(source)
        elif RANK < 2:
            dist.recv(copy, 0) if RANK else dist.send(source, 1)


def floor():
    port = int(os.environ["STORE_PORT"])
    store = dist.TCPStore("127.0.0.1", port, SIZE, is_master=RANK == 0)

    def create_group(name):
        dist.is_initialized() and dist.destroy_process_group()
        own = dist.PrefixStore(str(name), store)
        dist.init_process_group("gloo", store=own, rank=RANK, world_size=SIZE)

    create_group("first")
    objects = build()
    for _ in range(WARM_STEPS):
        take_step(*objects)
    for _ in range(rounds):
        timed("step", take_step, *objects)
    say(peak=take_peak())
    del objects
    gc.collect()
    for number in range(rounds):
        dist.barrier()
        timed("copy", copy_state)
        dist.barrier()
        timed("group", create_group, number)
    dist.barrier()


@Wrapper()
def train(call: CallWrapper):
    round = call.iteration
    dist.init_process_group("gloo")
    dist.barrier()
    began = time.monotonic()
    model, optimizer = build()
    say(built=time.monotonic() - began, round=round)
    resume = nvres.Resume(None, model=model, optimizer=optimizer)
    source = resume.restore()
    say(restored=time.monotonic(), round=round, source=source)
    for step in resume.steps(1000):
        if step == WARM_STEPS + round:  # The step that the fault came in is now complete.
            say(stepped=time.monotonic(), round=round)
        if step == WARM_STEPS + round + (WARM_STEPS - 1) * (round == rounds):
            say(peak=take_peak(), round=round)
            dist.barrier()
            if round == rounds:
                break
            if RANK == 1:
                say(fault=time.monotonic(), round=round + 1)
                fault == "kill" and os.kill(os.getpid(), signal.SIGKILL)
                raise RuntimeError("injected")
            dist.barrier()
        take_step(model, optimizer)


outside = make_with_optimizer() if layout == "outside" else None
floor() if fault == "none" else train()
