import json
import math

import msgspec
import pytest
from msgspec.structs import replace

from nvres.wire import codec
from nvres.wire.fault_cost import FaultCost
from nvres.wire.operator import (
    Cell,
    GetEvents,
    GetFrame,
    GetSnapshot,
    GetStacks,
    RestartRequest,
    Selection,
    Wanted,
)
from nvres.wire.views import Snapshot
from nvres_collector.analysis.scorer import RankScore, SectionTime
from nvres_collector.control import reporting
from nvres_collector.control.status import ViewRequest
from nvres_collector.views.columns import RankColumns
from nvres_collector.views.frames import Composer
from nvres_collector.views.history import History
from tests.simulation.job import Job
from tests.simulation.world import World
from tests.support.scenes import STUCK, WAITING, Scene, force


def frame(scene, **wanted):
    answer = scene.answer(GetFrame("run-1", Wanted(**wanted)))
    return codec.decode_answer(codec.encode(answer)).frame


def test_json_has_null_for_unknown_and_never_nan():
    scene = Scene().run(3)
    scene.breakdown = lambda rank: (SectionTime("a", "work", math.inf, math.nan),)
    odd = {0: RankScore(math.nan, wait_share=math.inf)}
    scene.analysis = replace(scene.analysis, ranks=odd, loss=math.nan, step_seconds=math.inf)
    scene.job.clock.now += 1
    scene.analyse()
    snapshot = scene.snapshot()
    public = json.loads(json.dumps(msgspec.to_builtins(snapshot), allow_nan=False))
    assert (public["loss"], public["step_seconds"], public["scored"]) == (None, None, 0)
    assert [public["ranks"][0][name] for name in ("score", "gpu", "wait_share")] == [None] * 3
    assert msgspec.convert(public, Snapshot) == snapshot


def test_each_rank_has_its_state():
    scene = Scene(7).run().hang(1)
    members = scene.members
    scene.presence(2).peer = None
    force(members[3], rank=None)
    force(members[4], out="lost", why="killed by SIGKILL")
    force(members[5], out="done")
    force(members[6], pid=None)
    scene.presence(6).peer = None
    snapshot = scene.snapshot()
    states = [view.state for view in snapshot.ranks]
    assert states == ["waiting", "hung", "unreachable", "spare", "lost", "done", "starting"]
    assert [view.rank for view in snapshot.ranks] == [0, 1, 2, None, None, 5, 6]
    assert (snapshot.state, snapshot.alive, snapshot.spares, snapshot.starting) == ("hung", 2, 1, 1)
    assert snapshot.ranks[4].why == "killed by SIGKILL"


def test_a_frame_shows_a_decision_at_once():
    scene = Scene().run()
    assert frame(scene).job.state == "running"
    scene.control.request_restart(RestartRequest("run-1", "1", "ada", when="checkpoint"))
    assert frame(scene).job.pending_restart.asked_by == "ada"
    scene.control.request_restart(RestartRequest("run-1", "2", "ada"))
    job = frame(scene).job
    assert (job.state, job.generation, job.restart_count) == ("restarting", 1, 1)
    assert frame(scene.end("out of memory")).job.cannot_restart


def test_what_a_fault_costs_lasts_until_a_restart_or_the_end():
    scene = Scene().run()
    assert scene.snapshot().fault_cost is None
    figures = {"rank": 1, "all_ranks": 2, "host": 12, "snapshot_every": 2, "why": "slow links"}
    scene.hear(FaultCost(0, **figures))
    assert msgspec.to_builtins(frame(scene).job.fault_cost) == figures
    assert scene.crash(1, resume_from=4).snapshot().fault_cost is None
    scene.hear(FaultCost(1, rank=3))
    assert scene.snapshot().fault_cost.rank == 3
    assert scene.end().snapshot().fault_cost is None


def test_what_a_fault_costs_comes_from_the_rank_that_is_now_rank_0():
    scene = Scene().run()
    scene.hear(FaultCost(0, rank=7))
    force(scene.members[0], rank=None)
    force(scene.members[3], rank=0)
    scene.presence(3).symptoms = (FaultCost(0, rank=1),)
    assert scene.snapshot().fault_cost.rank == 1


def test_a_frame_says_which_restarts_would_be_refused():
    scene = Scene(2).run()
    assert set(frame(scene, rank=0, refusals=True).refusals) == {"without_host"}
    assert scene.job.generation == 0


def test_a_viewer_is_sent_only_what_it_shows():
    def size(ranks, **wanted):
        scene = Scene(ranks, gpus=True, per_host=8).run(2)
        return len(codec.encode(scene.answer(GetFrame("run-1", Wanted(**wanted)))))

    table = {"table": Selection(count=20), "rank": 3, "events": True}
    assert size(2048, **table) < size(64, **table) + 100
    assert size(2048, heat="host") < 3 * 2048


def test_a_snapshot_has_step_parts_for_the_worst_ranks_and_a_frame_for_any():
    scene = Scene(100).run().slow(90)
    detailed = [view.rank for view in scene.snapshot().ranks if view.sections]
    assert detailed == [*range(31), 90]
    assert frame(scene, rank=70).rank.rank.sections
    assert frame(scene, rank=100).rank is None


def test_replay_composes_the_same_frame_from_snapshots():
    scene, history = Scene(8, gpus=True), History()
    for happen in (scene.run, lambda: scene.slow(5), lambda: scene.crash(1, 4), scene.run):
        happen()
        snapshot = scene.snapshot()
        history.add(snapshot, ranks := RankColumns.of(snapshot.ranks))
    wanted = {"table": Selection(), "heat": "group", "rank": 5, "events": True, "event": 4}
    live = frame(scene, **wanted)
    assert Composer(ranks).frame(snapshot, history, scene.job.events, Wanted(**wanted)) == live
    assert live.table.rows[0].trend == bytes([100, 62, 62, 62])
    assert live.rank.history["temperature_c"] == (65, 89, 89, 89)
    assert "ValueError" in live.event.restart.traceback


def test_history_is_bounded_and_repeated_observations_add_nothing():
    scene = Scene().run(3)
    scene.analyse()
    assert len(frame(scene).loss) == 3
    assert len(frame(scene.run(200), rank=0).rank.history["score"]) == 120


def test_the_heat_map_keeps_hosts_together_whatever_their_ranks():
    scene = Scene(4)
    for rank, member in scene.members.items():
        force(member, host="ab"[rank % 2])
    scene.scores[1] = None
    heat = frame(scene.slow(2, 0.5).fail_check(3), heat="host").heat
    assert (heat.names, heat.sizes) == (("a", "b"), (2, 2))
    assert heat.initial_ranks == heat.ranks == ((0, 1), (2, 1), (1, 1), (3, 1))
    assert list(heat.cells) == [100, 50, Cell.UNSCORED, Cell.UNHEALTHY]


def test_stacks_are_grouped_with_the_culprit_first_even_if_it_is_mute():
    scene = Scene(5).run().hang(3)
    scene.presence(0).stack = None

    def groups(**request):
        answer = scene.answer(GetStacks("run-1", **request))
        return [(group.ranks, group.text) for group in answer.groups]

    assert groups() == [((3,), STUCK), ((1, 2, 4), WAITING), ((0,), None)]
    assert groups(initial_rank=2) == [((2,), WAITING)]
    scene.presence(3).stack = None
    assert groups()[0] == ((0, 3), None)
    assert scene.snapshot().stacks[0].ranks == (0, 3)


def test_events_after_a_number():
    world = World(seed=0)
    job = Job(world, 2)
    assert world.run(10, until=lambda: job.is_stepping(0))
    job.ranks[0].raise_()
    assert world.run(10, until=lambda: job.is_stepping(1))
    request = GetEvents(world.state.run, after=1)
    world.collector.receive(b"viewer", codec.Packet(request), world.now, may_control=False)
    (answer,) = world.collector.flush()
    assert [event.number for event in answer.message.events] == [2, 3]


@pytest.mark.parametrize(
    "selection", [Selection(filter="x" * 129), Selection(count=10**6), Selection(first=-1)]
)
def test_a_request_out_of_bounds_is_malformed(selection):
    packet = codec.Packet(GetFrame("run-1", Wanted(table=selection)))
    with pytest.raises(codec.WireError):
        codec.decode_packet(codec.encode(packet))


def test_a_snapshot_of_the_worst_says_how_many_it_leaves_out():
    scene = Scene(40).run().slow(33).slow(7, 0.8)
    answer = scene.answer(GetSnapshot("run-1", worst=3))
    assert [view.rank for view in answer.snapshot.ranks] == [0, 7, 33]
    assert (answer.ranks_left_out, answer.snapshot.alive) == (37, 40)


def test_a_status_without_ranks_is_shown_with_the_last_that_were_analysed():
    scene = Scene(8).run().slow(5)
    status = replace(scene.status(), ranks=(), state="restarting")
    request = GetFrame("run-1", Wanted(table=Selection()))
    shown = scene.view.answer(ViewRequest(b"", request, status, lacks_ranks=True)).frame
    assert (shown.job.state, shown.table.total) == ("restarting", 8)
    assert shown.table.rows[0].rank.rank == 5


def test_a_snapshot_that_is_encoded_rank_by_rank_reads_the_same():
    answer, pauses = Scene(8, gpus=True).run().fail_check(2).answer(GetSnapshot("run-1")), []
    frame = codec.encode_snapshot(answer, lambda: pauses.append(1))
    assert codec.decode_answer(frame) == answer and len(pauses) >= 8


def test_a_large_jobs_ranks_are_read_later_as_they_were(monkeypatch):
    scene = Scene(8, gpus=True).run()
    expected = scene.status()
    monkeypatch.setattr(reporting, "LARGE", 4)
    status = scene.status()
    scene.presence(1).heard += 1
    force(scene.members[1], out="lost")
    assert (status.ranks, status.size) == ((), 8)
    assert status.read(lambda: None) == expected


def test_a_large_job_is_listed_anew_for_a_viewer_only_if_scoring_has_not(monkeypatch):
    monkeypatch.setattr(reporting, "LARGE", 4)
    scene = Scene(8)
    reporter = reporting.Reporter(scene.job)

    def is_listed(is_busy=False):
        asked = reporter.view_request(b"", GetFrame("run-1"), is_busy=is_busy)
        assert asked.lacks_ranks == (asked.status.size == 0)
        return not asked.lacks_ranks

    reporter.status()
    assert not is_listed()
    scene.job.clock.now += 2
    assert (is_listed(), is_listed()) == (True, False)
    force(scene.job.lifecycle, generation=1)
    assert (is_listed(is_busy=True), is_listed()) == (False, True)
