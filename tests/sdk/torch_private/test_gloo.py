"""When a socket counts as quiet enough to cut."""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from nvres.torch_private import gloo

pytestmark = pytest.mark.skipif(not gloo.waits_are_shown(), reason="the kernel shows too little")
LONG_WAIT = 0.9 * gloo._QUIET_SECONDS_AFTER_BULK  # The kernel rounds its times.


@contextmanager
def connected(source="127.0.0.1"):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), source_address=(source, 0)) as sender,
        server.accept()[0] as receiver,
    ):
        yield sender, receiver


@pytest.fixture
def no_free_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as spinner:
        spinner.stdout.readline()
        yield
        spinner.kill()
    os.sched_setaffinity(0, cores)


def cut(receiver):
    """Returns the time at which it was cut."""
    receiver.setblocking(False)
    watched = [(receiver.fileno(), select.EPOLLIN, 1)]
    cutting = gloo._Cut(lambda: iter(watched), {1: receiver}, gloo._QUIET_SECONDS)
    cut_at = time.monotonic()
    cutting.end()
    return cut_at


def pause_after_a_large_transfer(sender, receiver):
    """Returns a time just before the last byte."""
    data = bytes(10_000_000)
    sending = threading.Thread(target=sender.sendall, args=[data])
    sending.start()
    receiver.recv_into(bytearray(len(data)), flags=socket.MSG_WAITALL)
    sending.join()
    paused_at = time.monotonic()
    sender.sendall(b"x")
    receiver.recv(1)
    return paused_at


def test_a_sender_that_may_be_waiting_for_a_core_is_given_time_to_go_on(no_free_core):
    with connected() as (sender, receiver):
        paused_at = pause_after_a_large_transfer(sender, receiver)
        assert cut(receiver) - paused_at > LONG_WAIT


def test_a_sender_on_another_host_is_given_time_to_go_on():
    with connected(source="127.0.0.2") as (sender, receiver):
        paused_at = pause_after_a_large_transfer(sender, receiver)
        assert cut(receiver) - paused_at > LONG_WAIT


def test_a_sender_on_a_host_with_a_free_core_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(gloo, "_runnable_threads", lambda: 1)  # Other tests keep the cores busy.
    with connected() as (sender, receiver):
        pause_after_a_large_transfer(sender, receiver)
        assert not gloo._may_have_paused(receiver)


def test_bytes_that_gloo_never_reads_do_not_hold_the_cut_until_its_deadline():
    with connected() as (sender, receiver):
        sent_at = time.monotonic()
        sender.sendall(b"x")
        receiver.recv(1, socket.MSG_PEEK)
        waited = cut(receiver) - sent_at
    assert 0.9 * gloo._MOST_MS_UNREAD / 1000 < waited < gloo._MOST_SECONDS_TO_QUIET
