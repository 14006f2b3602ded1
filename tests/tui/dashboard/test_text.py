import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.cells import cell_len

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.fault_cost import FaultCost
from nvres.wire.telemetry import GpuReading, Health
from nvres.wire.views import Finding, RankView
from nvres_collector.analysis.scorer import SectionTime
from nvres_tui.dashboard.app import JobDirectory
from nvres_tui.dashboard.heat_map import tile
from nvres_tui.dashboard.rank_detail import gpu_readings
from nvres_tui.dashboard.stacks import stack_lines
from nvres_tui.dashboard.terminal import to_ascii
from nvres_tui.dashboard.text import (
    GOOD,
    WARN,
    fit,
    line,
    pad_host,
    paragraph,
    plot,
    rank_health,
    sparkline,
)
from nvres_tui.live_jobs import LiveJob
from tests.support.dashboard import LARGE, viewing
from tests.support.scenes import Scene, SceneSource, force

ODD = "[/b][@click=x]\x1b[2J\x07\n模"
SHOWN = "[/b][@click=x]?[2J?"


async def test_brackets_escapes_and_newlines_stay_plain_text_everywhere():
    scene = Scene(name=ODD)
    for member in scene.members.values():
        force(member, host=ODD)
    scene.breakdown = lambda rank: (SectionTime(ODD, "work", 1, 1),)
    scene.analysis = replace(scene.analysis, notes=(ODD,))
    scene.run().hang(1).fail_check(1, ODD, ODD).crash(1, 0, ODD)
    scene.find(Finding(kind="hang", section=ODD, cost=2, summary=ODD, advice=ODD, evidence=(ODD,)))
    scene.presence(1).stack = ODD
    scene.hear(FaultCost(1, why=ODD))
    source = SceneSource(scene)
    jobs = [LiveJob(Address("node000", 7411), scene.summary(), True)]

    async def plain(*keys, then):
        await viewer.press(*keys)
        await viewer.sees(then)
        lines = [strip.text for strip in viewer.strips]
        assert not re.search("[\x00-\x1f]", "".join(lines))
        assert [cell_len(each) for each in lines] == [LARGE[0]] * LARGE[1]

    async with viewing(None, LARGE, JobDirectory(jobs, lambda: jobs, lambda _: source)) as viewer:
        await plain(then=f"▶ {SHOWN}")
        await plain("enter", then=f"─Rank 1 on {SHOWN}")
        await plain("enter", then=f"FAIL {SHOWN}")
        await plain("2", then=f"rank 1 on {SHOWN}")
        await plain("3", then=f"→ {SHOWN}")
        await plain(then=f"costs no step: {SHOWN}")
        await plain("4", then=f"HUNG {SHOWN}")
        await plain("5", "down", then=f"host {SHOWN}")
        await plain("1", "R", "4", then=f"without host {SHOWN}")
        await plain("escape", "slash", *"[/b]", "enter", then="/[/b]")
        source.error = NvresError(ODD)
        await plain(then=f"No fresh data: {SHOWN}")
        await plain("space", then=f"▌ {SHOWN}")


@given(st.text(st.sampled_from("ab .模é\n\t\x1b[")), st.integers(1, 30))
def test_text_keeps_to_its_width(text, width):
    assert cell_len(pad_host(text, width)) == width
    assert cell_len(to_ascii(text)) == cell_len(text)
    folded, whole = stack_lines(text, width), stack_lines(text, width, whole=True)
    for each in (*paragraph(text, width), *folded, *whole):
        assert cell_len(fit(line("x", each), width).plain) == width


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), max_size=12))
def test_charts_take_any_finite_numbers_and_leave_gaps_for_the_unknown(values):
    assert [glyph == " " for glyph in sparkline(values, len(values))] == [v is None for v in values]
    assert {each.cell_length for each in plot(values, 30, 3, str)} == {30}


@given(
    st.lists(st.integers(1, 600), min_size=1, max_size=40), st.integers(5, 200), st.integers(1, 40)
)
def test_the_heat_map_has_every_rank_once_and_always_fits(sizes, width, height):
    tiling = tile(tuple(sizes), width, height)
    cells = [n for row in tiling.rows for each in row for n in range(each.first, each.end)]
    assert cells == list(range(sum(sizes)))
    assert len(tiling.rows) <= height
    assert max(row[-1].x for row in tiling.rows) + tiling.tile_width <= width


def alarms_of(gpu):
    spans = ((each.plain, span) for each in gpu_readings(gpu, 200) for span in each.spans)
    return [text[span.start : span.end] for text, span in spans if WARN in span.style]


def test_a_recovery_action_is_an_alarm_only_when_the_driver_asks_for_one():
    def alarms(action):
        return alarms_of(GpuReading("GPU-a", recovery_action=action))

    assert alarms("reset") == ["reset"]
    assert alarms("none") == alarms(None) == []


@pytest.mark.parametrize(
    ("reasons", "alarms"),
    [
        (("power cap",), []),
        (("clock setting", "sync boost"), []),
        (("thermal slowdown", "power cap"), ["thermal slowdown"]),
        (("one from a newer rank",), ["one from a newer rank"]),
    ],
)
def test_only_a_throttle_that_healthy_gpus_lack_is_an_alarm(reasons, alarms):
    gpu = GpuReading("GPU-a", throttle_reasons=reasons)
    assert alarms_of(gpu) == alarms
    assert all(any(reason in each.plain for each in gpu_readings(gpu, 200)) for reason in reasons)
    health = (Health("gpu", "pass"),)
    view = RankView(rank=0, initial_rank=0, host="a", pid=1, state="active", gpu=gpu, health=health)
    assert rank_health(view) == ((alarms[0], WARN) if alarms else ("ok", GOOD))
