"""Make the store, the model and the optimizer once, so that a restart repeats the least.

torchrun --standalone --nproc-per-node 4 examples/restart_keep_model.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import nvres
from nvres import inprocess

CHECKPOINT = Path("restart_keep_model.pt")
STEPS = 50


@inprocess.Wrapper(
    initialize=inprocess.initialize.RetryController(max_iterations=5),
    health_check=inprocess.health_check.FaultCounter(max_rank_faults=3),
)
def train(store, model, optimizer, device, fail_at, call: inprocess.CallWrapper):
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        # A prefix for each run, so that none reads the addresses of the one before.
        store=dist.PrefixStore(str(call.iteration), store),
        rank=rank,
        world_size=world_size,
    )

    # A fault can leave the ranks a step apart, so all go back to the checkpoint.
    done = 0
    if CHECKPOINT.exists():
        done, weights, moments = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    if rank == 0:
        print(f"run {call.iteration} starts after step {done}")
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for step in range(done, STEPS):
        if step % 10 == 0:
            with call.atomic():  # No restart interrupts this block.
                if rank == 0:
                    state = step, model.state_dict(), optimizer.state_dict()
                    torch.save(state, f"{CHECKPOINT}.draft")
                    Path(f"{CHECKPOINT}.draft").replace(CHECKPOINT)
        if step == fail_at and rank == world_size - 1 and call.iteration == 0:
            raise RuntimeError("a fault, to show the restart")

        # Seeded by the step, so that a repeated step sees the same data.
        generator = torch.Generator().manual_seed(step * world_size + rank)
        inputs = torch.randn(64, 32, generator=generator).to(device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(parallel(inputs), inputs)
        loss.backward()
        optimizer.step()
        nvres.step(number=step + 1, loss=loss)

    dist.destroy_process_group()
    return rank, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store-port", type=int, default=29600, help="a free port on rank 0")
    parser.add_argument("--fail-at", type=int, default=25, help="a step, or -1 for no fault")
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(
        os.getenv("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"]
    )
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)

    is_master = os.environ["RANK"] == "0"
    store = dist.TCPStore(os.environ["MASTER_ADDR"], args.store_port, is_master=is_master)
    torch.manual_seed(0)
    model = torch.nn.Linear(32, 32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    rank, loss = train(store, model, optimizer, device, args.fail_at)
    if rank == 0:
        print(f"finished {STEPS} steps with loss {loss:.6f}")
        CHECKPOINT.unlink()  # So that the example can be run again.


if __name__ == "__main__":
    main()
