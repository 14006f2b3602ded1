"""When a socket counts as quiet enough to cut."""

import select
import socket
import threading
import time

import pytest

from nvres.torch_private import gloo

pytestmark = pytest.mark.skipif(not gloo.waits_are_shown(), reason="the kernel shows too little")


@pytest.fixture
def pair():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        yield sender, receiver


def cut(receiver):
    """Returns the time at which it was cut."""
    receiver.setblocking(False)
    watched = [(receiver.fileno(), select.EPOLLIN, 1)]
    cutting = gloo._Cut(lambda: iter(watched), {1: receiver}, gloo._QUIET_SECONDS)
    cut_at = time.monotonic()
    cutting.end()
    return cut_at


def test_a_large_transfer_that_paused_just_before_the_cut_is_given_time_to_go_on(pair):
    sender, receiver = pair
    data = bytes(100_000_000)
    sending = threading.Thread(target=sender.sendall, args=[data])
    sending.start()
    receiver.recv_into(bytearray(len(data)), flags=socket.MSG_WAITALL)
    sending.join()
    paused_at = time.monotonic()
    sender.sendall(b"x")
    receiver.recv(1)
    assert cut(receiver) - paused_at > 0.9 * gloo._QUIET_SECONDS_AFTER_BULK  # The kernel rounds.


def test_bytes_that_gloo_never_reads_do_not_hold_the_cut_until_its_deadline(pair):
    sender, receiver = pair
    sent_at = time.monotonic()
    sender.sendall(b"x")
    receiver.recv(1, socket.MSG_PEEK)
    assert 0.9 * gloo._MOST_MS_UNREAD / 1000 < cut(receiver) - sent_at < gloo._MOST_SECONDS_TO_QUIET
