"""Trains a model that FSDP2 shards, and goes on after a rank is killed, with no checkpoint.

    nvres-run --nproc-per-node 2 --max-restarts 10 examples/sharded_model.py

`kill -9` a pid that it prints, or pass `--kill-at 100`. No other rank has that shard, so it comes
from a snapshot in the memory of the host's agent. The last line is the same as without the kill.
`nvres status` says how many steps a fault would cost now.
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nvres
from nvres.inprocess import CallWrapper, Wrapper

WIDTH = 256


def choose_device():
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def build_model(device):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, WIDTH))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def digest(model):
    """Every rank calls it, since it gathers the shards."""
    weights = torch.cat([each.detach().full_tensor().flatten() for each in model.parameters()])
    return hashlib.sha256(weights.cpu().numpy()).hexdigest()[:16]


@Wrapper()
def train(options, call: CallWrapper):
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    model = build_model(device)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + rank)  # Each rank draws its own data.

    resume = nvres.Resume(None, model=model, optimizer=optimizer)
    source = resume.restore()
    print(f"rank {rank}, pid {os.getpid()}, starts at step {resume.step} ({source})", flush=True)

    for step in resume.steps(options.steps):
        if step == options.kill_at and rank == dist.get_world_size() - 1 and call.iteration == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(128, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        nvres.step(loss=loss)
        if rank == 0 and step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    weights = digest(model)
    if rank == 0:
        print(f"finished {options.steps} steps with weights {weights}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
