from nvres_tui.dashboard import rank_table
from tests.support.dashboard import viewing
from tests.support.scenes import Scene, SceneSource


async def test_the_cursor_follows_the_worst_until_moved_and_then_stays_on_its_rank():
    source = SceneSource(Scene(300).run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        with source.lock:
            source.scene.slow(250)
        await viewer.on_rank(250)

        await viewer.press("end")
        await viewer.on_rank(299)
        await viewer.press("up", "k")
        await viewer.on_rank(297)
        with source.lock:
            source.scene.slow(297, 0.3)
        await viewer.sees("row 1 ")
        assert viewer.cursor[:3] == ["297", "node148", "SLOW"]

        await viewer.press("pagedown")
        await viewer.sees("row 15 ")
        await viewer.press("home")
        await viewer.on_rank(297)

        viewer.app.screen.query_one("RankTable").scroll_to(y=200)  # As the scrollbar does.
        await viewer.sees("row 201 ")
        await viewer.on_rank(198)
    assert max(len(frame.table.rows) for frame in source.frames) == 49
    assert source.closed


async def test_filter_problems_and_sort():
    source = SceneSource(Scene(40, gpus=True).run().slow(21).slow(30, 0.9))
    async with viewing(source) as viewer:
        await viewer.on_rank(21)
        await viewer.press("p")
        await viewer.sees("2 of 40 ranks", "problems only")

        await viewer.press("slash", *"qR")  # While typing, keys are only text.
        await viewer.sees("No rank matches")
        await viewer.press("backspace", "backspace", *"node015", "enter")
        await viewer.sees("1 of 40 ranks", "/node015")
        await viewer.on_rank(30)
        await viewer.press("slash", "escape")
        await viewer.sees("2 of 40 ranks")

        await viewer.press("escape", "s")
        await viewer.sees("─40 ranks · by rank")
        await viewer.on_rank(0)
        await viewer.press("S")
        await viewer.on_rank(39)
        await viewer.press(*"ssssss")
        await viewer.sees("by power", "POWER▼")  # It had been left out for lack of room.


async def test_without_gpus_their_columns_and_orders_are_gone():
    async with viewing(SceneSource(Scene().run()), (150, 24)) as viewer:
        await viewer.sees("SLOWEST WAIT STEP HEALTH", "Healthy")
        await viewer.press(*"ssss")
        await viewer.sees("by wait")
        await viewer.press("s")
        await viewer.sees("worst first")


async def test_a_key_is_painted_though_its_rows_never_come():
    source = SceneSource(Scene(200).run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        with source.lock:
            await viewer.press("s")
            await viewer.sees("by rank")
            await viewer.until(lambda: not viewer.app._batch_count, "painting")


async def test_a_large_table_is_paused_round_the_cursor(monkeypatch):
    monkeypatch.setattr(rank_table, "_MOST_HELD_ROWS", 60)
    async with viewing(SceneSource(Scene(200).run())) as viewer:
        await viewer.on_rank(0)
        await viewer.press("end")
        await viewer.on_rank(199)
        await viewer.press("space")
        await viewer.sees("PAUSED · 60 of 200 ranks")
        await viewer.on_rank(199)
        await viewer.press("home")
        await viewer.on_rank(140)


async def test_a_paused_table_holds_still_and_can_be_explored_while_the_header_stays_live():
    source = SceneSource(Scene(200).run())
    async with viewing(source) as viewer:
        await viewer.on_rank(0)
        await viewer.press("space")
        await viewer.sees("PAUSED")
        with source.lock:
            source.scene.slow(150)
        await viewer.sees("Rank 150 on node075")
        await viewer.press("end")
        await viewer.on_rank(199)
        await viewer.press("slash", *"150", "enter")
        await viewer.on_rank(150)
        assert viewer.cursor[2:4] == ["active", "1.00"]
        await viewer.press("space")
        await viewer.sees("node075 SLOW 0.62")


async def test_the_mouse():
    source = SceneSource(Scene().run().slow(2))
    async with viewing(source) as viewer:
        await viewer.click("3 node001")
        await viewer.on_rank(3)
        await viewer.click("1 node000", times=2)
        await viewer.sees("Rank 1 on node000", "typical peer")
        await viewer.click("Esc back")
        await viewer.click("HOST")
        await viewer.sees("by host")
        await viewer.click("started")
        await viewer.sees("2027-01-15 08:00:00")
        await viewer.click("Heat map")
        await viewer.click("0.62")
        await viewer.sees("rank 2 on node001 SLOW")
        await viewer.click("R restart")
        await viewer.click("without rank 2")
        await viewer.click("y Restart")
        await viewer.sees("Accepted")
    assert source.orders[0].exclude_ranks == (2,)
