"""Who may read what an agent holds, over real sockets."""

import os
import secrets
import socket
import threading
from contextlib import closing, suppress

import pytest

from nvres.agent.snapshots import SnapshotServer
from nvres.link.snapshot_client import SnapshotClient
from nvres.wire import snapshots as wire
from nvres.wire.background import BackgroundCall
from nvres.wire.discovery import memory_file
from nvres.wire.keys import load_keys, parse_key

WRITER, WEIGHTS = wire.Writer("training", 0, 0), b"the weights of a model " * 100


@pytest.fixture
def agent():
    """The URLs for this host and for others, and a request that reads a buffer."""
    name, keys = f"nvres-test/{secrets.token_hex(8)}", load_keys()
    BackgroundCall(SnapshotServer(name, keys).run, "agent")
    os.write(buffer := memory_file(), WEIGHTS)
    with closing(SnapshotClient(f"ipc://@{name}", keys, 60)) as client:
        client.ask(wire.Hold(WRITER, (handle := wire.Handle.of(buffer),)))
        os.close(buffer)
        port = client.ask(wire.Listen("127.0.0.1")).port
        yield client.url, f"tcp://127.0.0.1:{port}", wire.Read(handle.inode, 0, len(WEIGHTS))
        client.ask(wire.Forget("training", 1))


def ask(url, keys, request):
    with closing(SnapshotClient(url, keys, 60)) as client:
        return client.ask(request)


def test_only_the_secret_reads_a_snapshot(agent):
    *urls, read = agent
    others = [load_keys().view_only_text, f"nvres1-secret-{secrets.token_hex(32)}"]
    for url in urls:
        assert ask(url, load_keys(), read).data == WEIGHTS
        for text in others:
            with pytest.raises(PermissionError):
                ask(url, parse_key(text, "a test"), read)


def test_another_host_cannot_have_the_agent_open_a_file(agent):
    with pytest.raises(OSError, match="only the agent's own host"):
        ask(agent[1], load_keys(), wire.Hold(WRITER, (wire.Handle.of(1),)))


def test_a_snapshot_is_encrypted_on_the_wire(agent):
    _, url, read = agent
    seen = bytearray()

    def pass_on(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                seen.extend(data)
                target.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        tapped = f"tcp://127.0.0.1:{tap.getsockname()[1]}"
        answer = BackgroundCall(lambda: ask(tapped, load_keys(), read), "rank")
        far = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
        with tap.accept()[0] as near, far:
            for ends in ((near, far), (far, near)):
                threading.Thread(target=pass_on, args=ends, daemon=True).start()
            assert answer.result(60).data == WEIGHTS
    assert len(seen) > len(WEIGHTS) and b"weights" not in seen
