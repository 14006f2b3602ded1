import socket
import sys
import threading

import torch.distributed as dist

from nvres.torch_private import store_dial
from tests.support.ports import free_port


def test_an_early_rank_waits_for_the_listener_and_then_gets_torchs_store(monkeypatch):
    module = sys.modules["torch.distributed.rendezvous"]
    monkeypatch.setattr(module, "_create_c10d_store", module._create_c10d_store)
    store_dial.await_listener_before_connecting()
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
