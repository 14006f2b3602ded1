"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes the real exporter."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import closing, suppress
from itertools import product

import pytest

from nvres.wire.address import Address
from nvres.wire.views import FaultCostView, Finding, Restart
from nvres_collector.analysis.detectors import DETECTORS
from nvres_collector.metrics import RANKS_PER_JOB, Metrics
from tests.support.journals import snapshot
from tests.support.ports import free_port
from tests.support.waiting import until
from tests.support.zygote import ROOT

DASHBOARD = json.loads((ROOT / "examples/grafana.json").read_text())
VARIABLES = {"$training_job": "llama", "$run": ".*", "$__rate_interval": "5m"}


class Prometheus:
    def __init__(self, folder, target):
        self._address = f"127.0.0.1:{free_port()}"
        scraped = {"job_name": "nvres", "static_configs": [{"targets": [str(target)]}]}
        settings = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scraped]}
        (folder / "prometheus.yml").write_text(json.dumps(settings))
        command = ["prometheus", f"--web.listen-address={self._address}", "--log.level=error"]
        files = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        self._process = subprocess.Popen([*command, *files], cwd=folder)

    def close(self):
        self._process.kill()
        self._process.wait()

    def labels(self, query):
        """Those of each series in the answer. A query that does not parse raises."""
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return [series["metric"] for series in json.load(answer)["data"]["result"]]

    def await_series(self, query):
        def has_some():
            with suppress(urllib.error.URLError):
                return self.labels(query)

        until(has_some, query)


def eventful(generation):
    """A large job that has every metric."""
    return snapshot(
        1,
        ranks=4096,
        generation=generation,
        findings=tuple(Finding(kind=kind, cost=0.3, summary="", advice="") for kind in DETECTORS),
        restarts=(Restart(generation=1, time=0, cause="died", state="done", seconds=0.1),),
        fault_cost=FaultCostView(rank=0, all_ranks=2, host=9),
        step=9,
        step_seconds=0.5,
        loss=2.0,
        goodput=0.9,
        steps_lost=3,
    )


@pytest.fixture
def prometheus(tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("prometheus is missing; install Debian's")
    with (
        closing(Metrics(Address("127.0.0.1", 0))) as metrics,
        closing(Prometheus(tmp_path, metrics.address)) as server,
    ):
        for generation in (1, 2):
            metrics.publish(eventful(generation))
            server.await_series(f"nvres_job_generation == {generation}")
        yield server


def test_each_query_has_series_with_the_labels_that_it_shows(prometheus):
    """One test, since a Prometheus takes seconds to find its target."""
    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for target in (*targets, *DASHBOARD["annotations"]["list"]):
        found = prometheus.labels(query := target["expr"])
        assert 0 < len(found) <= RANKS_PER_JOB, query
        shown = re.findall(r"\{\{(\w+)\}\}", json.dumps(target))
        assert all(label in series for label in shown for series in found), query
        grouped = re.findall(r"\w+", " ".join(re.findall(r" by \((.*?)\)", query)))
        [metric] = re.findall(r"nvres_\w+", query)
        assert set(grouped) <= prometheus.labels(metric)[0].keys(), query

    for variable in DASHBOARD["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label == variable["name"] and label in prometheus.labels(query)[0]

    # promtool's cases make their series up, so they would miss a misspelt label or value.
    rules = "\n".join(
        re.findall(r"(?s)expr:.*?labels:", (ROOT / "examples/alerts.yml").read_text())
    )
    selectors = re.findall(r'(\w+)\{(\w+)[=!~]+"(.*?)"\}', rules)
    assert len(selectors) == rules.count("{")
    for metric, label, values in selectors:
        for value in values.split("|"):
            assert prometheus.labels(f'{metric}{{{label}="{value}"}}'), (metric, value)


def test_the_panels_follow_the_variables_and_do_not_overlap():
    names = [variable["name"] for variable in DASHBOARD["templating"]["list"]]
    assert names == ["datasource", "training_job", "run"]
    cells = []
    for panel in DASHBOARD["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += product(range(x, x + width), range(y, y + height))
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
            assert 'training_job="$training_job", run=~"$run"' in target["expr"]
    assert len(set(cells)) == len(cells) and max(cells)[0] == 23
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
