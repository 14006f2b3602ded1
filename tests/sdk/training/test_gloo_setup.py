"""The gloo group beside a job's NCCL, for which torch's fake back end stands in."""

import signal
import subprocess

import pytest

PRELUDE = """
import os, signal, subprocess, time, torch, torch.distributed as dist, nvres
import torch.testing._internal.distributed.fake_pg
from nvres.inprocess import CallWrapper, Wrapper
from nvres.rank.faults import is_collective_error
from nvres.torch_private import gloo_setup
from nvres.rank.runtime import get_runtime
from nvres.training.peers import Peers
from nvres.wire.errors import NvresError
from tests.support.jobs import idle, say

gloo_setup._CONNECT_SECONDS = gloo_setup._SECOND_LOOK_SECONDS = 2
RANK = int(os.environ["RANK"])

def join():
    store, rank, size = next(dist.distributed_c10d.rendezvous("env://"))
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)

def instead_of_connecting(action):
    build = dist.ProcessGroupGloo.__init__
    dist.ProcessGroupGloo.__init__ = lambda *a, **k: action(lambda: build(*a, **k))

def resume():
    try:
        say(outcome=nvres.Resume(None, model=torch.nn.ReLU()).restore())
    except Exception as error:
        say(outcome=type(error).__name__, text=str(error), collective=is_collective_error(error))
"""


def outcomes(job):
    return [said["outcome"] for said in job.said("outcome")]


def test_an_interface_that_one_host_lacks_is_named_on_every_rank(start_job):
    script = """
join()
if RANK == 1:
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
resume()
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert outcomes(job) == ["NvresError"] * 2
    [text] = {said["text"] for said in job.said("outcome")}
    assert "on rank 1" in text and "names absent0" in text and "; set GLOO_SOCKET_IFNAME" in text


def test_hosts_that_offer_each_other_loopback_are_told_so(start_job):
    if subprocess.run("unshare --net ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs ip, and the right to make a network namespace")
    script = """
import ctypes
join()
# The store's connection is kept, and gloo's sockets are made on a host of their own.
assert ctypes.CDLL(None).unshare(0x40000000) == 0
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
resume()
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert outcomes(job) == ["NvresError"] * 2
    for said in job.said("outcome"):
        assert "which other hosts cannot reach; set GLOO_SOCKET_IFNAME" in said["text"]
        assert not said["collective"]


def test_a_late_rank_is_waited_for_and_the_group_keeps_its_timeout(start_job):
    script = """
join()
if RANK == 1:
    store = dist.PrefixStore("nvres/gloo", dist.distributed_c10d._get_default_store())
    while not store.add("answers", 0):
        time.sleep(0.01)
    time.sleep(3 * gloo_setup._CONNECT_SECONDS)  # The lateness under test.
for peers in (Peers(get_runtime().interrupt), Peers(get_runtime().interrupt, own_group=True)):
    timeout = peers.group._get_backend(torch.device("cpu")).options._timeout
    say(outcome=[peers.gather(RANK), timeout == dist.default_pg_timeout])
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, 0]
    assert outcomes(job) == [[[0, 1], True]] * 4


def test_a_death_while_connecting_is_a_collectives_error(start_job):
    script = """
join()
if RANK == 1:
    # Its address is published, and nothing listens there any more.
    def publish_and_die(*arguments, **options):
        store = arguments[1]
        own = (arguments[0], store.clone(), *arguments[2:])
        gloo_setup.BackgroundCall(lambda: build(*own, **options), "build")
        while not store.check(["0/1"]):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGKILL)
    build, dist.ProcessGroupGloo.__init__ = dist.ProcessGroupGloo.__init__, publish_and_die
else:
    def once_it_is_dead(connect):
        while not os.path.exists("process1.log.code"):
            time.sleep(0.01)
        connect()
    instead_of_connecting(once_it_is_dead)
resume()
"""
    job = start_job(PRELUDE + script, ranks=2)
    assert job.wait() == [0, -signal.SIGKILL]
    [said] = job.said("outcome")
    assert said["collective"] and "GLOO_SOCKET_IFNAME" not in said["text"]


def test_a_restart_while_connecting_is_only_a_restart(start_job):
    script = """
gloo_setup._CONNECT_SECONDS = 1000
if RANK == 2:
    instead_of_connecting(lambda _: os.kill(os.getpid(), signal.SIGKILL))

@Wrapper(soft_timeout=1000, hard_timeout=2000)
def train(call: CallWrapper):
    join()
    say(outcome=[nvres.Resume(None, model=torch.nn.ReLU()).restore(), call.iteration])
    dist.destroy_process_group()

train()
"""
    job = start_job(PRELUDE + script, ranks=3)
    assert job.wait() == [0, 0, -signal.SIGKILL]
    assert outcomes(job) == [["fresh", 1]] * 2
    assert "GLOO_SOCKET_IFNAME" not in job.output
