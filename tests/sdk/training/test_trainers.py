"""The real Lightning and Transformers, on 2 ranks under nvres-run."""

import csv
import time
from contextlib import closing

import pytest

from nvres.rank.runtime import get_runtime
from nvres.training.trainers import adapter as trainers
from nvres.wire.operator import GetSnapshot, SnapshotAnswer
from nvres_tui.client import Client
from nvres_tui.live_jobs import pick_job
from tests.sdk.training.helpers import SCRIPTS, ask_for_restart
from tests.support.cli import final_status
from tests.support.waiting import until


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
    [restart] = final_status(run)["restarts"]
    assert (restart["steps_lost"], restart["resumed_step"]) == (0, last["step"])


def test_lightning_goes_on_from_the_runs_last_good_checkpoint_wherever_that_is(nvres_run):
    flags = ("--max-restarts=2", "--hang-timeout=3", "--no-watch")
    run = nvres_run(SCRIPTS / "lightning_restarts.py", *flags)
    for orders in (1, 2, 3):  # A good save, one of NaN, and one that hangs.
        run.until(lambda n=orders: len(run.said("awaits_order")) == n or run.code is not None)
        ask_for_restart("checkpoint")
    assert run.wait() == 0
    assert [said["start"] for said in run.said("start")] == [0, 10, 11, 11, 11]
    assert [(each["cause"], each["steps_lost"]) for each in final_status(run)["restarts"]] == [
        ("exception", 2),
        ("operator", 0),
        ("operator", 1),
        ("hang", 1),
    ]
    assert "step 11, and lost 1 step: the weights of step 12 held NaN" in run.output


def test_a_save_is_no_hang_for_as_long_as_it_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(trainers, "STALLED_SAVE_SECONDS", 0.3)
    monkeypatch.setattr(trainers, "_CHECK_SECONDS", 0.02)

    def is_protected_while_writing():
        (tmp_path / "checkpoint").write_bytes(bytes(4096))
        return get_runtime().progress.protections > 0

    with closing(trainers.SaveWatch(get_runtime())):
        until(is_protected_while_writing)
        deadline = time.monotonic() + 3 * trainers.STALLED_SAVE_SECONDS
        while time.monotonic() < deadline:
            assert is_protected_while_writing()
        until(lambda: get_runtime().progress.protections == 0)
        until(is_protected_while_writing)
    until(lambda: get_runtime().progress.protections == 0)
