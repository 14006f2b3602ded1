"""Each screen against its text in screens/. UPDATE_SCREENS=1 writes those files anew."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from nvres.wire.address import Address
from nvres.wire.fault_cost import FaultCost
from nvres_collector.journal import Journal
from nvres_tui.client import Unreachable
from nvres_tui.dashboard.app import JobDirectory
from nvres_tui.live_jobs import LiveJob
from nvres_tui.sources.replay import Replay
from tests.support.dashboard import LARGE, viewing
from tests.support.findings import IN_FLIGHT, MISMATCH
from tests.support.journals import record
from tests.support.scenes import Scene, SceneSource

SCREENS = Path(__file__).parent / "screens"


def still():
    return 0


def troubled(ranks=4, **options):
    return Scene(ranks, **options).run(20).slow(2).run(10).crash(1, resume_from=100).run(8)


async def shows(viewer, name, *keys):
    await viewer.press(*keys)
    path = SCREENS / f"{name}.txt"
    if os.environ.get("UPDATE_SCREENS"):
        await asyncio.sleep(2)
        path.write_text(viewer.text)
    with suppress(AssertionError):
        await viewer.until(lambda: viewer.text == path.read_text(), seconds=30)
    assert viewer.text == path.read_text()


async def test_a_small_terminal():
    source = SceneSource(troubled())
    async with viewing(source, clock=still) as viewer:
        await shows(viewer, "ranks")
        await shows(viewer, "rank", "enter")
        await shows(viewer, "heat", "2")
        await shows(viewer, "findings", "3")
        await viewer.press("5")
        await viewer.sees("at step 124")
        await shows(viewer, "timeline", "down")
        await shows(viewer, "help", "1", "question_mark")
        await shows(viewer, "restart", "escape", "R", "4")
        await viewer.press("escape")
        source.error = Unreachable("no collector listens at node000:7411")
        await shows(viewer, "stale")


async def test_a_wide_terminal():
    scene = troubled(8, gpus=True, per_host=4).fail_check(6)
    async with viewing(SceneSource(scene), LARGE, clock=still) as viewer:
        await shows(viewer, "wide-ranks")
        await shows(viewer, "wide-rank", "down", "enter")
        await shows(viewer, "wide-timeline", "5")


async def test_thousands_of_ranks():
    scene = Scene(4096, gpus=True, per_host=8, simulated=True).slow(2560).slow(77, 0.8)
    async with viewing(SceneSource(scene), clock=still) as viewer:
        await shows(viewer, "many-ranks")
        await shows(viewer, "many-heat", "2")


async def test_what_a_fault_would_cost():
    scene = troubled()
    why = "snapshots need 12 GiB on node001, which has 9 GiB; raise NVRES_SNAPSHOT_MEMORY"
    scene.hear(FaultCost(1, rank=0, all_ranks=36, host=1036, why=why))
    async with viewing(SceneSource(scene), clock=still) as viewer:
        await shows(viewer, "at-risk", "3")


async def test_a_hang_and_its_restart():
    source = SceneSource(Scene().run(5).hang(3))
    async with viewing(source, clock=still) as viewer:
        await shows(viewer, "hang", "4")
        await viewer.press("R", "y")
        await viewer.sees("Restarting for")
        with source.lock:
            source.scene.findings = ()
            source.scene.resume(step=20)
        await shows(viewer, "restarted")


async def test_a_hang_that_no_restart_mends():
    scene = Scene().run(5).hang(2)
    scene.findings = ()
    async with viewing(SceneSource(scene.find(MISMATCH)), clock=still) as viewer:
        await shows(viewer, "mismatch", "4")
        await shows(viewer, "mismatch-finding", "3")
        await shows(viewer, "mismatch-restart", "R")


async def test_a_hang_without_a_culprit():
    scene = Scene().run(5).hang(2)
    scene.job.hang, scene.findings = replace(scene.job.hang, culprits=()), ()
    async with viewing(SceneSource(scene.find(IN_FLIGHT)), clock=still) as viewer:
        await shows(viewer, "in-flight", "4")
        await viewer.press("3")
        await viewer.sees("HANG in flight · whole job")
        await viewer.press("enter", "R")
        await viewer.sees("Cancel")
        assert "hang again" not in viewer.words


async def test_ascii():
    source = SceneSource(troubled(gpus=True, name="llamä 模型"))
    async with viewing(source, clock=still, ascii_only=True) as viewer:
        await shows(viewer, "ascii")
        for keys, text in ("2", "keeps up"), ("3", "evidence"), ("5", "cause"), ("R", "Cancel"):
            await viewer.press(keys)
            await viewer.sees(text)
            assert viewer.text.isascii()


async def test_the_picker():
    scenes = (Scene().run(), Scene(16, name="mixtral").run().hang(1))
    jobs = [LiveJob(Address("node000", 7411), s.summary(), True) for s in scenes]
    async with viewing(None, directory=JobDirectory(jobs, lambda: jobs, None)) as viewer:
        await shows(viewer, "picker")


async def test_a_replay():
    scene = troubled()
    snapshots = [scene.run().snapshot() for _ in range(20)]
    path = record(scene.job.state, snapshots, scene.job.events)
    async with viewing(Replay(Journal(path), still), clock=still) as viewer:
        await viewer.sees("REPLAY")
        await shows(viewer, "replay", "right_square_bracket")
