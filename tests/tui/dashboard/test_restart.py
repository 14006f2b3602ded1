import threading

from nvres.wire.restarts import Resumed
from nvres_tui.client import Unreachable
from tests.support.dashboard import viewing
from tests.support.scenes import Scene, SceneSource, force


async def test_it_is_cancelled_unless_y_is_pressed():
    source = SceneSource(Scene().run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        for key in ("enter", "escape", "n", "q"):
            await viewer.press("R")
            await viewer.sees("Cancel")
            await viewer.press("R", "space", key)
            await viewer.loses("Cancel")
        await viewer.press("y", "R", "down", "y", "y")
        await viewer.sees("Waiting for the checkpoint")
        await viewer.press("enter")
        await viewer.sees("A restart waits for the next checkpoint")
    assert [order.when for order in source.orders] == ["checkpoint"]


async def test_rows_reorder_and_the_order_is_for_the_rank_that_was_chosen():
    source = SceneSource(Scene().run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        await viewer.press("down")
        with source.lock:
            source.scene.slow(2).slow(3, 0.5)
        await viewer.sees("node001 SLOW 0.50")
        await viewer.press("R", "3")
        await viewer.sees("llama generation 0 · 4 ranks", "Rank 1 on node000 will leave")
        await viewer.press("y")
        await viewer.sees("Restarting for")
    (order,) = source.orders
    assert (order.run, order.generation, order.exclude_ranks) == ("run-1", 0, (1,))


async def test_the_offer_keeps_its_rank_and_lapses_when_the_job_moves_on():
    source = SceneSource(Scene().run().slow(2))
    async with viewing(source) as viewer:
        await viewer.on_rank(2)
        await viewer.press("R", "4")
        await viewer.sees("Ranks 2-3 on node001 will leave")
        with source.lock:
            source.scene.slow(0, 0.2)
        await viewer.sees("Rank 0 on node000 is")
        assert "Ranks 2-3 on node001 will leave" in viewer.words
        with source.lock:
            source.scene.crash(1, resume_from=0)
        await viewer.sees("the job has moved on to generation 1")
        await viewer.press("y")
    assert not source.orders


async def test_the_collector_refuses_an_order_that_a_restart_overtook():
    source = SceneSource(Scene().run())
    restart = source.restart

    def overtaken(request):
        source.scene.crash(1, resume_from=0)
        return restart(request)

    source.restart = overtaken
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        await viewer.press(":")
        await viewer.click("Restart; it asks first")
        await viewer.sees("Cancel")
        await viewer.press("y")
        await viewer.sees("Refused: the job has moved on", "The job was left alone")
    assert source.scene.job.generation == 1


async def test_the_outcome_is_this_order_s_and_closes_by_itself():
    source, now = SceneSource(Scene().run()), [0]
    async with viewing(source, clock=lambda: now[0]) as viewer:
        await viewer.on_rank(0)
        await viewer.press("R", "y")
        await viewer.sees("Restarting for")
        with source.lock:
            source.scene.resume(step=0)
        await viewer.sees("Training again")
        with source.lock:
            source.scene.crash(1, resume_from=0)
        await viewer.sees("restarts 2", "generation 1, 4 ranks.", "310 ms until the first step")
        now[0] += 7
        await viewer.loses("Training again")


async def test_lost_steps_are_waited_for_and_stay_on_show():
    source, now = SceneSource(Scene().run()), [0]
    source.scene.hear(Resumed(0, 0, "fresh"))
    async with viewing(source, clock=lambda: now[0]) as viewer:
        await viewer.on_rank(0)
        await viewer.press("R", "y")
        await viewer.sees("Restarting for")
        with source.lock:
            source.scene.resume(step=10)
        await viewer.sees("Waiting to hear which step")
        with source.lock:
            source.scene.hear(Resumed(1, 10, "checkpoint", 17, "a reason"))
        await viewer.sees(
            "▲ It went back to the checkpoint of step 10, and lost 7 steps: a reason."
        )
        now[0] += 7
        assert not viewer.app.screen._progress.has_been_read
        await viewer.press("enter", "5")
        await viewer.sees("lost went back to the checkpoint", "steps lost 7")


async def test_a_choice_that_would_be_refused_says_so_beforehand():
    source = SceneSource(Scene(2).run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        await viewer.press("R", "4")
        await viewer.sees("Not possible: that would leave 0 ranks")
        await viewer.press("y", "escape")
        with source.lock:
            force(source.scene.job.lifecycle, phase="open")
            source.scene.run()
        await viewer.sees("R restart (off)")
        await viewer.press("R")
        await viewer.sees("No restart: the job cannot")
    assert not source.orders


async def test_an_order_without_an_answer_and_a_job_that_fails_instead():
    source = SceneSource(Scene().run())
    restart = source.restart

    def lost(request):
        raise Unreachable("no answer came")

    source.restart = lost
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        await viewer.press("R", "y")
        await viewer.sees("may have arrived all the same")
        source.restart = restart
        await viewer.press("enter", "R", "y")
        await viewer.sees("Restarting for")
        with source.lock:
            source.scene.end("the barrier timed out")
        await viewer.sees("The job failed before it ran again. the barrier timed out")


async def test_read_only_has_no_restart_and_no_profile():
    source = SceneSource(Scene().run().hang(1), read_only="this key is view-only")
    async with viewing(source) as viewer:
        await viewer.sees("HUNG", "read-only")
        assert "restart " not in viewer.words.replace("restart.", "restart ")
        await viewer.press("R", "y")
        await viewer.sees("No restart: this key is view-only")
        await viewer.press("P", "y")
        await viewer.sees("No profile: this key is view-only")
        await viewer.press("ctrl+p")
        await viewer.sees("Show the timeline", "Open the selected rank")
        assert "it asks first" not in viewer.words
    assert not source.orders


async def test_a_source_that_blocks_leaves_the_keys_working_and_turns_actions_off():
    source, now = SceneSource(Scene().run()), [0]
    frame, blocked, freed = source.frame, threading.Event(), threading.Event()

    def blocking(wanted):
        blocked.set()
        freed.wait()
        return frame(wanted)

    async with viewing(source, clock=lambda: now[0]) as viewer:
        await viewer.on_rank(0)
        source.frame = blocking
        await viewer.until(blocked.is_set)
        await viewer.press("down")
        await viewer.on_rank(1)
        now[0] += 12
        await viewer.sees("STALE: 12 s old", "Actions are off")
        await viewer.press("R", "y")
        await viewer.sees("No restart: the data is 12 s old")
        freed.set()
        await viewer.sees("data 0 s old", "Healthy")
    assert not source.orders


async def test_r_on_a_finished_restart_offers_another():
    source = SceneSource(Scene().run())
    async with viewing(source, clock=lambda: 0) as viewer:
        await viewer.on_rank(0)
        await viewer.press("R", "y")
        await viewer.sees("Restarting for")
        with source.lock:
            source.scene.resume(step=0)
        await viewer.sees("Training again")
        await viewer.press("R")
        await viewer.sees("llama generation 1 · 4 ranks", "Cancel")
    assert len(source.orders) == 1
