"""One rank of the restart benchmark: `restart_worker.py LIBRARY CASE ROUNDS`.

Each round trains a 4-layer DDP model for a few steps and then has a fault. The ranks print the
time of the fault and the end of their first step after it, on the host's monotonic clock.
"""

import gc
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

library, case, rounds = sys.argv[1], sys.argv[2], int(sys.argv[3])
me = int(os.environ["RANK"])
gloo_timeout = {"defaults": 10, "tuned": 1}.get(case, 1800)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(32, 256)


def note(what, iteration):
    os.write(1, f"\nTIME {what} {iteration} {time.monotonic()}\n".encode())


def train(iteration, store=None):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    options = {"store": store, "rank": rank, "world_size": size} if store else {}
    patience = timedelta(seconds=gloo_timeout)
    dist.init_process_group("gloo", timeout=patience, **options)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(3):
        optimizer.zero_grad()
        ddp(batch).sum().backward()
        optimizer.step()
        if step == 0:
            note("stepped", iteration)
    if iteration < rounds and library != "floor":
        fault(iteration)
        ddp(batch).sum().backward()


def fault(iteration):
    if case == "kill" and me == 1:
        note("fault", iteration + 1)
        os.kill(os.getpid(), signal.SIGKILL)
    elif case in ("all", "tuned") or (case != "kill" and me == 1):
        note("fault", iteration + 1)
        raise RuntimeError("injected")


def application_store():
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore("127.0.0.1", port, int(os.environ["WORLD_SIZE"]), is_master=me == 0)


if library == "floor":
    store = application_store()
    gc.freeze()
    for iteration in range(rounds + 1):
        train(iteration, dist.PrefixStore(str(iteration), store))
        dist.barrier()
        note("fault", iteration + 1)
        dist.destroy_process_group()
elif library == "nvres":
    from nvres import inprocess

    # Without a checkpoint, the same fault at the same point would stop the job.
    @inprocess.Wrapper()
    def main(handle: inprocess.CallWrapper):
        handle.ping()
        with handle.atomic():
            pass
        train(handle.iteration)

    main()
else:
    from nvidia_resiliency_ext import inprocess

    tick = timedelta(milliseconds=10)
    timers = ("monitor_thread_interval", "monitor_process_interval", "progress_watchdog_interval")
    options = dict.fromkeys((*timers, "last_call_wait"), tick) if case == "tuned" else {}
    store = application_store()
    if case == "tuned":
        gc.freeze()

    @inprocess.Wrapper(store_kwargs={"port": int(os.environ["SECOND_PORT"])}, **options)
    def main(handle: inprocess.CallWrapper = None):
        train(handle.iteration, dist.PrefixStore(str(handle.iteration), store))

    main()
