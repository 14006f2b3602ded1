import socket
import threading
import time

import pytest

from nvres.torch_private import gloo


@pytest.mark.skipif(not gloo.waits_are_shown(), reason="this kernel always gets the longer wait")
def test_a_large_transfer_that_paused_just_before_the_cut_is_given_time_to_go_on():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        receiver, _ = server.accept()
    with sender, receiver:
        data = bytes(100_000_000)
        sending = threading.Thread(target=sender.sendall, args=[data])
        sending.start()
        receiver.recv_into(bytearray(len(data)), flags=socket.MSG_WAITALL)
        sending.join()
        paused_at = time.monotonic()
        sender.sendall(b"x")
        receiver.recv(1)
        cut = gloo._Cut(lambda: iter(()), {1: receiver}, gloo._QUIET_SECONDS)
        waited = time.monotonic() - paused_at
        cut.end()
    assert waited > 0.9 * gloo._QUIET_SECONDS_AFTER_BULK  # The kernel counts in ticks.
