import re
from functools import partial

from msgspec.structs import replace

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.fault_cost import FaultCost
from nvres.wire.views import Finding
from nvres_collector.journal import Journal
from nvres_tui.dashboard.app import JobDirectory
from nvres_tui.live_jobs import LiveJob
from nvres_tui.sources.replay import Replay
from tests.support.dashboard import LARGE, viewing
from tests.support.journals import record
from tests.support.scenes import Scene, SceneSource, force


async def test_walking_the_heat_map():
    scene = Scene(64, gpus=True, per_host=8).run().slow(21)
    async with viewing(SceneSource(scene)) as viewer:
        await viewer.press("2")
        await viewer.sees("rank 21 on node002 GPU 5 SLOW")
        for keys, rank in (["right"], 22), (["down"], 30), (["l", "l"], 32), (["home"], 0):
            await viewer.press(*keys)
            await viewer.sees(f"rank {rank} on")
        await viewer.press("left", "up", "b")
        await viewer.sees("by peer group", "stage1", "rank 0 on")
        await viewer.press("w", "enter")
        await viewer.sees("─Rank 21 on node002")
        await viewer.press("escape")
        await viewer.sees("by peer group")


async def test_a_finding_leads_to_its_culprit_and_its_stack():
    scene = Scene().run().slow(2).slow(1, 0.8)
    force(scene.members[1], rank=3)
    force(scene.members[3], rank=1)
    source = SceneSource(scene.run())
    async with viewing(source) as viewer:
        await viewer.sees("Findings (2)")
        await viewer.press("tab", "tab", "down")
        await viewer.sees("▶ SLOW RANK rank 1")
        await viewer.press("enter")
        await viewer.sees("Rank 1 on node001", "initial rank 3")
        await viewer.press("s")
        await viewer.sees("no answer so far")
        scene.presence(3).stack = '  File "/home/train.py", line 7, in main\n    step()\n'
        await viewer.sees("train.py:7 main step()")
    assert source.stacks_wanted == [3]


async def test_stacks_are_asked_for_on_opening_and_unfold():
    source = SceneSource(Scene().run())
    async with viewing(source) as viewer:
        await viewer.sees("RUNNING")
        await viewer.press("4")
        await viewer.sees("Ranks 0-3", "No answer")
        with source.lock:
            source.scene.hang(2)
        await viewer.sees("4 Hang", "Rank 2 HUNG", "(+11) layer11.py")
        await viewer.press("enter")
        await viewer.sees("torch/layer0.py")
        assert "loss.backward()" not in viewer.words
        assert viewer.app.screen.query_one("StacksPanel").show_vertical_scrollbar
        await viewer.press("end")
        await viewer.sees("loss.backward()")
        await viewer.press("R")
        await viewer.sees("without rank 2")
    assert source.stacks_wanted == [None]


async def test_the_timeline_keeps_its_event_as_others_come():
    source = SceneSource(Scene().run().crash(1, resume_from=0))
    async with viewing(source) as viewer:
        await viewer.press("5")
        await viewer.sees("cause exception", "abort 31 ms")
        await viewer.press("down", "enter", "J", "J")
        await viewer.sees('File "/home/train.py", line 41')
        with source.lock:
            source.scene.slow(3)
        await viewer.sees("finding rank 3")
        assert viewer.cursor[1] == "restart"


async def test_the_headline_claims_health_only_when_every_rank_was_judged():
    scene = Scene()
    scene.scores = dict.fromkeys(range(4))
    scene.analysis = replace(scene.analysis, notes=("no peers: each group has one rank",))
    source = SceneSource(scene.run())
    async with viewing(source) as viewer:
        await viewer.sees("No scores: no peers: each group", "active no peers")
        with source.lock:
            scene.scores |= {0: 1.0, 1: 1.0}
            scene.run()
        await viewer.sees("2 of 4 ranks have a score")
        await viewer.press("3")
        await viewer.sees("not judged no peers")
        with source.lock:
            scene.presence(1).peer = None
            scene.analyse()
        await viewer.sees("1 of 4 ranks are not reporting")
        with source.lock:
            scene.end("rank 1 was killed")
        await viewer.sees("FAILED", "The job failed: rank 1 was killed")


async def test_a_view_that_was_hidden_when_the_job_ended_shows_the_end():
    scene = Scene().run()
    source = SceneSource(scene)
    async with viewing(source) as viewer:
        await viewer.sees("active")
        await viewer.press("3")
        with source.lock:
            force(scene.members[1], out="lost")
            scene.end("rank 1 was killed")
        await viewer.until(lambda: source.frames[-1].job.outcome and source.frames[-1].table)
        source.error = NvresError("the collector has exited")
        await viewer.press("1")
        await viewer.sees("FAILED", "LOST")
        await viewer.loses("active")


async def test_help_themes_resizing_and_quitting():
    async with viewing(SceneSource(Scene(40, gpus=True).run().slow(2))) as viewer:
        await viewer.on_rank(2)
        await viewer.press("question_mark")
        await viewer.sees("Restart; it asks first")
        await viewer.press("q")
        await viewer.loses("Help")

        def background():
            return next(iter(viewer.strips[10])).style.bgcolor.triplet.red

        await viewer.until(lambda: background() < 50)
        await viewer.press("t")
        await viewer.until(lambda: background() > 200)

        for size in (1, 1), (24, 9):
            await viewer.pilot.resize_terminal(*size)
            await viewer.press("2", "down", "3", "5", "1", "enter", "R", "escape", "escape")
        await viewer.pilot.resize_terminal(*LARGE)
        await viewer.sees("MEMORY", "typical peer", "Timeline ·")
        await viewer.press("q")
        await viewer.until(lambda: viewer.app.return_code == 0)


async def test_picking_a_job_and_then_another():
    sources = {name: SceneSource(Scene(name=name).run()) for name in ("llama", "mixtral")}
    jobs = [
        LiveJob(Address("node000", 7411), replace(each.scene.summary(), run=name), True)
        for name, each in sources.items()
    ]
    directory = JobDirectory(jobs, lambda: jobs, lambda job: sources[job.summary.run])
    async with viewing(None, directory=directory) as viewer:
        await viewer.press("down", "enter")
        await viewer.sees("mixtral RUNNING")
        await viewer.press("o", "escape", "o")
        await viewer.click("llama")
        await viewer.sees("llama RUNNING")
        await viewer.until(lambda: sources["mixtral"].closed)


async def test_the_controls_of_a_replay():
    scene, now = Scene(), [0]
    snapshots = [scene.run().snapshot() for _ in range(101)]
    path = record(scene.job.state, snapshots, scene.job.events)
    async with viewing(Replay(Journal(path), lambda: now[0])) as viewer:
        await viewer.sees("REPLAY 08:00:01")
        await viewer.press(*"]]}[")
        await viewer.sees("REPLAY 08:00:21")
        await viewer.press(*"+++-")
        await viewer.sees("▶ 4×")
        now[0] += 5
        await viewer.sees("REPLAY 08:00:41")
        await viewer.press("space")
        await viewer.sees("PAUSED")
        await viewer.click("08:01:41")
        await viewer.sees("END", "REPLAY 08:01:41")
        await viewer.press("space")
        await viewer.sees("▶ 4×", "REPLAY 08:00:01")
        await viewer.press("R")
        await viewer.sees("No restart: this is a replay")


async def test_a_hung_job_whose_stacks_have_not_come_is_not_said_to_have_no_ranks():
    source = SceneSource(Scene().run().hang(3))
    async with viewing(source) as viewer:
        await viewer.sees("HUNG")
        with source.lock:  # The frame that has the stacks is held back.
            await viewer.press("4")
            await viewer.sees("0 stacks", "Asking…")
        await viewer.sees("data.py:12")


async def test_stacks_from_before_a_restart_give_way_to_fresh_ones_that_stay():
    scene, now = Scene().run().hang(3), [0]
    source = SceneSource(scene)

    def answer(stack):
        with source.lock:
            for rank in range(4):
                scene.presence(rank).stack = stack

    async with viewing(source, clock=lambda: now[0]) as viewer:
        await viewer.sees("HUNG")
        await viewer.press("4")
        await viewer.sees("data.py:12")
        await viewer.press("R", "y")
        await viewer.sees("Restarting for")
        await viewer.press("4")
        await viewer.sees("The job is restarting")
        assert "data.py" not in viewer.words and not source.stacks_wanted
        with source.lock:
            scene.job.hang, scene.findings = None, ()
            answer(None)
            scene.resume(step=0)
        await viewer.sees("Asking…")
        answer('  File "/home/train.py", line 7, in main\n    step()\n')
        await viewer.sees("train.py:7")
        now[0] += 11
        answer(None)
        fetched = len(source.frames)
        await viewer.until(lambda: len(source.frames) > fetched + 2)
        await viewer.sees("1 stack from 11 s ago", "train.py:7")
    assert source.stacks_wanted == [None]


async def test_a_new_run_is_followed_unless_the_old_one_is_being_read(monkeypatch):
    monkeypatch.setattr("nvres_tui.dashboard.app._LOOK_SECONDS", 0.1)
    old, new, jobs = Scene().run().end("interrupted"), Scene().run(), []
    summary = replace(new.summary(), run="run-2", started=new.job.now)
    directory = JobDirectory([], lambda: jobs, lambda job: SceneSource(new))
    async with viewing(SceneSource(old), directory=directory) as viewer:
        await viewer.press("5")
        jobs.append(LiveJob(Address("node000", 1), summary, True))
        await viewer.sees("llama FAILED", "A new run of this job has started")
        await viewer.press("1")
        await viewer.sees("llama RUNNING", "Following a new run")


async def test_a_rank_that_was_left_out_comes_last():
    scene = Scene().run()
    force(scene.members[0], out="excluded")
    async with viewing(SceneSource(scene.run())) as viewer:
        await viewer.on_rank(1)
        await viewer.sees("(0) node000 excluded")


async def test_steps_at_risk_are_marked_when_they_are_over_a_minute_and_could_be_fewer():
    source = SceneSource(scene := Scene().run())
    async with viewing(source) as viewer:
        for steps, step_seconds, shown in (240, 0.25, "240"), (241, 0.25, "▲241"), (1, 90, "1"):
            with source.lock:
                scene.analysis = replace(scene.analysis, step_seconds=step_seconds)
                scene.hear(FaultCost(0, all_ranks=steps))
                scene.analyse()
            await viewer.sees(f"at risk {shown} ")
        with source.lock:
            scene.end()
        await viewer.loses("at risk")


async def test_trends_give_way_to_long_figures():
    scene = Scene().run(30)
    scene.analysis = replace(scene.analysis, loss=0.0001234)
    force(scene.job.restarts, count=1234)
    scene.analyse()
    async with viewing(SceneSource(scene)) as viewer:
        await viewer.sees("loss 0.0001234", "restarts 1234 goodput 100%")


async def test_workers_that_are_still_importing_are_no_alarm():
    async with viewing(SceneSource(Scene())) as viewer:
        await viewer.sees("Starting: 0 of 4 ranks are here")


async def test_a_rank_that_is_still_starting_is_no_alarm():
    scene = Scene().run()
    scene.presence(1).peer = None
    force(scene.members[1], pid=None)
    scene.analyse()
    async with viewing(SceneSource(scene)) as viewer:
        await viewer.sees("1 of 4 ranks are still starting", "1 node000 starting")
        await viewer.press("2")
        await viewer.sees("init starting")
        await viewer.press("right", "enter")
        await viewer.sees("starting score")


async def test_a_hang_leaves_the_trends_as_they_were():
    source = SceneSource(Scene().run(30))

    def trends():
        return re.findall("[▁-▇]+", viewer.text.split("\n")[1])

    async with viewing(source, LARGE) as viewer:
        await viewer.sees("step 120")
        before = trends()
        with source.lock:
            source.scene.run(60, stepping=False)  # Until the collector calls it a hang.
            source.scene.run = partial(source.scene.run, stepping=False)
            source.scene.hang(1).run(200)
        await viewer.sees("HUNG")
        assert trends() == before and len(set(before[1])) > 3


async def test_the_cursor_stays_on_a_finding_of_any_kind_while_it_changes():
    def finding(id, *ranks, cost):
        return Finding(id=id, kind="odd_socks", ranks=ranks, cost=cost, summary=id, advice="")

    source = SceneSource(Scene().find(finding("a", 0, cost=0.5)).find(finding("b", 1, cost=0.1)))
    async with viewing(source) as viewer:
        await viewer.sees("node000 ODD SOCKS")
        await viewer.press("3", "down")
        await viewer.sees("▶ ODD SOCKS rank 1")
        with source.lock:
            source.scene.findings = source.scene.findings[:1]
            source.scene.find(finding("c", 2, cost=0.3)).find(finding("b", 1, 3, cost=0.2))
        await viewer.sees("▶ ODD SOCKS ranks 1, 3")
