"""How the launcher treats its agent. The test sets the clock, and answers for the agents."""

import os
import secrets
import subprocess
from multiprocessing.connection import Connection
from signal import SIGKILL, SIGTERM
from types import SimpleNamespace

import pytest

from nvres.agent.supervisor import AgentUpdate, ForkServerReady, LauncherSignalled, WorkerStarted
from nvres.launch import agent_process
from nvres.link import relay
from nvres.rank import identity
from nvres.wire.address import Address
from nvres.wire.nodes import Exited, Launcher, NodeHello, NodeOrder, Worker


class Host:
    def __init__(self, monkeypatch):
        self.now, self.agents, self.signals = 1000.0, [], []
        monkeypatch.setattr(agent_process, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(
            agent_process.signals, "send", lambda sent: self.signals.append(sent.signal)
        )
        monkeypatch.setattr(relay, "start_agent", self._start_agent)
        hello = NodeHello(
            job=identity.job_ref("key", None, "job"),
            host="host",
            node=secrets.token_hex(10),
            launcher=Launcher(1, 1, 1, "", shutdown_timeout=60),
        )
        rendezvous = SimpleNamespace(
            collector=Address("127.0.0.1", 0), store_if_late=None, job_store=None
        )
        self.agent = agent_process.AgentProcess(
            hello, rendezvous, SimpleNamespace(stopping=(SIGTERM,), collector=None)
        )
        self.supervisor = self.pipe.recv().supervisor
        self.supervisor.handle(ForkServerReady(), 0)
        self.supervisor.handle(NodeOrder(1, workers=(Worker(5, 0, 0, 1, 0, 1, "", 1, 0, 0),)), 0)
        self.supervisor.advance(0)
        self.supervisor.handle(WorkerStarted(5, 100, 1), 0)
        self.answer()

    def _start_agent(self, settings, start):
        """It exits with code 1 when its input is closed."""
        self.pipe = Connection(os.dup(settings.launcher_pipe))
        self.agents.append(subprocess.Popen(["sh", "-c", "read _"], stdin=subprocess.PIPE))
        return self.agents[-1]

    def answer(self):
        self.pipe.send(AgentUpdate(self.supervisor))
        self.agent.read()

    def turn(self, seconds_later, *events, is_training=True):
        self.now += seconds_later
        self.agent.read()
        self.agent.tell(list(events))
        self.agent.keep_running(is_training=is_training)


@pytest.fixture
def host(monkeypatch):
    yield (host := Host(monkeypatch))
    host.agent._listener.close()
    for agent in host.agents:
        agent.communicate()


def test_only_the_time_since_an_unanswered_message_counts_as_silence(host):
    host.turn(100)  # The launcher was suspended.
    host.turn(29)
    assert len(host.agents) == 1
    host.turn(1)
    host.agents[0].wait(timeout=30)  # The launcher kills it without waiting.
    assert [agent.poll() for agent in host.agents] == [-SIGKILL, None]


def test_a_stop_signal_reaches_the_workers_even_if_every_agent_hangs(host):
    host.turn(0, LauncherSignalled(SIGTERM))
    host.turn(2)
    assert len(host.agents) == 2 and not host.signals
    host.turn(5)
    assert host.signals[0] == SIGTERM
    host.turn(59)
    assert SIGKILL not in host.signals and host.agent.outcome is None
    host.turn(1)
    host.turn(0, Exited(5, -SIGKILL), is_training=False)
    assert host.signals[-1] == SIGKILL and "stopped by SIGTERM" in host.agent.outcome.summary
    assert [agent.wait() for agent in host.agents] == [-SIGKILL, -SIGKILL]


def test_crashes_that_are_far_apart_do_not_add_up(host):
    for _ in range(6):
        host.agents[-1].stdin.close()
        host.agents[-1].stdin = None
        host.pipe.close()
        host.turn(0, is_training=False)
        host.turn(1, is_training=False)
        host.now += 100
        host.answer()
    assert host.agent.outcome is None and len(host.agents) == 7
