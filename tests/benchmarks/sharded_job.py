"""The job of bench_sharded: a transformer under FSDP2, whose state one of three tools keeps.

Each tool is imported only where it is used, so that none pays for loading another.
"""

import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

TOOL, EVERY, ROUNDS, BLOCK = sys.argv[1], *map(int, sys.argv[2:])
"""With ROUNDS, blocks of steps with and without the tool take turns. Else it trains for ever."""
WIDTH, LAYERS, CONTEXT, BATCH = 384, 6, 64, 8
SAVED = Path("saved").absolute()


def record(**facts):
    if dist.get_rank() == 1:
        with Path("records").open("a") as file:
            print(json.dumps({"time": time.monotonic(), "pid": os.getpid(), **facts}), file=file)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.tokens(tokens[:, :-1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=self.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def take_step(self):
        """Returns the CPU time of forward and backward, which follows the machine's speed."""
        began = time.thread_time()
        self.model(torch.randint(256, (BATCH, CONTEXT + 1))).backward()
        cpu = time.thread_time() - began
        self.optimizer.step()
        self.optimizer.zero_grad()
        return cpu

    def alternate(self, **loops):
        """Each loop yields a block's steps. The first round only warms up."""
        for number in range(ROUNDS + 1):
            for name, loop in loops.items():
                began = time.monotonic()
                cpu = [self.take_step() for _ in loop()]
                if number:
                    seconds = time.monotonic() - began
                    record(loop=name, steps=len(cpu), seconds=seconds, cpu=sum(cpu))

    def state(self, step):
        """Its tensors are the live ones, so it can be loaded in place."""
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer["state"], "step": torch.tensor(step)}


class AsyncSave:
    def __init__(self, training):
        from torch.distributed import checkpoint

        self.training, self.checkpoint, self.saving = training, checkpoint, None
        self.group = dist.new_group()  # Its thread's collectives must not mix with the model's.

    def folders(self):
        return sorted(path.parent for path in SAVED.glob("*/.metadata"))

    def restore(self):
        state = self.training.state(0)
        if folders := self.folders():
            self.checkpoint.load(state, checkpoint_id=folders[-1])
        return int(state["step"])

    def save(self, step):
        self.wait()
        self.saving = self.checkpoint.async_save(
            self.training.state(step), checkpoint_id=SAVED / f"{step:09}", process_group=self.group
        )
        self.saving.add_done_callback(lambda _: self.on_saved(step))

    def on_saved(self, step):
        record(saved=step)
        for folder in self.folders()[:-2] if dist.get_rank() == 0 else ():
            shutil.rmtree(folder)

    def wait(self):
        if self.saving:
            self.saving.result()


class FlashCheckpoint:
    """DLRover's engine, saving to memory alone. The checkpointer around it takes only FSDP1."""

    def __init__(self, training):
        from dlrover.python.common.storage import PosixDiskStorage
        from dlrover.trainer.torch.flash_checkpoint.fsdp_engine import FsdpCheckpointEngine

        self.training, self.engine = training, FsdpCheckpointEngine(str(SAVED), PosixDiskStorage())

    def as_shards(self, state):
        """It looks for plain tensors on rank 0, and torch now spreads them over the ranks."""
        if isinstance(state, dict):
            return {key: self.as_shards(value) for key, value in state.items()}
        if isinstance(state, DTensor):
            return state
        return DTensor.from_local(state.view(1), self.training.mesh, [Shard(0)])

    def restore(self):
        from torch.distributed.checkpoint import load

        state = self.training.state(0)
        if reader := self.engine.load():
            load(self.as_shards(state), storage_reader=reader)
        return int(state["step"])

    def save(self, step):
        paths = {"model_states": str(SAVED / str(step))}
        if self.engine.save_to_memory(step, self.as_shards(self.training.state(step)), paths):
            record(saved=step)

    def wait(self):
        pass


def with_checkpoints(tool):
    # The agent's store keeps the last attempt's keys, on which a plain env:// can fail.
    store = Path(f"store-{os.environ['TORCHELASTIC_RESTART_COUNT']}").absolute()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
    training, numbers = Training(), itertools.count()
    saver = tool(training)

    def saving():
        saver.save(next(numbers))
        yield from range(BLOCK)
        saver.wait()

    if ROUNDS:
        training.alternate(plain=lambda: range(BLOCK), saving=saving)
        return
    for step in itertools.count(saver.restore() + 1):
        record(step=step, cpu=training.take_step())
        if step % EVERY == 0:
            saver.save(step)


def with_snapshots():
    import nvres

    dist.init_process_group("gloo")
    training = Training()
    resume = nvres.Resume(None, model=training.model, optimizer=training.optimizer)
    resume.restore()
    # Kills are timed from a snapshot, and nothing public says when one was taken.
    schedule = resume._attempt._snapshots.schedule
    due = schedule.due
    for step in resume.steps(10**9):
        if schedule.due != due and schedule.is_measured:
            record(saved=step)
        due = schedule.due
        record(step=step + 1, cpu=training.take_step())


def snapshots_in_turns():
    """The interval is fixed, since the other blocks' time would pass for slow steps."""
    import nvres

    dist.init_process_group("gloo")
    training = Training()

    def loop(name, every):
        """A Resume is known by its objects' names, so each needs its own."""
        os.environ["NVRES_SNAPSHOT_EVERY"] = str(every)
        resume = nvres.Resume(None, **{name: training.model}, optimizer=training.optimizer)
        resume.restore()
        return lambda: resume.steps(resume.step + BLOCK)

    training.alternate(plain=lambda: range(BLOCK), resume=loop("a", 0), saving=loop("b", EVERY))


if TOOL == "wrapper":
    from nvres.inprocess import Wrapper

    Wrapper()(snapshots_in_turns if ROUNDS else with_snapshots)()
elif TOOL == "resume":
    with_snapshots()
else:
    with_checkpoints({"async_save": AsyncSave, "dlrover": FlashCheckpoint}[TOOL])
