"""One rank of `bench_gpu_restart`: `gpu_restart_worker.py LIBRARY ROUNDS`.

It prints the times that `restart_worker.py` does, each once the device has caught up.
"""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist

from tests.gpu.device import BACKEND, gpu, own_device

library, rounds = sys.argv[1], int(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = own_device()
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0)  # An aborted step then spoils nothing.
batch = torch.randn(32, 256).to(device)


def note(what, iteration):
    os.write(1, f"\nTIME {what} {iteration} {time.monotonic()}\n".encode())


def step(ddp):
    optimizer.zero_grad()
    ddp(batch).sum().backward()
    optimizer.step()
    gpu.synchronize()


def train(iteration, **group):
    dist.init_process_group(BACKEND, **group)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    step(ddp)
    note("stepped", iteration)
    step(ddp)
    step(ddp)
    return ddp


if library == "floor":
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, is_master=rank == 0)
    gc.freeze()
    for iteration in range(rounds + 1):
        train(iteration, store=dist.PrefixStore(str(iteration), store), rank=rank, world_size=size)
        # Through the store, so that no rank aborts a collective that its peer is still in.
        store.set(f"ready {iteration} {rank}", "")
        store.wait([f"ready {iteration} {peer}" for peer in range(size)])
        if iteration < rounds:
            note("fault", iteration + 1)
            dist.group.WORLD._get_backend(device).abort()
        dist.destroy_process_group()
else:
    from nvres import inprocess

    @inprocess.Wrapper()
    def main(call: inprocess.CallWrapper):
        ddp = train(call.iteration)
        call.ping()
        with call.atomic():  # Without a checkpoint, a fault that repeats is met with a pause.
            pass
        if call.iteration < rounds and rank == size - 1:
            time.sleep(0.05)  # The others are to be inside their collective.
            note("fault", call.iteration + 1)
            raise RuntimeError("injected")
        step(ddp)
        dist.destroy_process_group()

    main()
