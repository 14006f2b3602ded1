"""One case of `bench_gpu_overhead`: `TOOL OPTIMIZER`. A batch size in, a turn's figures out.

On a card the model is a causal transformer of 160 million parameters under bfloat16 autocast. It
recomputes its activations, so that six of these processes fit on the card. On the stand-in it is
tiny, and each sequence of the batch is a kernel that only takes time.
"""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.gpu import ON_STAND_IN
from tests.gpu.device import BACKEND, gpu, own_device, work_for

LAYERS, WIDTH, HEADS, LENGTH, WORDS = (1, 8, 2, 4, 8) if ON_STAND_IN else (12, 1024, 16, 1024, 4096)
TIMED_STEPS = 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens):
        if ON_STAND_IN:
            work_for(0.002 * len(tokens))
            tokens = tokens[:1]
        x = self.words(tokens[:, :-1]) + self.places
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def serve(tool, optimizer_kind):
    device = own_device()
    dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    with device:
        model = Transformer()
    # With no learning, every case computes on the same numbers, and so draws the same power.
    options = {"fused": True} if optimizer_kind == "fused" else {"foreach": True}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, **options)
    parallel = nn.parallel.DistributedDataParallel(model)
    text = torch.randint(WORDS, (256, LENGTH + 1)).to(device)
    places, numbers = iter(DataLoader(range(10**9), batch_size=None)), itertools.count()
    if tool == "resume":
        import nvres

        numbers = nvres.Resume(None, undo=False, model=model, optimizer=optimizer).steps(10**9)

    def train(steps, batch):
        for _ in itertools.islice(numbers, steps):
            first = next(places) % 2
            with torch.autocast("cuda", torch.bfloat16, enabled=not ON_STAND_IN):
                loss = parallel(text[first : first + batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        ended = gpu.Event(enable_timing=True)
        ended.record()
        return ended

    train(11, batch := 1).synchronize()  # DDP waits for the device in its first ten steps.
    print("ANSWER", flush=True)
    for line in sys.stdin:
        if batch != (batch := int(line)):
            gpu.empty_cache()
        began = train(1, batch)  # Not timed: it starts on an idle device.
        ended = train(TIMED_STEPS, batch)
        queued_at = time.perf_counter()
        gpu.synchronize()
        lead = time.perf_counter() - queued_at
        print("ANSWER", began.elapsed_time(ended) / 1000 / TIMED_STEPS, lead, flush=True)


def main(tool, optimizer_kind):
    if tool == "watch":
        import nvres

        nvres.watch()
    if tool == "resume":
        from nvres.inprocess import Wrapper
        from nvres.inprocess.initialize import RetryController

        once = Wrapper(initialize=RetryController(1), soft_timeout=600, hard_timeout=700)
        once(serve)(tool, optimizer_kind)
    else:
        serve(tool, optimizer_kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
