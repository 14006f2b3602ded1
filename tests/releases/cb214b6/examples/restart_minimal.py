"""Restart in place. One rank fails at step 25, and all carry on from the checkpoint of step 20.

torchrun --standalone --nproc-per-node 4 examples/restart_minimal.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

from nvres import inprocess

CHECKPOINT = Path("restart_minimal.pt")
STEPS = 50

on_gpus = torch.cuda.device_count() >= int(
    os.getenv("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"]
)
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)


@inprocess.Wrapper()
def train(call: inprocess.CallWrapper):
    """Runs again from the top, on every rank, after a fault on any rank."""
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    done = 0
    if CHECKPOINT.exists():
        done, weights = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(weights)
    if rank == 0:
        print(f"run {call.iteration} starts after step {done}")

    for step in range(done + 1, STEPS + 1):
        if step == 25 and rank == dist.get_world_size() - 1 and call.iteration == 0:
            raise RuntimeError("a fault, to show the restart")
        inputs = torch.randn(64, 32, device=device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()

        if step % 10 == 0:
            with call.atomic():  # No restart interrupts this block.
                if rank == 0:
                    torch.save((step, model.state_dict()), f"{CHECKPOINT}.draft")
                    Path(f"{CHECKPOINT}.draft").replace(CHECKPOINT)

    dist.destroy_process_group()
    return rank, loss.item()


if __name__ == "__main__":
    rank, loss = train()
    if rank == 0:
        print(f"finished {STEPS} steps with loss {loss:.4f}")
        CHECKPOINT.unlink()  # So that the example can be run again.
