"""Real copiers, between small programs and files, pipes and terminals."""

import errno
import fcntl
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest

from nvres.link.output import Capture, Label, Ring
from tests.support.waiting import until


def start(source, stdout, stderr=None, stdin=subprocess.DEVNULL, *, is_tended=False):
    capture = Capture((stdout, stdout if stderr is None else stderr), Label(1.0, 2, 3))
    if not is_tended:
        capture.release()
    out, err, _ = capture.descriptors
    words = [sys.executable, "-S", "-u", "-c", f"import os, sys\n{source}"]
    rank = subprocess.Popen(words, stdin=stdin, stdout=out, stderr=err)
    for descriptor in capture.descriptors:
        os.close(descriptor)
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
    rank, capture = start("while True: print('y')", writer, log[0], is_tended=True)
    os.close(writer)
    assert os.read(reader, 1) == b"y"
    os.close(reader)
    until(lambda: capture.tend() or rank.poll())
    assert rank.wait() != 0 and capture.copier.wait() == 0
    assert "BrokenPipeError" in log[1].read_text()
    capture.release()


def test_what_a_file_refuses_is_counted_and_later_output_arrives(log):
    rank, capture = start("for line in sys.stdin: print(end=line)", log[0], stdin=subprocess.PIPE)
    os.write(log[0], bytes(start_size := 2**21))  # The limit holds for the ring too.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(capture.copier.pid, resource.RLIMIT_FSIZE, (start_size + 2, most))
    os.write(rank.stdin.fileno(), b"first\n")
    until(lambda: capture.ring.header().dropped)
    resource.prlimit(capture.copier.pid, resource.RLIMIT_FSIZE, (most, most))
    rank.communicate(b"second\n")
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    assert log[1].read_bytes()[start_size:] == b"fisecond\n"
    assert (capture.ring.header().dropped, capture.ring.header().error) == (4, errno.EFBIG)
    assert kept(capture.ring) == b"first\nsecond\n" and not capture.ring.has_lost_copier


def test_a_rank_outlives_its_copier(log):
    source = "print('first'); sys.stdin.read(); print('second')"
    rank, capture = start(source, log[0], stdin=subprocess.PIPE, is_tended=True)
    until(lambda: log[1].read_bytes() == b"first\n")
    capture.copier.kill()
    capture.copier.wait()
    assert capture.ring.has_lost_copier
    rank.communicate()
    capture.tend()
    assert (rank.wait(), capture.copier.wait()) == (0, 0)
    assert log[1].read_bytes() == kept(capture.ring) == b"first\nsecond\n"
    capture.tend()


def test_the_users_modules_do_not_shadow_the_copiers(log, tmp_path, monkeypatch):
    (tmp_path / "select.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    rank, capture = start("print('hello')", log[0])
    assert (rank.wait(), capture.copier.wait(), log[1].read_text()) == (0, 0, "hello\n")


def test_a_copier_that_cannot_run_is_found_before_a_rank_depends_on_it(log, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(OSError, match="exited with 1"):
        Capture([log[0]] * 2, Label(0)).await_start()


@pytest.mark.parametrize("flags", [[], ["-u"]])
def test_a_script_can_treat_its_output_as_the_file_that_it_was(tmp_path, flags):
    source = """
import io, os, sys
from nvres.link.output import Capture, Label, write_to
held = sys.stdout
print("before", flush=True)
if sys.argv[1] == "captured":
    (capture := Capture((1, 2), Label(0))).release()
    write_to(capture.descriptors)
held.reconfigure(encoding="utf-8")
sys.stderr.reconfigure(errors="replace")
sys.stdout = io.TextIOWrapper(held.buffer, encoding="utf-8")
print("mistaken", end="")
sys.stdout.seek(sys.stdout.tell() - 2)
sys.stdout.truncate()
print("!", flush=True)
os.fsync(sys.stdout.fileno()), os.fdatasync(sys.stderr)
print(os.path.getsize(sys.argv[1]), sys.stdout.tell(), os.lseek(2, 0, os.SEEK_CUR), flush=True)
os.fsync(1)
"""
    for name in ("plain", "captured"):
        with (tmp_path / name).open("wb") as file:
            words = [sys.executable, *flags, "-c", source, name]
            subprocess.run(words, stdout=file, stderr=file, cwd=tmp_path, check=False)
        assert (tmp_path / name).read_text() == "before\nmistak!\n15 15 15\n"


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
