"""See which rank is slow. Two lines are all that nvres adds to an ordinary DDP script.

torchrun --standalone --nproc-per-node 4 examples/quickstart.py
nvres-top    # in a second terminal
"""

import os
import sys
import time

import torch
import torch.distributed as dist

import nvres

nvres.watch()

if "WORLD_SIZE" not in os.environ:
    sys.exit(__doc__)
ranks_here = int(os.getenv("LOCAL_WORLD_SIZE") or os.environ["WORLD_SIZE"])
on_gpus = torch.cuda.device_count() >= ranks_here
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

layer = torch.nn.Linear(256, 256).to(device)
# Something to find: the last rank's forward pass takes three times as long.
delay = 0.12 if dist.get_rank() == dist.get_world_size() - 1 else 0.04
layer.register_forward_hook(lambda *_: time.sleep(delay))
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1000):
    inputs = torch.randn(64, 256, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs).backward()
    optimizer.step()

del model  # DDP that outlives its group can deadlock when it is freed.
dist.destroy_process_group()
