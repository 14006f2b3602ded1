"""Batches on a real socket: several peers on one connection, and one peer on several."""

from contextlib import closing

import pytest
import zmq

from nvres.wire import batches, limits
from nvres.wire.address import Address
from nvres.wire.keys import load_keys, parse_key
from nvres.wire.sockets import Dial
from nvres_collector.server.peer_socket import PeerSocket
from tests.support.waiting import until

A, B = batches.new_link_id(), batches.new_link_id()


@pytest.fixture
def peer_socket():
    listener = Address("127.0.0.1", 0).listen()
    address, context, dials = Address(*listener.getsockname()), zmq.Context(), []

    def send(frames, count, keys=None):
        """From a new connection. Returns it, and what the socket makes of the frames."""
        dials.append(dial := Dial(context, address, keys or load_keys()))
        until(lambda: list(peer_socket.receive(0, 10)) or "open" in dial.news())
        for frame in frames:
            dial.socket.send(frame)
        heard = []
        until(lambda: heard.extend(peer_socket.receive(0, 512)) or len(heard) >= count)
        return dial, heard

    with closing(PeerSocket(listener, load_keys())) as peer_socket:
        peer_socket.send_to_it = send
        yield peer_socket
    context.destroy(linger=0)


def test_a_host_gets_one_message_and_a_peer_is_answered_where_it_last_spoke(peer_socket):
    agent, heard = peer_socket.send_to_it([batches.pack([(A, b"a"), (B, b"b")])], 2)
    assert heard == [(A, b"a", True), (B, b"b", True)]
    peer_socket.send([A, B], b"order")
    peer_socket.send([B], b"ack")
    peer_socket.flush()
    assert batches.unpack_deliveries(agent.socket.recv()) == (((A, B), b"order"), ((B,), b"ack"))
    own, _ = peer_socket.send_to_it([batches.pack([(B, b"b")])], 1)
    peer_socket.send([A, B], b"next")
    peer_socket.flush()
    assert batches.unpack_deliveries(agent.socket.recv()) == (((A,), b"next"),)
    assert batches.unpack_deliveries(own.socket.recv()) == (((B,), b"next"),)


def test_each_rank_may_send_a_message_of_full_size_or_many_small_ones(peer_socket):
    frames = [(A, b"a" * batches.MOST_FRAME_BYTES), *[(B, b"b" * 1000)] * 300, *[(A, b"")] * 600]
    packed = list(batches.pack_within_limits(frames))
    assert max(map(len, packed)) <= limits.MESSAGE_BYTES
    assert [each[:2] for each in peer_socket.send_to_it(packed, len(frames))[1]] == frames


def test_a_damaged_batch_or_a_viewers_speaks_for_no_peer(peer_socket):
    batch, viewer = batches.pack([(A, b"a")]), parse_key(load_keys().view_only_text, "the test")
    for frame, keys, passed_on in ((batch[:-1], None, batch[:-1]), (batch, viewer, b"a")):
        [(peer, heard, may_control)] = peer_socket.send_to_it([frame], 1, keys)[1]
        assert (peer != A, heard, may_control) == (True, passed_on, keys is None)
