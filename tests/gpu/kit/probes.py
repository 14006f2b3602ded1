"""What the machine has, and whether NCCL ranks can share a card: `probes.py machine|sharing`.

Each is a process of its own, since a sick driver hangs whoever asks it.
"""

import json
import multiprocessing
import os
import platform
import sys
import tempfile
from multiprocessing.connection import wait

from tests.gpu import ON_STAND_IN

MOST_RANKS = 4
"""Of any scenario, and of the demo."""


def tell(name, value):
    """One at a time, so that a later hang loses none."""
    print("FACT", json.dumps({name: value}), flush=True)


def told(output):
    lines = (line.removeprefix("FACT ") for line in output.splitlines() if line.startswith("FACT "))
    return {name: value for line in lines for name, value in json.loads(line).items()}


def machine():
    tell("Python", f"{platform.python_version()}, {sys.executable}")
    tell("Kernel", f"{platform.release()}, {len(os.sched_getaffinity(0))} cores")
    import pynvml

    try:
        pynvml.nvmlInit()
        tell("Driver", pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        tell("Driver", f"unknown ({error})")
    import torch

    from nvres.torch_private.nccl_environment import version

    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    tell("torch", f"{torch.__version__}, with {cuda}")
    tell("NCCL loaded", ".".join(map(str, version() or ["none"])))
    if ON_STAND_IN:
        tell("Card", "none: this is a rehearsal on the stand-in")
        tell("GPUs", 1)
        return
    if not torch.cuda.is_available():
        tell("GPUs", 0)
        torch.cuda.init()  # Raises with the reason.
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    tell("Card", ", ".join({f"{card.name} ({card.total_memory >> 30} GiB)" for card in cards}))
    tell("GPUs", len(cards))
    assert torch.ones(2, device="cuda").sum().item() == 2


def sharing():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    import torch  # noqa: F401  Once for all ranks. It starts no CUDA, which would spoil the fork.

    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=_share, args=(n, folder), daemon=True) for n in range(MOST_RANKS)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            wait(running, timeout=1)
            if any(rank.exitcode for rank in ranks):
                break
    sys.exit(any(rank.exitcode for rank in ranks))


def _share(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(MOST_RANKS))
    import torch
    import torch.distributed as dist

    from tests.gpu.device import BACKEND, own_device

    device = own_device()
    dist.init_process_group(BACKEND, f"file://{folder}/store", rank=rank, world_size=MOST_RANKS)
    for size in (1, 1 << 20):  # NCCL has another protocol for large messages.
        values = torch.full((size,), rank + 1.0, device=device)
        dist.all_reduce(values)
        assert values.min().item() == values.max().item() == sum(range(MOST_RANKS + 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    {"machine": machine, "sharing": sharing}[sys.argv[1]]()
