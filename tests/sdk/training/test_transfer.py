"""How the state gets to the ranks that lack it, with real processes."""

import signal

import pytest

PRELUDE = """
import os, signal, threading, time, psutil, torch, torch.distributed as dist, nvres
from nvres.inprocess import CallWrapper, Wrapper
from nvres.training.peers import Peers
from tests.support.jobs import say
"""


@pytest.mark.parametrize(
    ("ranks", "receivers", "odd", "expected"),
    [
        (3, [0], None, [[1, 0, 8], [2, 0, 7]]),
        (3, [0], 2, [[1, 0, 15]]),
        (5, [0, 2, 3], None, [[1, 0, 15], [1, 3, 15], [4, 2, 15]]),
    ],
    ids=["in stripes", "a holder differs", "few holders"],
)
def test_the_donors_state_goes_only_to_the_ranks_that_lack_it(
    start_job, ranks, receivers, odd, expected
):
    script = f"""
from nvres.training.resume import _kept
relay, moved = Peers.relay, []

def noting_relay(self, tensor, source, targets):
    if tensor.dtype == torch.bfloat16:
        moved.extend([[self.rank, target, tensor.numel()] for target in targets])
    relay(self, tensor, source, targets)

@Wrapper()
def train(call: CallWrapper):
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), torch.nn.Linear(5, 3, bias=False, dtype=torch.bfloat16)
    sign = -1 if call.iteration or rank == {odd} else 1
    model.weight.data = sign * torch.arange(15, dtype=torch.bfloat16).view(5, 3).t()
    model.register_buffer("own", torch.tensor(rank if call.iteration == 0 else -1))
    model.register_buffer("nothing", torch.empty(0))
    if rank in {receivers}:
        _kept.clear()
    resume = nvres.Resume(None, model=model)
    source = resume.restore()
    for step in resume.steps(2):
        dist.barrier()
        if step == 1 and call.iteration == 0:
            if rank == 0:
                raise ValueError("once")
            dist.barrier()
    weight = (model.weight.t().flatten() * (-1 if rank == {odd} else 1)).tolist()
    say(source=source, own=model.own.item(), weight=weight, moved=moved)
    dist.destroy_process_group()

Peers.relay = noting_relay
train()
"""
    job = start_job(PRELUDE + script, ranks=ranks)
    assert job.wait() == [0] * ranks
    said = job.said("source")
    assert [(s["source"], s["own"], s["weight"]) for s in said] == [
        ("peer" if rank in receivers else "memory", rank, [*range(15)]) for rank in range(ranks)
    ]
    moved = [pair for s in said for pair in s["moved"]]
    assert moved == expected


@pytest.mark.parametrize("victim", [0, 2], ids=["sender", "receiver"])
def test_a_kill_in_the_middle_of_a_tensor_frees_the_rank_at_the_other_end(start_job, victim):
    script = f"""
from nvres.training.resume import _kept
exchange = Peers._exchange

def bytes_moved():
    connections = psutil.Process().net_connections("tcp")
    return sum(moved_on(c.fd) for c in connections if c.status == "ESTABLISHED")

def moved_on(descriptor):
    import socket, struct
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    return sum(struct.unpack("120xQQ", info))

def die_midway(before):
    while bytes_moved() < before + (1 << 20):
        pass
    os.kill(os.getpid(), signal.SIGKILL)

def exchange_and_die(self, begin, tensors):
    is_large = any(tensor.numel() == 1 << 26 for tensor in tensors.values())
    if self.size == 3 and self.rank == {victim} and is_large:
        threading.Thread(target=die_midway, args=(bytes_moved(),)).start()
        exchange(self, begin, tensors)
        say(too_late=True)
    exchange(self, begin, tensors)

@Wrapper(soft_timeout=1000, hard_timeout=2000)
def train(call: CallWrapper):
    dist.init_process_group("gloo")
    model = torch.nn.Module()
    model.register_buffer("large", torch.full((1 << 26,), call.iteration + 7, dtype=torch.int32))
    if dist.get_rank() == 2:
        _kept.clear()
    resume = nvres.Resume(None, undo=False, model=model)
    for step in resume.steps(2):
        dist.barrier()
        if step == 1 and call.iteration == 0:
            if dist.get_rank() == 0:
                raise ValueError("once")
            dist.barrier()
    say(size=dist.get_world_size(), values=[model.large.min().item(), model.large.max().item()])
    dist.destroy_process_group()

Peers._exchange = exchange_and_die
train()
"""
    job = start_job(PRELUDE + script, ranks=3)
    assert job.wait() == [-signal.SIGKILL if rank == victim else 0 for rank in range(3)]
    assert not job.said("too_late")
    assert [(s["size"], s["values"]) for s in job.said("size")] == [(2, [7, 7])] * 2
