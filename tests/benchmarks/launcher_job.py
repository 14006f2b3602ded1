"""The job that bench_launcher times: launcher_job.py RECORD raise|kill FAULTS [wrapped]."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it keeps the group, whose threads can abort the exit.

record, fault, faults = sys.argv[1], sys.argv[2], int(sys.argv[3])


def note(what, generation):
    with open(record, "a") as file:  # noqa: PTH123
        file.write(f"{what} {generation} {time.monotonic()}\n")


def train(generation):
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(20):
        if step == 15 and generation < faults and dist.get_rank() == generation % 4:
            note("fault", generation)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("a fault")
        optimizer.zero_grad()
        model(torch.randn(32, 256)).sum().backward()
        optimizer.step()
        if step == 0 and dist.get_world_size() == 4:
            note("stepped", generation)
    del model  # Freed after its group, DDP can deadlock torch.
    dist.destroy_process_group()


if "wrapped" in sys.argv:
    from nvres.inprocess import CallWrapper, Wrapper

    @Wrapper()
    def main(call: CallWrapper):
        train(call.iteration)

    main()
else:
    train(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
