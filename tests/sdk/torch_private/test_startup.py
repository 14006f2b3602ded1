"""Fails when torch changes what a quick start relies on."""

import socket
import sys
import threading

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nvres.torch_private import startup
from tests.support.ports import free_port

# Makes certain what is otherwise a race: gloo's thread needs the GIL just as `main` returns.
SCRIPT = """
    import sys, threading
    import torch, torch.distributed as dist
    from tests.support.jobs import say

    entered, leave = threading.Event(), threading.Event()

    def on_gloos_thread(_):
        entered.set()
        leave.wait()

    def main():
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().then(on_gloos_thread)
            dist.send(torch.ones(1), 1)
            entered.wait()
        else:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        sys.setswitchinterval(600)
        leave.set()

    main()
    sys.setswitchinterval(0.005)
    say(returned=True)
"""


def test_a_warm_worker_ends_though_its_ddp_wrapper_outlives_the_group(nvres_run):
    run = nvres_run(SCRIPT, "--nproc-per-node=2")
    assert run.wait() == 0
    assert len(run.said("returned")) == 2


def test_torch_has_no_finalizer_of_its_own_that_ours_would_replace():
    assert not hasattr(DistributedDataParallel, "__del__")


def test_an_early_rank_waits_for_the_listener_and_then_gets_torchs_store(monkeypatch):
    module = sys.modules["torch.distributed.rendezvous"]
    monkeypatch.setattr(module, "_create_c10d_store", module._create_c10d_store)
    startup.await_listener_before_connecting()
    refused, connect, stores = threading.Event(), socket.create_connection, {}

    def noting_refusals(*arguments):
        try:
            return connect(*arguments)
        except ConnectionRefusedError:
            refused.set()
            raise

    def join(rank):
        stores[rank] = next(dist.rendezvous(url, rank, 2))[0]

    monkeypatch.setattr(socket, "create_connection", noting_refusals)
    url = f"tcp://127.0.0.1:{free_port()}"
    early = threading.Thread(target=join, args=[1], daemon=True)
    early.start()
    assert refused.wait(60)
    join(0)
    early.join()
    stores[0].set("key", "value")
    assert stores[1].get("key") == b"value"


def test_numa_binding_is_torchs_own(monkeypatch):
    binding = pytest.importorskip("torch.numa.binding")
    for name in ("gpu_index", "device_index"):
        finder = f"_get_numa_node_index_for_{name}"
        monkeypatch.setattr(binding, finder, lambda **_: 0, raising=False)
    monkeypatch.setattr(
        binding, "_get_allowed_logical_cpu_indices_for_numa_node", lambda numa_node_index: {4, 5}
    )
    assert startup.cpus_near_gpu(1, binding.NumaOptions(binding.AffinityMode.NODE)) == {4, 5}

    def as_from_2_14(*, device_index, numa_options):
        return {device_index}

    monkeypatch.setattr(binding, "_get_logical_cpus_to_bind_to", as_from_2_14)
    assert startup.cpus_near_gpu(1, None) == {1}
