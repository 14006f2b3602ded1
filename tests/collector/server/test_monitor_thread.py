"""Whatever analysis does, the deciding thread restarts a job."""

import threading
import time
from contextlib import ExitStack, closing

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from nvres.wire import batches, codec
from nvres.wire.address import Address
from nvres.wire.keys import load_keys
from nvres.wire.operator import GetFrame, GetSnapshot, Jobs, ListJobs, RestartRequest, Verdict
from nvres.wire.packed_timings import pack
from nvres.wire.sockets import ServerSocket
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.collector import REQUEST_FAILED, Collector
from nvres_collector.control.state import SaveSnapshot, SaveState, Send
from nvres_collector.control.status import Conclusions, HostTimings, RankTimings, ViewRequest
from nvres_collector.journal import Archive, Journal, layout
from nvres_collector.monitor import Monitor
from nvres_collector.server import monitor_thread
from nvres_collector.server.loop import Loop, clock
from nvres_collector.server.monitor_thread import _BEHIND, MonitorThread
from nvres_collector.server.peer_socket import PeerSocket
from nvres_collector.views.job import JobView
from nvres_tui.client import Client
from nvres_tui.demo.simulated_ranks import Cluster
from nvres_tui.demo.simulation import SimulatedJob
from tests.support.journals import timings
from tests.support.scenes import Scene
from tests.support.waiting import until


class BadDetector:
    def __init__(self, monkeypatch, how):
        self.how, self.entered, self.released = how, threading.Event(), threading.Event()
        monkeypatch.setitem(DETECTORS, "bad", self)

    def __call__(self, evidence):
        self.entered.set()
        if self.how == "raises":
            raise ValueError("a bug in a detector")
        self.released.wait()
        return ()


def serve(stack):
    """A collector on threads of this process, which journals all when `stack` is closed."""
    listener = Address("127.0.0.1", 0).listen()
    address = Address(*listener.getsockname()[:2])
    peer_socket = stack.enter_context(closing(PeerSocket(listener, load_keys())))
    archive = stack.enter_context(closing(Archive(address)))
    monitor = stack.enter_context(closing(MonitorThread(lambda run: Ledger(), clock)))
    loop = Loop(peer_socket, Collector("c", clock(), standalone=True), monitor, archive, None, None)
    is_done = threading.Event()

    def run():
        while not is_done.is_set():
            loop.turn()
        loop.finish()

    thread = threading.Thread(target=run)
    thread.start()
    stack.callback(thread.join)
    stack.callback(is_done.set)
    return address, monitor


@pytest.mark.parametrize("how", ["blocks", "raises"])
def test_a_bad_detector_holds_up_no_restart_and_the_last_snapshot_is_journalled(monkeypatch, how):
    detector, deadline = BadDetector(monkeypatch, how), time.monotonic() + 60
    with ExitStack() as stack:
        address, monitor = serve(stack)
        stack.callback(detector.released.set)
        client = stack.enter_context(Client(address))
        job = stack.enter_context(SimulatedJob(address, cluster := Cluster(4, 0.05)))

        def runs(generation):
            assert time.monotonic() < deadline
            jobs = client.ask(ListJobs(), Jobs).jobs
            return [(each.state, each.generation) for each in jobs] == [("running", generation)]

        job.run(until=lambda: runs(0) and detector.entered.is_set())
        run = client.ask(ListJobs(), Jobs).jobs[0].run
        assert client.ask(RestartRequest(run, "1", "ada"), Verdict).verdict == "accepted"
        job.run(
            until=lambda: runs(1) and cluster.generation == 1 and cluster.steps(time.monotonic())
        )
        job.finish()
        job.run(until=lambda: time.monotonic() > deadline)
        assert monitor.backlog if how == "blocks" else monitor.problems["analysis_error"]
    with Journal(layout.path_of(run)) as journal:
        last = journal.snapshot()
    assert (last.state, last.restart_count) == ("finished", 1)


def test_the_backlog_is_bounded_and_drops_viewers_first_and_a_runs_end_last(monkeypatch):
    monkeypatch.setattr(monitor_thread, "BACKLOG", 100)
    detector, status = BadDetector(monkeypatch, "blocks"), Scene().run().status()
    with closing(MonitorThread(lambda run: Ledger(), clock)) as monitor:
        monitor.submit([status])
        assert detector.entered.wait(30)
        monitor.submit([ViewRequest(b"viewer", GetSnapshot("run-1"), status)] * 100)
        assert (monitor.backlog, monitor.problems["analysis_behind"]) == (50, 91)
        monitor.submit(RankTimings("run-1", 0, n % 4, timings(n // 4)) for n in range(1000))
        assert (monitor.backlog, monitor.problems["analysis_behind"]) == (100, 91 + 950)
        monitor.submit([replace(status, state="finished", is_final=True) for _ in range(3)])
        detector.released.set()
        monitor.finish()
        *results, last = monitor.take()
    assert sum(isinstance(each, Send) and each.message == _BEHIND for each in results) == 91
    assert sum(isinstance(each, SaveSnapshot) for each in results) == 1
    assert isinstance(last, SaveSnapshot)
    assert (last.snapshot.state, last.snapshot.step_seconds) == ("finished", pytest.approx(0.1))


def test_a_hosts_timings_count_by_their_size(monkeypatch):
    monkeypatch.setattr(monitor_thread, "BACKLOG", 100)
    detector, status = BadDetector(monkeypatch, "blocks"), Scene().run().status()
    with closing(MonitorThread(lambda run: Ledger(), clock)) as monitor:
        monitor.submit([status])
        assert detector.entered.wait(30)
        large = HostTimings("run-1", 0, range(4), pack([timings(0, 64)] * 4), 0)
        monitor.submit([large] * 20)
        assert (monitor.backlog, monitor.problems["analysis_behind"]) == (5 + 9 * 10, 11)
        detector.released.set()


def test_a_frame_is_answered_in_the_middle_of_an_analysis(monkeypatch):
    detector, status = BadDetector(monkeypatch, "blocks"), Scene().run().status()
    with closing(MonitorThread(lambda run: Ledger(), clock)) as monitor:
        monitor.submit([status])
        assert detector.entered.wait(30)
        monitor.submit([ViewRequest(b"viewer", GetFrame("run-1"), status)])
        detector.released.set()
        monitor.finish()
        assert [type(each) for each in monitor.take()] == [Send, Conclusions, SaveSnapshot]


def test_a_view_that_raises_is_refused(monkeypatch):
    monkeypatch.setattr(JobView, "answer", lambda *_: 1 / 0)
    with closing(MonitorThread(lambda run: Ledger(), clock)) as monitor:
        monitor.submit([ViewRequest(b"viewer", GetSnapshot("run-1"), Scene().run().status())])
        monitor.finish()
        assert monitor.take() == [Send([b"viewer"], REQUEST_FAILED)]


def test_a_message_that_raises_costs_the_rest_of_its_batch_nothing(monkeypatch):
    heard = []
    monkeypatch.setattr(Collector, "receive", lambda _, peer, *a, **k: heard.append(peer) or 1 / 0)
    batch = [(batches.new_link_id(), codec.encode(codec.Packet(ListJobs()))) for _ in range(3)]
    incoming = [(b"agent", batches.pack(batch), "control")]
    monkeypatch.setattr(ServerSocket, "receive", lambda _: incoming.pop() if incoming else None)
    with ExitStack() as stack:
        serve(stack)
        until(lambda: len(heard) == 3)


@pytest.mark.parametrize("is_read", [True, False])
def test_a_takeover_never_replaces_the_stored_ledger_with_a_blank_one(caplog, is_read):
    scene, address = Scene().run(), Address("127.0.0.1", 1)
    status, stored = scene.status(), Ledger(faults={"host": {"died": 3}})
    save = Monitor().apply([status], 0)[-1]
    with closing(Archive(address)) as first:
        first.apply([SaveState(scene.job.state), replace(save, ledger=msgpack.encode(stored))])
    with closing(Archive(address)) as second:
        assert not is_read or second.recover()
        second.apply(Monitor(second.ledger).apply([status], 0)[-1:])
    with Journal(layout.path_of(status.run)) as journal:
        assert journal.ledger().faults == stored.faults
    assert ("could not be read" in caplog.text) != is_read
