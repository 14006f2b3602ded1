import re
import shutil
import subprocess
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from nvres.wire.address import Address
from nvres.wire.errors import NvresError
from nvres.wire.views import FaultCostView, Finding, Restart
from nvres_collector.metrics import EXPIRY_SECONDS, RANKS_PER_JOB, REASONS, Metrics
from tests.support.journals import snapshot
from tests.support.zygote import ROOT

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is missing; install Debian's prometheus"
)
ALERTS = ROOT / "examples/alerts.yml"
CASES = Path(__file__).with_name("alerts_test.yml")


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
def metrics(now):
    with closing(Metrics(Address("127.0.0.1", 0), clock=lambda: now[0])) as served:
        yield served


def scrape(metrics):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{metrics.address}/metrics") as answer:
        return answer.read().decode()


def samples(metrics, name):
    families = text_string_to_metric_families(scrape(metrics))
    return [sample for family in families for sample in family.samples if sample.name == name]


def died(generation, **fields):
    fields = {"cause": "died", "state": "done", "seconds": 0.1} | fields
    return Restart(generation=generation, time=0, **fields)


def busy_job():
    slow = Finding(kind="slow_rank", ranks=(777,), cost=0.3, summary="", advice="")
    figures = {"step": 9, "step_seconds": 0.5, "loss": 2.0, "goodput": 0.9}
    job = snapshot(1, ranks=1000, job='a "b"\\\n\x1b', findings=(slow,), **figures)
    ranks = tuple(replace(view, score=0.5) if view.rank == 777 else view for view in job.ranks)
    return replace(job, ranks=ranks, restarts=(died(1),))


def test_labels_are_bounded_and_keep_the_worst(metrics):
    metrics.publish(busy_job())
    metrics.count_refusals({f"reason{n}": 1 for n in range(100)})
    scores = samples(metrics, "nvres_rank_score")
    assert len(scores) == RANKS_PER_JOB
    job = {"training_job": 'a "b"\\ ?', "run": "llama-1"}
    assert (scores[0].labels, scores[0].value) == (job | {"rank": "777", "host": "n388"}, 0.5)
    refusals = samples(metrics, "nvres_refusals_total")
    assert (len(refusals), sum(each.value for each in refusals)) == (REASONS + 1, 100)


def test_the_unknown_has_no_series_and_a_job_that_is_gone_expires(metrics, now):
    metrics.publish(snapshot(1, state="failed"))
    assert samples(metrics, "nvres_job_loss") == []
    assert [s.labels["state"] for s in samples(metrics, "nvres_job_state") if s.value] == ["failed"]
    now[0] += EXPIRY_SECONDS
    assert "llama" not in scrape(metrics)


def test_each_fault_that_a_job_can_have_has_its_cost(metrics):
    def costs(cost):
        metrics.publish(snapshot(1, fault_cost=cost))
        return {s.labels["fault"]: s.value for s in samples(metrics, "nvres_fault_cost_steps")}

    assert costs(FaultCostView(rank=0, all_ranks=2, host=9)) == {
        "rank": 0,
        "all_ranks": 2,
        "host": 9,
    }
    assert costs(FaultCostView(rank=1, all_ranks=1)) == {"rank": 1, "all_ranks": 1}
    assert costs(None) == {}


def test_restart_counters_never_go_down(metrics):
    blamed_at_first = died(2, cause="exception", state="restarting")
    for restarts in [(died(1),), (died(1), blamed_at_first), (died(2),), (died(2), died(3))]:
        metrics.publish(snapshot(1, restarts=restarts))
    counted = samples(metrics, "nvres_restarts_total")
    assert {each.labels["cause"]: each.value for each in counted if each.value} == {"died": 3}


def test_a_port_in_use_is_one_line(metrics):
    with pytest.raises(NvresError, match=r"cannot serve metrics on .* give --metrics a free port"):
        Metrics(metrics.address)


def test_the_alerts_and_the_manual_name_the_metrics_that_exist(metrics):
    metrics.publish(busy_job())
    served = set(re.findall(r"^# TYPE (\w+)", scrape(metrics), re.MULTILINE))
    assert set(re.findall(r"nvres_\w+", ALERTS.read_text())) < served
    assert set(re.findall(r"`(nvres_\w+)`", (ROOT / "docs/history.md").read_text())) == served


@needs_promtool
def test_promtool_accepts_the_metrics(metrics):
    metrics.publish(busy_job())
    metrics.count_refusals({"wrong_key": 1})
    subprocess.run(["promtool", "check", "metrics"], input=scrape(metrics), text=True, check=True)


@needs_promtool
def test_promtool_accepts_the_alerts_and_they_fire():
    subprocess.run(["promtool", "check", "rules", ALERTS], check=True)
    subprocess.run(["promtool", "test", "rules", CASES], check=True)


def test_each_alert_has_a_case_in_which_it_fires_and_one_in_which_it_is_quiet():
    rules, cases = set(re.findall(r"- alert: (\w+)", ALERTS.read_text())), CASES.read_text()
    assert set(re.findall(r"alertname: (\w+), exp_alerts: \[\]", cases)) == rules
    assert set(re.findall(r"alertname: (\w+)\s+exp_alerts:\s+- exp_labels", cases)) == rules
