"""Whatever analysis does, the deciding thread restarts a job."""

import threading
import time
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from nvres.wire.address import Address
from nvres.wire.keys import load_keys
from nvres.wire.operator import GetSnapshot, Jobs, ListJobs, RestartRequest, Verdict
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.analysis.ledger import Ledger
from nvres_collector.control.collector import Collector
from nvres_collector.control.state import SaveSnapshot
from nvres_collector.control.status import RankTimings, ViewRequest
from nvres_collector.journal import Archive, Journal, layout
from nvres_collector.server import monitor_thread
from nvres_collector.server.loop import Loop, clock
from nvres_collector.server.monitor_thread import MonitorThread
from nvres_collector.server.peer_socket import PeerSocket
from nvres_tui.client import Client
from nvres_tui.demo.simulated_ranks import Cluster
from nvres_tui.demo.simulation import SimulatedJob
from tests.support.journals import timings
from tests.support.scenes import Scene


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
        monitor.submit([replace(status, state="finished", is_final=True)])
        detector.released.set()
        monitor.finish()
        last = monitor.take()[-1]
    assert isinstance(last, SaveSnapshot)
    assert (last.snapshot.state, last.snapshot.step_seconds) == ("finished", pytest.approx(0.1))
