import re

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.cells import cell_len

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.telemetry import GpuReading
from nvres.wire.views import Finding
from nvres_collector.analysis.scorer import SectionTime
from nvres_tui.dashboard.app import Directory
from nvres_tui.dashboard.drawing import stack
from nvres_tui.dashboard.drawing.ascii import to_ascii
from nvres_tui.dashboard.drawing.charts import plot, sparkline
from nvres_tui.dashboard.drawing.spans import Span, fit, pad_name, paragraph, width_of
from nvres_tui.dashboard.panels.rank_parts import gpu_readings
from nvres_tui.dashboard.panels.tiles import tile
from nvres_tui.live_jobs import LiveJob
from tests.support.dashboard import LARGE, viewing
from tests.support.scenes import Scene, SceneSource

ODD = "[/b][@click=x]\x1b[2J\x07\n模"
SHOWN = "[/b][@click=x]?[2J?"


async def test_brackets_escapes_and_newlines_stay_plain_text_everywhere():
    scene = Scene(name=ODD)
    for member in scene.job.state.members.values():
        member.host = ODD
    scene.breakdown = lambda rank: (SectionTime(ODD, "work", 1, 1),)
    scene.analysis = replace(scene.analysis, notes=(ODD,))
    scene.run().hang(1).fail_check(1, ODD, ODD).crash(1, 0, ODD)
    scene.find(Finding(kind="hang", section=ODD, cost=2, summary=ODD, advice=ODD, evidence=(ODD,)))
    scene.presence(1).stack = ODD
    source = SceneSource(scene)
    jobs = [LiveJob(Address("node000", 7411), scene.summary(), True)]

    async def plain(*keys, then):
        await viewer.press(*keys)
        await viewer.sees(then)
        lines = [strip.text for strip in viewer.strips]
        assert not re.search("[\x00-\x1f]", "".join(lines))
        assert [cell_len(line) for line in lines] == [LARGE[0]] * LARGE[1]

    async with viewing(None, LARGE, Directory(jobs, lambda: jobs, lambda _: source)) as viewer:
        await plain(then=f"▶{SHOWN}")
        await plain("enter", then=f"─Rank 1 on {SHOWN}")
        await plain("enter", then=f"FAIL {SHOWN}")
        await plain("2", then=f"rank 1 on {SHOWN}")
        await plain("3", then=f"→ {SHOWN}")
        await plain("4", then=f"HUNG {SHOWN}")
        await plain("5", "down", then=f"host {SHOWN}")
        await plain("1", "R", "4", then=f"without host {SHOWN}")
        await plain("escape", "slash", *"[/b]", "enter", then="/[/b]")
        source.error = NvresError(ODD)
        await plain(then=f"No fresh data: {SHOWN}")
        await plain("space", then=f"▌ {SHOWN}")


@given(st.text(st.sampled_from("ab .模é\n\t\x1b[")), st.integers(1, 30))
def test_text_keeps_to_its_width(text, width):
    assert cell_len(pad_name(text, width)) == width
    assert cell_len(to_ascii(text)) == cell_len(text)
    for line in (*paragraph(text, width), *stack.folded(text, width), *stack.whole(text, width)):
        assert width_of(fit([Span("x"), *line], width)) == width


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=12))
def test_charts_take_any_finite_numbers_and_leave_gaps_for_the_unknown(values):
    assert [glyph == " " for glyph in sparkline(values, len(values))] == [v is None for v in values]
    assert {width_of(line) for line in plot(values, 30, 3, str)} == {30}


@given(
    st.lists(st.integers(1, 600), min_size=1, max_size=40), st.integers(5, 200), st.integers(1, 40)
)
def test_the_heat_map_has_every_rank_once_and_always_fits(sizes, width, height):
    tiling = tile(tuple(sizes), width, height)
    cells = [n for row in tiling.rows for each in row for n in range(each.first, each.end)]
    assert cells == list(range(sum(sizes)))
    assert len(tiling.rows) <= height
    assert max(row[-1].x for row in tiling.rows) + tiling.tile_width <= width


def test_a_recovery_action_is_an_alarm_only_when_the_driver_asks_for_one():
    def alarms(action):
        lines = gpu_readings(GpuReading("GPU-a", recovery_action=action), 80)
        return [span.text for line in lines for span in line if "warn" in span.tone]

    assert alarms("reset") == ["reset"]
    assert alarms("none") == alarms(None) == []
