"""A plain torch script that commits one fault, at a given rank and step. It does not know of nvres.

    faulty_job.py FAULT LAYOUT RANK STEP FOLDER

The line that a finding should name ends in `# <- FAULT`. The file FOLDER/began gets the time at
which the fault began. Once FOLDER/dumps exists, each rank writes its flight recorder there.
"""

import ctypes
import gc
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, Dataset

from tests.support import layout_job

FAULT, LAYOUT = sys.argv[1:3]
CULPRIT, FIRST_STEP, FOLDER = int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5])
RANK = int(os.environ["RANK"])
IS_CULPRIT = RANK == CULPRIT
BATCH = 8
STEP_SECONDS = 0.02 if LAYOUT == "ddp=4" else 0.1
HEALTHY_SECONDS = 10
SO_ATTACH_FILTER = 26
kept, outputs = [], []


def begin(anew=False):
    if anew or not (FOLDER / "began").exists():
        (draft := FOLDER / f"began.{os.getpid()}").write_text(str(time.monotonic()))
        draft.rename(FOLDER / "began")


def dump_when_asked():
    while not (FOLDER / "dumps").exists():
        time.sleep(0.2)
    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
    # NCCL's dumps list their groups. Gloo's do not, and torch's analyser then ends in a KeyError.
    dump["pg_config"] = {
        name: {
            "name": name,
            "desc": group.group_desc,
            "ranks": str(dist.get_process_group_ranks(group)),
        }
        for group, name in dist.distributed_c10d._world.pg_names.items()
    }
    (draft := FOLDER / f"dump.{RANK}").write_bytes(pickle.dumps(dump))
    draft.rename(FOLDER / "dumps" / f"trace_{RANK}")


# What the culprit alone does, once.


def blocked(*_):
    threading.Event().wait()  # <- blocked


def spinning():
    while not kept: pass  # fmt: skip  # noqa: E701  # <- spinning


def holds_gil():
    ctypes.PyDLL(None).sleep(3600)  # <- holds_gil


def too_late():
    time.sleep(3600)  # <- too_late


def lone_barrier():
    dist.barrier()  # <- lone_barrier


def leaves():
    sys.exit(0)  # <- leaves


def hidden_error():
    try:
        raise ValueError("label out of range")  # <- hidden_error
    finally:
        dist.barrier()


def prompt():
    os.dup2(os.pipe()[0], 0)  # Stands in for a terminal at which nobody types.
    breakpoint()  # <- prompt


def raises():
    raise KeyError("no such sample")  # <- raises


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)  # <- segfault


def exits():
    sys.exit(3)  # <- exits


ALONE = (
    blocked, spinning, holds_gil, too_late, lone_barrier, leaves, hidden_error, prompt, raises,
    killed, segfault, exits,
)  # fmt: skip


# What all ranks do together, once.


def other_size():
    dist.all_reduce(torch.ones(300 if IS_CULPRIT else 100))  # <- other_size


def skips_group():
    if IS_CULPRIT:
        threading.Event().wait()  # <- skips_group
    dist.new_group()


def polling():
    while not (FOLDER / "never").exists(): time.sleep(0.1)  # fmt: skip  # noqa: E701  # <- polling


def dead_link():
    """The sockets of a new group drop all that arrives, as behind a switch that has failed."""
    before = {each.fd for each in psutil.Process().net_connections("tcp")}
    group = dist.new_group()
    dist.barrier()
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    for descriptor in {each.fd for each in psutil.Process().net_connections("tcp")} - before:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
    dist.barrier()
    dist.all_reduce(torch.ones(100), group=group)


TOGETHER = (other_size, skips_group, polling, dead_link)


# What happens at every step from the first on. `age` counts those steps.


def slow(age):
    if IS_CULPRIT and age == 0:
        layout_job.Block.seconds *= 2


def slow_logger(age):
    if IS_CULPRIT and age % 40 == 0:
        time.sleep(1)  # <- slow_logger


def collections(age):
    if IS_CULPRIT and age == 0:
        kept.extend([] for _ in range(3_000_000))
    if IS_CULPRIT and age % 40 == 0:
        gc.collect()  # <- collections


def leak(age):
    if IS_CULPRIT:
        outputs.append(torch.ones(250_000))  # <- leak


def fatal_leak(age):
    leak(age)
    if len(outputs) == 300:  # Stands in for the kernel's out-of-memory killer.
        begin(anew=True)
        killed()


LASTING = (slow, slow_logger, collections, leak, fatal_leak)


class Samples(Dataset):
    def __len__(self):
        return BATCH * (FIRST_STEP if FAULT == "short_shard" and IS_CULPRIT else 100_000)

    def __getitem__(self, index):
        step, sample = index // BATCH, torch.randn(layout_job.WIDTH)
        if FAULT == "stuck_worker" and IS_CULPRIT and step == FIRST_STEP:
            threading.Event().wait()  # <- stuck_worker
        if FAULT == "slow_input" and step >= FIRST_STEP:
            time.sleep(0.01)
        if FAULT == "bad_sample" and IS_CULPRIT and step == FIRST_STEP:
            sample[0] = float("nan")
        return sample


def slow_link(_, bucket):
    def arrive(future):
        time.sleep(0.08 * (FOLDER / "began").exists())  # Stands in for time on the wire.
        return future.value()[0] / dist.get_world_size()

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(arrive)


def forward(model, batch, step):
    if FAULT == "no_averaging" and step >= FIRST_STEP:
        return model.module(batch)  # <- no_averaging
    return model(batch)


def evaluate_and_save(model):
    with torch.no_grad():
        for _ in range(100):
            model.module(torch.randn(BATCH, layout_job.WIDTH))
    torch.save(model.state_dict(), FOLDER / "model.pt")


def inject(model, step):
    faults = {each.__name__: each for each in (*ALONE, *TOGETHER, *LASTING)}
    fault, age = faults.get(FAULT), step - FIRST_STEP
    if age == 0:
        begin()
    if fault in LASTING and age >= 0:
        fault(age)
    elif age == 0 and (fault in TOGETHER or (fault in ALONE and IS_CULPRIT)):
        fault()
    elif age == 0 and FAULT == "blocked_layer" and IS_CULPRIT:
        model[1].register_forward_pre_hook(blocked)
    elif age == 0 and FAULT == "evaluation":
        if RANK == 0:
            evaluate_and_save(model)
        dist.barrier()


def join():
    if FAULT == "wrong_world":
        begin()
        dist.init_process_group("gloo", rank=RANK, world_size=8)  # <- wrong_world
    # On a busy machine, start-up needs a longer timeout than the one that is to run out.
    dist.init_process_group("gloo")
    if FAULT == "too_late":
        return dist.new_group(timeout=timedelta(seconds=6))
    return None


def main():
    threading.Thread(target=dump_when_asked, daemon=True).start()
    group = join()
    sizes = {name: int(size) for name, size in (each.split("=") for each in LAYOUT.split(","))}
    if list(sizes) == ["ddp"]:
        model = layout_job.build(None, {})
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        run, passes = None, 1
    else:
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        model = layout_job.build(mesh, sizes)
        run, passes = layout_job.passes(model, mesh, sizes)
    if FAULT == "slow_link":
        model.register_comm_hook(None, slow_link)
    layout_job.Block.seconds = STEP_SECONDS / 2 / passes
    torch.manual_seed(RANK)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"} if "worker" in FAULT else {}
    for step, batch in enumerate(DataLoader(Samples(), BATCH, **workers)):
        if FAULT in ("none", "evaluation") and step * STEP_SECONDS >= HEALTHY_SECONDS:
            break
        inject(model, step)
        optimizer.zero_grad()
        if run:
            run()
        else:
            forward(model, batch, step).square().mean().backward()
        optimizer.step()
    dist.barrier()  # <- short_shard
    dist.destroy_process_group()


main()
