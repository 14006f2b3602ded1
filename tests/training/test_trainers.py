"""The real Lightning and Transformers, on 2 ranks under nvres-run."""

import csv

import pytest

from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres_tui.client import Client
from nvres_tui.live_jobs import pick_job
from tests.training.helpers import SCRIPTS, ask_for_restart


def logged_by_lightning(run, folder):
    files = folder.glob("logs/*/*/metrics.csv")
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines())]


def logged_by_transformers(run, folder):
    return [said["logged"] for said in run.said("logged")]


@pytest.mark.parametrize(
    ("script", "logged"),
    [("with_lightning.py", logged_by_lightning), ("with_transformers.py", logged_by_transformers)],
    ids=["lightning", "transformers"],
)
def test_findings_are_logged_and_an_operators_restart_loses_no_step(
    nvres_run, tmp_path, script, logged
):
    def culprits():
        return {float(row.get("nvres/slow_rank/rank") or -1) for row in logged(run, tmp_path)}

    flags = ("--nproc-per-node=2", "--no-watch")
    run = nvres_run(SCRIPTS / script, *flags, env={"HF_HUB_OFFLINE": "1"})
    run.until(lambda: 1 in culprits() or run.code is not None, 200)
    job = pick_job(None)
    with Client(job.address) as client:
        snapshot = client.ask(GetSnapshot(job.summary.run), SnapshotAnswer).snapshot
    assert snapshot.step > 0
    assert ("slow_rank", (1,), "forward") in [
        (finding.kind, finding.ranks, finding.section) for finding in snapshot.findings
    ]

    ask_for_restart("checkpoint")
    assert run.wait(200) == 0
    last = [said for said in run.said("step") if said["first"] == 0][-1]
    assert [(said["start"], said["weight"]) for said in run.said("start")[2:]] == [
        (last["step"], last["weight"])
    ] * 2
    assert run.said("step")[-1]["step"] == last["step"] + 2
