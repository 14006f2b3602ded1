"""Real copiers, between small programs and files, pipes and terminals."""

import fcntl
import os
import random
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest

from nvres.link.output import Capture, Label, Ring
from tests.support.waiting import until


def start(source, stdout, stderr=None, stdin=subprocess.DEVNULL):
    capture = Capture.start((stdout, stdout if stderr is None else stderr), Label(1.0, 2, 3))
    out, err = capture.descriptors
    words = [sys.executable, "-S", "-u", "-c", f"import os, sys\n{source}"]
    rank = subprocess.Popen(words, stdin=stdin, stdout=out, stderr=err)
    os.close(out)
    os.close(err)
    return rank, capture


def kept(ring):
    return ring.read(0, 2**21)[1]


def read_to_end(descriptor):
    with os.fdopen(descriptor, "rb") as file:
        return file.read()


@pytest.fixture
def log(tmp_path):
    with (tmp_path / "log").open("ab") as file:
        yield file.fileno(), tmp_path / "log"


def test_both_streams_keep_their_order_and_outlive_a_killed_rank(log):
    source = "for n in range(2000): os.write(1 + n % 2, b'%d\\xff\\r' % n)\nos.kill(os.getpid(), 9)"
    rank, capture = start(source, log[0])
    assert (rank.wait(), capture.copier.wait()) == (-signal.SIGKILL, 0)
    expected = b"".join(b"%d\xff\r" % n for n in range(2000))
    assert log[1].read_bytes() == kept(capture.ring) == expected


def test_streams_with_different_destinations_stay_apart(log):
    reader, writer = os.pipe()
    rank, capture = start("print('out'); print('err', file=sys.stderr)", log[0], writer)
    os.close(writer)
    assert read_to_end(reader) == b"err\n"
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    assert log[1].read_bytes() == b"out\n"
    assert sorted(kept(capture.ring).split()) == [b"err", b"out"]


def test_a_flood_arrives_whole_and_its_last_mebibyte_is_kept(log):
    source = "import random; sys.stdout.buffer.write(random.Random(0).randbytes(5_000_000))"
    rank, capture = start(source, log[0])
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    expected = random.Random(0).randbytes(5_000_000)
    assert log[1].read_bytes() == expected
    assert capture.ring.read(0, 2**21) == (5_000_000 - 2**20, expected[-(2**20) :])
    assert os.fstat(capture.ring.descriptor).st_size < 1.2 * 2**20


@pytest.mark.parametrize("is_blocking", [True, False])
def test_the_lines_of_ranks_that_share_a_full_pipe_stay_whole(is_blocking):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(writer, is_blocking)
    source = "for _ in range(3000): os.write(1, b'{}' * 99 + b'\\n')"
    started = [start(source.format(letter), writer) for letter in "abc"]
    os.close(writer)
    lines = read_to_end(reader).split()
    assert sorted(lines) == [letter * 99 for letter in (b"a", b"b", b"c") for _ in range(3000)]
    assert all(rank.wait() == capture.copier.wait() == 0 for rank, capture in started)


def test_a_terminal_stays_one_with_its_size_and_its_prompts():
    screen, terminal = os.openpty()

    def resize(columns):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 30, columns, 0, 0))

    resize(101)
    source = """
import time
print(os.isatty(1), os.isatty(2), os.get_terminal_size(2).columns)
answer = input("(Pdb) ")
while os.get_terminal_size(1).columns != 77: time.sleep(0.01)
print("got", answer)
"""
    rank, capture = start(source, terminal, stdin=terminal)
    seen = b""
    while not seen.endswith(b"(Pdb) "):
        seen += os.read(screen, 1000)
    resize(77)
    os.write(screen, b"next\n")
    while not seen.endswith(b"got next\r\n"):
        seen += os.read(screen, 1000)
    assert seen == b"True True 101\r\n(Pdb) next\r\ngot next\r\n"
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    os.close(screen)
    os.close(terminal)


def test_a_destination_that_closes_breaks_the_ranks_pipe_as_it_would_have(log):
    reader, writer = os.pipe()
    rank, capture = start("while True: print('y')", writer, log[0])
    os.close(writer)
    assert os.read(reader, 1) == b"y"
    os.close(reader)
    assert rank.wait() != 0 and capture.copier.wait() == 0
    assert "BrokenPipeError" in log[1].read_text()


def test_a_full_disk_is_told_once_in_the_kept_output():
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        source = "for n in range(99_999): print(n)"
        rank, capture = start(source, full.fileno())
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    assert kept(capture.ring).count(b"No space left on device") == 1
    assert kept(capture.ring).endswith(b"99998\n")


def test_a_schedulers_signals_do_not_end_the_copier_even_as_it_starts(log):
    rank, capture = start("sys.stdin.read(); print('saved')", log[0], stdin=subprocess.PIPE)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGQUIT):
        capture.copier.send_signal(number)
    rank.communicate()
    assert capture.copier.wait() == 0 and log[1].read_text() == "saved\n"


def test_the_last_words_can_be_awaited_while_a_child_keeps_the_pipe_open(log):
    source = "print('last words') if os.fork() else sys.stdin.read()"
    rank, capture = start(source, log[0], stdin=subprocess.PIPE)
    rank.wait()
    capture.ring.await_copier(time.monotonic() + 600)
    assert log[1].read_bytes() == kept(capture.ring) == b"last words\n"
    assert capture.copier.poll() is None
    [found] = until(lambda: list(Ring.held_by(capture.copier.pid)))
    assert (found.label, kept(found)) == (Label(1.0, 2, 3), b"last words\n")
    rank.stdin.close()
    assert capture.copier.wait() == 0
