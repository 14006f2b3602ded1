import threading

from nvres.rank.reports import Reports
from nvres.rank.runtime import Runtime, get_runtime
from nvres.wire.restarts import Capabilities, Resumed
from nvres.wire.telemetry import Health


def test_a_fresh_runtime_starts_nothing_and_shares_nothing_with_the_process():
    threads = set(threading.enumerate())
    runtime = Runtime()
    assert set(threading.enumerate()) <= threads

    runtime.connect = lambda job: True
    runtime.progress.begin_generation(7)
    with runtime.recorder.section("only here", "work"):
        runtime.recorder.end_step(None, 41, None)
        pulse = runtime.pulse()
    runtime.stop_monitoring()
    assert (pulse.generation, pulse.step, pulse.section) == (7, 41, "only here")
    assert "only here" not in get_runtime().recorder.sections
    assert get_runtime().progress.generation != 7


def test_reports_are_sent_when_they_change_and_the_latest_are_repeated_to_a_new_collector():
    sent = []
    reports = Reports(sent.append)
    passed, failed = Health("gpu", "pass"), Health("gpu", "fail")
    for result in (passed, passed, failed):
        reports.health(result)
    assert sent == [passed, failed]

    reports.declare(hosts_store=True)
    reports.declare(saves_on_request=True)
    reports.resumed(1, 20, "memory", 20, "")
    sent.clear()
    reports.repeat()
    capabilities = Capabilities(hosts_store=True, saves_on_request=True)
    assert sent == [capabilities, Resumed(1, 20, "memory", 20), failed]
