import pytest

from nvres.wire.telemetry import GpuReading, Health
from nvres.wire.views import RankView
from nvres_tui.dashboard.drawing import figures
from nvres_tui.dashboard.panels.rank_parts import gpu_readings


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
    spans = [span for line in gpu_readings(gpu, 200) for span in line]
    assert [span.text for span in spans if "warn" in span.tone] == alarms
    assert all(any(reason in span.text for span in spans) for reason in reasons)
    health = (Health("gpu", "pass"),)
    view = RankView(rank=0, initial_rank=0, host="a", pid=1, state="active", gpu=gpu, health=health)
    cell = figures.health(view)
    assert (cell.text, cell.tone) == ((alarms[0], "warn") if alarms else ("ok", "good"))
