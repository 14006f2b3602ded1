"""An agent sends its host's routine pulses as one message, and holds back nothing else."""

import socket
import time
from contextlib import closing

from nvres.link import relay
from nvres.wire import batches, codec
from nvres.wire.keys import load_keys
from nvres.wire.nodes import NodeHello
from nvres.wire.session import JobRef
from nvres.wire.telemetry import Pulse
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send
from nvres_collector.server.peer_socket import PeerSocket

STAGGERED = """
    import os, time, nvres
    from tests.support.jobs import idle
    time.sleep(0.3 * int(os.environ["RANK"]))
    nvres.init()
    idle()
"""


def test_ranks_that_began_at_different_moments_pulse_in_one_message(start_job):
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    core, together = Collector("c", time.monotonic(), standalone=True), []

    def serve_one_message():
        packets = [(peer, codec.decode_packet(frame)) for peer, frame, _ in server.receive(1, 1)]
        for peer, packet in packets:
            core.receive(peer, packet, time.monotonic(), may_control=True)
        for action in core.flush():
            if isinstance(action, Send):
                server.send(action.peers, codec.encode(action.message))
        server.flush()
        if len({peer for peer, packet in packets if isinstance(packet.body, Pulse)}) == 3:
            together.append(packets)
        return len(together) >= 3

    with closing(PeerSocket(listener, load_keys())) as server:
        start_job(STAGGERED, ranks=3, env={"NVRES_COLLECTOR": address}).until(serve_one_message)


def test_any_other_frame_goes_at_once_behind_the_pulses_that_wait(monkeypatch, tmp_path):
    monkeypatch.setattr(relay, "_BATCHING_SECONDS", 3600)
    listener = socket.socket(socket.AF_UNIX)
    relay.listen_for_ranks(listener, NodeHello(job=JobRef("k", "j"), host="h", node=tmp_path.name))
    agent, rank = relay.Relay(listener, load_keys()), batches.new_link_id()
    with closing(agent.server):
        agent.add(rank, b"pulse", can_wait=True)
        assert list(agent.take_batches()) == []
        agent.add(rank, b"fault", can_wait=False)
        [batch] = agent.take_batches()
    assert batches.unpack_batch(batch) == ((rank, b"pulse"), (rank, b"fault"))
