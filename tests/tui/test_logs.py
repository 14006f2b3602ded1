"""An agent's rings, read piece by piece as `nvres logs` and the dashboard do."""

import os
import time

import pytest

from nvres.agent.output import HostOutput
from nvres.link.output import Capture, Label
from nvres.wire.logs import Logs
from nvres.wire.nodes import Exited, NodeOrder, Worker
from nvres.wire.views import LastLines
from nvres_tui.logs import RankLog


class Host:
    """This process stands for the launcher, which holds the rings."""

    def __init__(self):
        self.output, self.captures, self.order = HostOutput(os.getpid()), {}, NodeOrder(1)

    def write(self, incarnation, data):
        if incarnation not in self.captures:
            with open(os.devnull, "wb") as null:  # noqa: PTH123
                label = Label(0, 77, incarnation)
                self.captures[incarnation] = Capture([null.fileno()] * 2, label)
                self.captures[incarnation].release()
            self.order = NodeOrder(1, workers=(Worker(incarnation, 0, 77, 78, 0, 1, "", 1, 0, 0),))
        os.write(self.captures[incarnation].descriptors[0], data)
        self.captures[incarnation].ring.await_copier(time.monotonic() + 600)

    def read(self, log):
        lines = []
        while True:
            lines += log.take(Logs("n0", self.output.piece(log.request("run"), self.order)))
            if not log.has_more:
                return [f"({each.text[:13]})" if each.is_note else each.text for each in lines]


@pytest.fixture
def host():
    yield (host := Host())
    while host.captures:
        capture = host.captures.popitem()[1]
        for descriptor in capture.descriptors:
            os.close(descriptor)
        capture.copier.wait()
    host.output = None


def test_a_reader_goes_on_where_it_was_and_into_the_next_process(host):
    log, accent = RankLog(77), "é".encode()
    host.write(1, b"one\ntw" + accent[:1])
    assert host.read(log)[1:] == ["one"]
    host.write(1, accent[1:] + b"\n\r 1%\r 2%")
    assert (host.read(log), log.unfinished, host.read(log)) == (["twé"], " 2%", [])
    host.write(2, b"three\n")
    assert host.read(log) == [" 2%", "(a new process)", "three"]
    assert host.read(RankLog(77))[1:] == ["one", "twé", " 2%", "(a new process)", "three"]
    assert host.read(RankLog(77, last_bytes=15))[1:] == [" 2%", "(a new process)", "three"]
    assert host.read(RankLog(78)) == []


def test_a_reader_that_is_overtaken_says_so_and_shows_no_half_line(host):
    log = RankLog(77)
    host.write(1, b"first\n")
    host.read(log)
    host.write(1, b"".join(b"%99d\n" % n for n in range(30_000)))
    note, *lines = host.read(log)
    assert note == "(1.95 MB of ou)"
    assert lines == [f"{n:99}" for n in range(30_000 - 2**20 // 100, 30_000)]


def test_a_huge_line_keeps_both_its_ends(host):
    host.write(1, b"begin" + b"x" * 900_000 + b"end\n")
    [_, line] = host.read(RankLog(77))
    assert line.startswith("begin") and line.endswith("end") and len(line) <= 16_000


def test_a_follower_gets_the_rest_from_the_record_when_the_host_is_gone(host):
    log = RankLog(77)
    host.write(1, b"one\ntwo\nth")
    host.read(log)
    lines = ("one", "two", "three")
    dead = LastLines(rank=77, initial_rank=77, host="n0", incarnation=1, lines=lines)
    assert [each.text for each in log.take(Logs("n0", last_lines=(dead,)))] == ["three"]
    assert log.take(Logs("n0", last_lines=(dead,))) == log.finish() == []


@pytest.mark.parametrize(
    ("code", "order", "is_sent"),
    [
        (-9, NodeOrder(1), True),
        (-15, NodeOrder(1), True),
        (1, NodeOrder(1, ending=(1,)), True),
        (-15, NodeOrder(1, ending=(1,), blamed=(1,)), True),
        (-15, NodeOrder(1, ending=(1,)), False),
        (0, NodeOrder(1), False),
    ],
)
def test_only_deaths_and_culprits_send_their_last_lines(host, code, order, is_sent):
    host.write(1, b"last\n")
    assert host.output.with_last_lines(Exited(1, code), order).last_lines == ("last",) * is_sent


def test_the_exit_of_a_rank_whose_copier_has_died_names_that(host):
    host.write(1, b"hello\n")
    failed = Exited(1, 1, "BrokenPipeError")
    assert host.output.with_last_lines(failed, host.order).summary == "BrokenPipeError"
    host.captures[1].copier.kill()
    host.captures[1].copier.wait()
    assert "passed on its output died" in host.output.with_last_lines(failed, host.order).summary
