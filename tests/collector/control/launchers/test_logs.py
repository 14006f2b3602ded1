"""Last lines in restarts' records, the relay to agents, and what a view-only key gets."""

import pytest
from msgspec.structs import replace

from nvres.wire.codec import Packet
from nvres.wire.logs import ChooseLogs, Cursor, GetLogs, Output, Piece
from nvres.wire.operator import GetFrame, GetSnapshot, Wanted
from nvres.wire.restarts import Policy
from nvres.wire.session import Refused
from nvres_collector.control import reporting
from nvres_collector.control.state import Send
from nvres_collector.control.status import ViewRequest
from tests.collector.control.launchers import pretend
from tests.collector.control.launchers.pretend import Site


def ask(site, request, *, may_control=True):
    """What control does about it."""
    site.core.receive(b"operator", Packet(request), site.now, may_control=may_control)
    [action] = [each for each in site.core.flush() if isinstance(each, Send | ViewRequest)]
    return action


def kill(site, rank, *lines, **how):
    process = next(each for each in site.processes() if each.worker.rank == rank)
    process.exit(how.pop("code", -9), last_lines=lines, **how)
    return process


def test_a_culprits_last_lines_displace_those_of_ranks_that_died_of_it():
    site = Site(3, max_restarts=1)
    site.wait(1)
    for rank in range(4):
        kill(site, rank, f"echo {rank}", code=1, summary="Connection reset", secondary=True)
    kill(site, 5, "step 7", "NCCL WARN")
    site.wait(5)
    [restart] = site.state.restarts.history
    assert restart.ranks == (5,) and len(restart.last_lines) == 3
    first = restart.last_lines[0]
    assert (first.rank, first.host, first.lines) == (5, "n2", ("step 7", "NCCL WARN"))


def test_a_replaced_ranks_last_lines_are_in_its_restart_and_the_fatal_ones_in_the_status():
    site = Site(1, policy=Policy(), max_restarts=1)
    site.wait(1)
    kill(site, 1, "first")
    site.wait(3)
    assert reporting.status(site._run.job).last_lines == ()
    kill(site, 0, "second")
    site.wait(10)
    status = reporting.status(site._run.job)
    assert (status.state, status.restarts[0].how) == ("failed", "replaced")
    assert [each.lines for each in status.restarts[0].last_lines] == [("first",)]
    assert [(each.rank, each.lines) for each in status.last_lines] == [(0, ("second",))]


def test_a_request_goes_to_one_agent_and_the_record_stands_in_for_a_silent_one():
    site = Site(2, max_restarts=1)
    site.wait(1)
    dead = kill(site, 3, "gone").worker.incarnation
    site.wait(3)
    relayed = ask(site, request := GetLogs(site.state.run, 3))
    assert (relayed.peers, relayed.message.request) == ([site.nodes[1].peer], request)
    site.nodes[1].say(
        Output(relayed.message, piece := Piece(Cursor(dead, 0), b"x", 0, kept=(dead,)))
    )
    [answer] = [each for each in site.core.flush() if isinstance(each, Send)]
    assert answer.peers == [b"operator"]
    assert (answer.message.host, answer.message.piece, answer.message.last_lines) == (
        "n1",
        piece,
        (),
    )
    site.nodes[1].cut = True
    site.wait(5)
    answer = ask(site, request).message
    assert answer.problem == "the agent on n1 does not answer"
    assert [each.lines for each in answer.last_lines] == [("gone",)]


def test_readers_cannot_use_up_an_agents_allowance():
    site = Site(1)
    site.wait(1)
    answers = [ask(site, GetLogs(site.state.run, 0)).message for _ in range(100)]
    refused = [each for each in answers if isinstance(each, Refused)]
    assert len(refused) == 75 and all(each.retry for each in refused)
    site.wait(1)
    assert ask(site, GetLogs(site.state.run, 0)).peers == [site.nodes[0].peer]


def test_a_large_job_shows_rank_0_and_the_culprits():
    site = Site(10, max_restarts=1)
    site.wait(1)
    kill(site, 13)
    site.wait(3)
    chosen = ask(site, ChooseLogs(site.state.run)).message
    assert ([each.rank for each in chosen.ranks], chosen.total) == ([0, 13], 20)
    assert "has no rank 20" in ask(site, ChooseLogs(site.state.run, 20)).message.reason


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_view_only_key_gets_output_only_if_the_job_shares_it(monkeypatch, is_shared):
    monkeypatch.setattr(pretend, "JOB", replace(pretend.JOB, shares_logs=is_shared))
    site = Site(1, max_restarts=1)
    for _ in range(2):
        site.wait(1)
        kill(site, 1, "a secret")
        site.wait(3)
    run = site.state.run
    for request in (GetLogs(run, 1), ChooseLogs(run)):
        answer = ask(site, request, may_control=False).message
        assert ("--share-logs" in getattr(answer, "reason", "")) is not is_shared
    for request in (GetSnapshot(run), GetFrame(run, Wanted(event=2))):
        assert repr(ask(site, request)).count("a secret") == 2
        assert ("a secret" in repr(ask(site, request, may_control=False))) is is_shared
    assert "a secret" not in repr(site._run.job.events)
