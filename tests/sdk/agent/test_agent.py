"""The agent as a real process: one connection for a host, and a job that outlives the agent."""

import os
import signal
from contextlib import suppress

import msgspec
import psutil
import pytest
import zmq

from nvres.link.relay import AgentSettings, _socket_name
from nvres.wire.keys import KeyPair, Keys, load_keys, parse_key
from nvres.wire.sockets import ClientSocket
from tests.end_to_end.monitoring.test_collector_trouble import own_collector
from tests.sdk.launch.scripts import WRAPPED, stepped
from tests.sdk.launch.test_signals import PRELUDE, family_of, got, living
from tests.support.cli import nvres, status
from tests.support.jobs import processes_of

HELD_IN_RESTARTS = WRAPPED.replace(
    "@Wrapper(soft_timeout=6, hard_timeout=7,",
    """
def finalize(state):
    say(finalizing=True)
    while Path("hold").exists():
        time.sleep(0.02)
    return state

@Wrapper(finalize=finalize, soft_timeout=900, hard_timeout=999, heartbeat_timeout=999,""",
)
"""No timeout can stand in for the agent's report of a death."""


def agents(home):
    found = []
    for process in processes_of(home):
        with suppress(psutil.Error):
            found += [process] if "nvres.agent" in process.cmdline() else []
    return found


def sole_connection_is_the_agents(home):
    """Returns the agent if it is."""
    with suppress(psutil.Error, ValueError):
        [agent] = agents(home)
        [accepted] = [each for each in own_collector().net_connections("tcp") if each.raddr]
        return accepted.raddr in [each.laddr for each in agent.net_connections("tcp")] and agent
    return None


@pytest.mark.parametrize("launched", [False, True], ids=["plain processes", "nvres-run"])
def test_a_host_has_one_connection_and_losing_its_agent_costs_nothing(
    start_job, nvres_run, home, tmp_path, launched
):
    if launched:
        job, folder = (
            nvres_run(HELD_IN_RESTARTS, "--nproc-per-node=3", "--max-restarts=1"),
            tmp_path,
        )
    else:
        job = start_job(HELD_IN_RESTARTS, ranks=3)
        folder = job.folder

    def strike(number):
        agent = job.until(lambda: sole_connection_is_the_agents(home))
        agent.send_signal(number)
        return agent

    first = stepped(job, 0, 3)
    strike(signal.SIGSTOP)
    (folder / "hold").touch()
    (folder / "raise1").touch()  # The fault goes into the frozen agent.
    job.until(lambda: len(job.said("finalizing")) == 3)
    in_restart = strike(signal.SIGKILL)
    (folder / "hold").unlink()
    assert [each["pid"] for each in stepped(job, 1, 3)] == [each["pid"] for each in first]

    job.until(lambda: not living([in_restart]))
    strike(signal.SIGKILL)
    os.kill(first[2]["pid"], signal.SIGKILL)  # No agent sees this happen.
    stepped(job, 2, 3 if launched else 2)
    assert [(each["cause"], each["ranks"]) for each in status()["restarts"]] == [
        ("exception", [1]),
        ("died", [2]),
    ]
    agent = job.until(lambda: sole_connection_is_the_agents(home))
    assert not [each for each in agent.memory_maps() if "torch" in each.path]
    (folder / "finish").touch()
    assert job.wait() == (0 if launched else [0, 0, -9])
    assert "lost the collector" not in job.output and "started again" not in nvres("events")[1]
    job.until(lambda: not agents(home))


def test_the_agents_socket_admits_only_the_secret(nvres_run, home):
    run = nvres_run(PRELUDE + "say(started=True); idle()")
    run.until(lambda: run.said("started"))
    [agent] = agents(home)
    hello = msgspec.json.decode(agent.cmdline()[-1], type=AgentSettings).hello
    keys = load_keys()
    stranger = Keys("", "", keys.server_public, KeyPair.of(b"x" * 32))
    viewer = parse_key(keys.view_only_text, "the test")
    with zmq.Context() as context:
        for key, is_admitted in ((stranger, False), (viewer, False), (keys, True)):
            client = ClientSocket(context, f"ipc://@{_socket_name(hello)}", key)
            run.until(lambda c=client: c.news() and (c.is_open or c.key_is_wrong))
            assert client.is_open == is_admitted
            client.close()


def test_a_new_agent_carries_on_with_a_stop_and_passes_no_signal_twice(nvres_run, home):
    script = """
signal.signal(signal.SIGTERM, lambda *_: say(got="SIGTERM"))
signal.signal(signal.SIGUSR1, lambda *_: say(got="SIGUSR1"))
signal.signal(signal.SIGUSR2, lambda *_: say(got="SIGUSR2"))
say(started=os.getpid())
idle()
"""
    run = nvres_run(PRELUDE + script, "--shutdown-timeout=600", env={"SLURM_JOB_ID": "1"})
    worker = psutil.Process(run.until(lambda: run.said("started"))[0]["started"])
    for number in (signal.SIGTERM, signal.SIGUSR1):
        [agent] = agents(home)
        agent.suspend()
        if number is signal.SIGUSR1:  # Meanwhile Slurm signals every process.
            for process in (worker, worker.parent(), agent, run):
                os.kill(process.pid, signal.SIGUSR2)
            run.until(lambda: len(run.said("got")) == 2)
        run.signal(number)
        run.until(lambda n=number: n.name in got(run))
    run.signal(signal.SIGINT)
    assert run.wait() == 1
    assert got(run) == ["SIGTERM", "SIGUSR2", "SIGUSR1"]
    assert run.output.endswith("nvres: nvres-run was stopped by SIGTERM\n")


def test_workers_end_even_if_launcher_and_agent_are_both_killed(nvres_run, home, tmp_path):
    entry = tmp_path / "impatient.py"
    entry.write_text(
        "from nvres.launch import cli, fork_server\n"
        "fork_server._SECONDS_FOR_THE_AGENT = 0\ncli.main()"
    )
    run = nvres_run(PRELUDE + "say(pids=[os.getpid(), os.getppid()], rank=0); idle()", entry=entry)
    [family] = family_of(run, 1)
    run.signal(signal.SIGSTOP)  # So that it starts no other.
    agents(home)[0].kill()
    run.signal(signal.SIGKILL)
    run.until(lambda: not living(family))


def test_an_agent_that_cannot_run_fails_the_launch_in_plain_words(nvres_run, tmp_path):
    entry = tmp_path / "broken.py"
    entry.write_text(
        "from nvres.link import relay\n"
        "def start_agent(*_): raise OSError('no processes left')\n"
        "relay.start_agent = start_agent\n"
        "from nvres.launch import cli, launcher\n"
        "launcher._MOST_AGENT_CRASHES = 2\ncli.main()"
    )
    run = nvres_run("", entry=entry)
    assert run.wait() == 1
    assert "no processes left" in run.output and "cannot keep its agent running" in run.output


def test_a_new_agent_starts_a_collector_that_died_with_the_last_one(nvres_run, home):
    run = nvres_run(PRELUDE + "say(started=True); idle()")
    run.until(lambda: run.said("started"))
    [agent], collector = agents(home), own_collector()
    run.signal(signal.SIGSTOP)  # So that the next agent never meets this collector.
    agent.kill()
    collector.kill()
    run.until(lambda: not living([agent, collector]))
    run.signal(signal.SIGCONT)
    run.until(lambda: "started again" in nvres("events")[1])
