"""Trains a small GPT on text, byte by byte, and loses no work when you break it.

    nvres-run --nproc-per-node 4 --max-restarts 10 examples/language_model.py
    nvres-top                  # in another terminal: R restarts the job

Break it with `kill -9` on a pid from nvres-top, or with `--fail-every 200` or `--slow-rank 2`.
Stop it with `kill` on nvres-run, and the same command goes on from that step.
The text is Python's own documentation, unless `--text` names a file.
"""

import argparse
import math
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import nvres
from nvres.inprocess import CallWrapper, Wrapper

CONTEXT = 64


class GPT(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)

    @torch.no_grad()
    def write(self, prompt, length):
        tokens = torch.tensor([list(prompt.encode())], device=self.tokens.weight.device)
        for _ in range(length):
            odds = (self(tokens[:, -CONTEXT:])[:, -1] / 0.7).softmax(-1)
            tokens = torch.cat([tokens, odds.multinomial(1)], dim=1)
        return bytes(tokens[0].tolist()).decode(errors="replace")


def windows_of(text):
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return TensorDataset(data.unfold(0, CONTEXT + 1, CONTEXT))


def choose_device():
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


@Wrapper()
def train(options, windows, call: CallWrapper):
    device = choose_device()
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    gpt = GPT(options.width, options.layers).to(device)
    model = DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / options.steps)),
    )
    loader = DataLoader(windows, options.batch, sampler=DistributedSampler(windows))

    resume = nvres.Resume(
        options.checkpoints, every=200, model=model, optimizer=optimizer, schedule=schedule
    )
    source = resume.restore()
    first = resume.step
    if rank == 0:
        print(f"generation {call.iteration} starts at step {first} ({source})", flush=True)

    for step, [batch] in resume.batches(loader, options.steps):
        tokens = batch.to(device).long()
        with nvres.section("augment"):
            if rank == options.slow_rank:
                time.sleep(0.05)
        if rank == dist.get_world_size() - 1 and step - first == options.fail_every:
            raise RuntimeError(f"a fault that --fail-every asked for, at step {step}")
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        nvres.step(work=tokens[:, 1:].numel(), loss=loss)
        if rank == 0 and (step % 50 == 0 or step == options.steps - 1):
            print(f"step {step}: {loss.item() / math.log(2):.2f} bits per byte", flush=True)

    if rank == 0:
        print(repr(gpt.eval().write("The class ", 200)))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a file to learn from")
    parser.add_argument("--checkpoints", default="checkpoints/language_model")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=8, help="windows for each rank and step")
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--fail-every", type=int, metavar="STEPS", help="the last rank raises")
    parser.add_argument("--slow-rank", type=int, metavar="RANK")
    options = parser.parse_args()
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text can't be read: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"--text needs more than {CONTEXT} bytes")
    nvres.watch()
    train(options, windows_of(text))


if __name__ == "__main__":
    main()
