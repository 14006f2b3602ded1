"""An agent sends its host's routine pulses and answers merged, and holds back nothing else."""

import socket
import time
from contextlib import closing

import pytest

from nvres.link.batcher import Batcher, is_answer
from nvres.wire import batches, codec
from nvres.wire.codec import Packet
from nvres.wire.keys import load_keys
from nvres.wire.merged import MergedEvents, MergedPulses, ids_in
from nvres.wire.restarts import Fault, Placement, RankStatus
from nvres.wire.telemetry import Pulse
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import Send
from nvres_collector.server.peer_socket import PeerSocket

RANKS = sorted(batches.new_link_id() for _ in range(3))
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
        for peers, frame, _ in server.receive(1, 1):
            if isinstance(frame, bytes):
                core.receive(peers, codec.decode_packet(frame), time.monotonic(), may_control=True)
            else:
                core.receive_merged(peers, frame, time.monotonic(), may_control=True)
            if isinstance(frame, MergedPulses) and len(ids_in(peers)) == 3:
                together.append(frame)
        for action in core.flush():
            if isinstance(action, Send):
                server.send(action.peers, codec.encode(action.message))
        server.flush()
        return len(together) >= 3

    with closing(PeerSocket(listener, load_keys())) as server:
        start_job(STAGGERED, ranks=3, env={"NVRES_COLLECTOR": address}).until(serve_one_message)


def add(batcher, rank, body, now, sequence=0):
    packet = Packet(body, sequence)
    can_wait = is_answer(packet) or isinstance(body, Pulse)
    batcher.add(RANKS[rank], codec.encode(packet), now, can_wait=can_wait)


def sent(batcher, now):
    entries = (entry for batch in batcher.take(now) for entry in batches.unpack_batch(batch))
    return [([RANKS.index(id) for id in ids_in(ids)], type(frame)) for ids, frame in entries]


def ready(rank, generation, size):
    return RankStatus("ready", generation, placement=Placement(rank, size, rank, size))


def test_any_other_frame_goes_at_once_behind_the_pulses_that_wait():
    batcher = Batcher()
    add(batcher, 0, Pulse(0), 0)
    add(batcher, 1, Pulse(0), 0)
    assert sent(batcher, 0) == []
    add(batcher, 0, Fault(0, "exception", "Boom"), 0, sequence=1)
    assert sent(batcher, 0) == [([0, 1], MergedPulses), ([0], bytes)]


def test_answers_go_together_as_soon_as_the_last_rank_has_given_its_own():
    batcher = Batcher()
    for rank in range(3):
        add(batcher, rank, Pulse(0), 0)
    assert sent(batcher, 1) == [([0, 1, 2], MergedPulses)]
    for generation in (1, 2):
        for rank in range(3):
            assert sent(batcher, 1 + generation) == []
            add(batcher, rank, ready(rank, generation, 100_000), 1 + generation, generation)
        assert sent(batcher, 1 + generation) == [([0, 1, 2], MergedEvents)]


@pytest.mark.parametrize(("size", "seconds"), [(8, 0.0001), (100_000, 0.51)])
def test_a_rank_that_never_answers_holds_the_others_up_only_in_a_large_job(size, seconds):
    batcher = Batcher()
    for rank in range(3):
        add(batcher, rank, Pulse(0), 0)
    sent(batcher, 1)
    for rank in range(2):
        add(batcher, rank, ready(rank, 1, size), 1, sequence=1)
    assert sent(batcher, 1 + seconds / 4) == []
    assert sent(batcher, 1 + seconds) == [([0, 1], MergedEvents)]


def test_a_frame_that_the_agent_cannot_read_goes_on_as_it_is():
    batcher = Batcher()
    batcher.add(RANKS[0], b"from a newer rank", 0, can_wait=True)
    [batch] = batcher.take(0)
    assert batches.unpack_batch(batch) == ((RANKS[0], b"from a newer rank"),)
