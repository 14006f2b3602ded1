import os
import socket
import subprocess
import sys

import msgspec
import pytest

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.keys import parse_key
from nvres.wire.views import PendingRestart, Restart
from nvres_tui import live_jobs
from nvres_tui.commands.restart import finished_restart
from tests.support.journals import snapshot
from tests.support.ports import free_port

NEED_A_JOB = [
    ["status"],
    ["top"],
    ["restart", "--yes"],
    ["stacks"],
    ["events"],
    ["report"],
    ["explain"],
]


@pytest.fixture
def closed_port():
    return Address("127.0.0.1", free_port())


@pytest.mark.parametrize("command", NEED_A_JOB, ids=lambda command: command[0])
def test_no_job_a_wrong_address_and_no_collector(nvres, command, closed_port, monkeypatch):
    assert nvres(*command).failed_with(1, "no job is running", "nvres demo")
    assert nvres(*command, "llama").failed_with(1, "'llama'", "nvres jobs")
    assert nvres(*command, "node07:port").failed_with(2, "not HOST:PORT")
    assert nvres(*command, closed_port).failed_with(1, f"no collector listens at {closed_port}")
    monkeypatch.setenv("NVRES_COLLECTOR", "node07")
    assert nvres(*command).failed_with(2, "NVRES_COLLECTOR", "not HOST:PORT")


@pytest.mark.parametrize(
    "arguments",
    [
        ["stats"],
        ["status", "--jsn"],
        ["restart", "--when", "later"],
        ["restart", "--exclude-rank", "-1"],
        ["collector"],
        ["collector", "--bind", "7411"],
        ["jobs", "llama"],
        ["stacks", "--wait", "nan"],
        ["demo", "--seconds", "0"],
        ["demo", "--simulate", "0"],
        ["report", "--json", "--csv"],
        ["report", "missing.csv"],
        ["status", "missing.sqlite"],
        ["explain", "missing.sqlite"],
        ["explain", "no/such/folder"],
    ],
    ids=" ".join,
)
def test_wrong_usage_is_one_line(nvres, arguments):
    assert nvres(*arguments).failed_with(2)


def test_a_listener_that_says_nothing(nvres, monkeypatch):
    monkeypatch.setattr(live_jobs, "ANSWER_SECONDS", 0.5)
    with Address("127.0.0.1", 0).listen() as mute:
        assert nvres("status", Address(*mute.getsockname())).failed_with(1, "gave no answer")


def test_stale_connection_files_mislead_nobody(nvres, home, closed_port):
    gone = subprocess.Popen(["true"])
    gone.wait()
    discovery.announce("dead", closed_port, gone.pid)
    discovery.announce("pid-reused", closed_port, os.getpid())
    elsewhere = discovery.ConnectionFile(1, "127.0.0.1", closed_port.port, "another-host", 1)
    (home / "collectors/elsewhere.json").write_bytes(msgspec.json.encode(elsewhere))
    (home / "collectors/torn.json").write_text('{"vers')
    assert nvres("status").failed_with(1, "no job is running")
    assert nvres("jobs", "--json").json["jobs"] == []


def test_a_host_that_drops_packets_counts_as_gone(nvres, monkeypatch):
    monkeypatch.setattr(live_jobs, "_CONNECT_SECONDS", 0.2)
    # With its queue full, a listener ignores further attempts as a dead host would.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        discovery.announce("switched-off", Address(*full.getsockname()), os.getpid())
        assert nvres("status").failed_with(1, "no job is running")


def test_keys(nvres, monkeypatch):
    secret, view_only = nvres("key").out, nvres("key", "--view-only").out
    assert parse_key(secret, "").control and not parse_key(view_only, "").control
    monkeypatch.setenv("NVRES_KEY", "hunter2")
    assert nvres("key").failed_with(2, "NVRES_KEY holds no nvres key")


def test_run_and_doctor_get_their_arguments_untouched(nvres, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "execv", lambda _, command: sys.exit(calls.append(command[1:])))
    nvres("run", "--help", "--", "train.py", "-h")
    nvres("doctor", "--json")
    assert calls == [
        ["-m", "nvres.launch", "--help", "--", "train.py", "-h"],
        ["-m", "nvres.health.doctor", "--json"],
    ]


def test_help_lists_every_command_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "nvres_tui", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numpy", "textual", "torch", "prometheus_client"}
    assert len(done.stdout.partition("Commands:\n")[2].splitlines()) == 19


def test_a_restart_that_will_never_come_is_not_waited_for():
    under_way = Restart(generation=1, time=0, cause="operator")
    for waiting in (
        snapshot(1, pending_restart=PendingRestart(asked_by="ada")),
        snapshot(1, state="restarting", restarts=(under_way,)),
    ):
        assert finished_restart(waiting, 1, is_fresh=True) is None
    assert finished_restart(snapshot(1), 1, is_fresh=False) is None
    with pytest.raises(NvresError, match="went on without the restart"):
        finished_restart(snapshot(1), 1, is_fresh=True)
    with pytest.raises(NvresError, match="failed before it was restarted: out of ranks"):
        finished_restart(snapshot(1, state="failed", outcome="out of ranks"), 1, is_fresh=True)


def test_a_misspelt_command_or_flag_gets_a_suggestion(nvres):
    assert nvres("stauts").failed_with(2, "Did you mean 'status'? See")
    assert nvres("status", "--jsno").failed_with(2, "--json'? See")


@pytest.mark.parametrize("ranks", ["0", "200000"])
def test_the_simulation_has_one_range(nvres, ranks):
    assert nvres("demo", "--simulate", ranks).failed_with(2, "from 1 to 131072")
