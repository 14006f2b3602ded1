"""Bad messages and floods, sent to a real collector."""

import subprocess
import sys
import urllib.request

import msgspec
import pytest
import zmq

from nvres.wire import codec, limits
from nvres.wire.keys import KeyPair, Keys, load_keys
from nvres.wire.operator import Jobs, ListJobs
from nvres.wire.restarts import Hello
from nvres.wire.session import JobRef
from nvres.wire.sockets import Dial
from nvres.wire.telemetry import Health
from nvres_tui.client import Client, WrongKey
from tests.support.cli import nvres, status
from tests.support.collectors import start_collector
from tests.support.ports import free_port
from tests.support.scripts import script, stepping
from tests.support.waiting import until

FLOOD = """
import sys, zmq
from nvres.wire import address, codec, keys, operator, sockets
link = sockets.Dial(zmq.Context(), address.Address.parse(sys.argv[1]), keys.load_keys())
frame = codec.encode(codec.Packet(operator.GetSnapshot(sys.argv[2])))
for sent in range(20_000_000):
    link.socket.send(frame)
    if sent == 5_000:
        print("flooding", flush=True)
"""


def test_each_kind_of_bad_message_is_refused_and_counted():
    port = free_port()
    collector = start_collector("127.0.0.1:0", f"--metrics=127.0.0.1:{port}")
    keys = load_keys()
    with zmq.Context() as context:
        dial = Dial(context, collector.address, keys)
        for parts, why in [
            ([b"\x02junk"], "malformed"),
            ([b"\x63"], "wire version 99"),
            ([b"\x02", b"two parts"], "wire version none"),
        ]:
            dial.socket.send_multipart(parts)
            assert why in codec.decode_answer(dial.socket.recv()).reason
        dial.news()
        dial.socket.send(b"\x02" * (limits.MESSAGE_BYTES + 1))
        until(lambda: "closed" in dial.news())
        dial.close()

    # Knowing the server's public key is not enough.
    stranger = Keys("", "", keys.server_public, KeyPair.of(b"x" * 32))
    with Client(collector.address, stranger) as client, pytest.raises(WrongKey):
        client.ask(ListJobs(), Jobs)

    def counted():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        return 'reason="malformed"} 3' in text and 'reason="wrong_key"} 0' not in text

    until(counted)
    with Client(collector.address) as client:
        assert client.ask(ListJobs(), Jobs).jobs == ()


def test_an_event_from_a_newer_nvres_holds_up_nothing_after_it():
    collector = start_collector()
    ref = JobRef("key", "newer")
    hello = Hello(job=ref, host="h", node="n", incarnation=1, initial_rank=0, world_size=1, pid=1)
    with zmq.Context() as context:
        dial = Dial(context, collector.address, load_keys())
        dial.socket.send(codec.encode(codec.Packet(hello)))
        dial.socket.send(b"\x02" + msgspec.msgpack.encode([{"type": "Novelty"}, 1, 0, 1, 0]))
        dial.socket.send(codec.encode(codec.Packet(Health("later", "fail"), 2, 0, 2)))
        until(lambda: "check later failed" in nvres("events")[1])
        dial.close()


def test_a_job_restarts_during_a_flood_and_never_for_a_view_only_key(start_job, monkeypatch):
    collector = start_collector()
    env = {"NVRES_COLLECTOR": str(collector.address)}
    job = start_job(script("pass", "until_file='stop'"), ranks=2, env=env)
    job.until(lambda: len(stepping(job, 0)) == 2)
    command = [sys.executable, "-c", FLOOD, str(collector.address), status()["run"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as flood:
        flood.stdout.readline()
        restarted = nvres("restart", "--yes")[0], flood.poll()
        flood.kill()
    assert restarted == (0, None)

    monkeypatch.setenv("NVRES_KEY", load_keys().view_only_text)
    code, _, error = nvres("restart", "--yes")
    assert (code, "view-only" in error, status()["generation"]) == (1, True, 1)
