import os
import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from nvres.agent.loop import MasterPort
from nvres.training.runner.runner import run_ranks
from nvres.wire.address import reserved_port


def is_held(port):
    with socket.socket() as other:
        try:
            other.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


def test_a_reserved_port_is_silent_and_held_until_a_store_serves_there():
    with reserved_port() as port:
        assert is_held(port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        store = dist.TCPStore("127.0.0.1", port, is_master=True, timeout=timedelta(seconds=60))
        assert store.add("count", 2) == 2


def test_each_launch_has_its_own_port():
    ports = MasterPort()
    first = ports.for_launch(0)
    assert ports.for_launch(0) == first and is_held(first)
    second = ports.for_launch(1)
    assert second != first and is_held(second)


def test_the_runner_holds_its_port_while_the_ranks_start():
    assert run_ranks(lambda: is_held(int(os.environ["MASTER_PORT"])), 1, None, "spawn")
