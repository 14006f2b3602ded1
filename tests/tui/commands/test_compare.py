import json
import platform
from importlib.metadata import version

import pytest
from msgspec.structs import replace

from nvres.wire.nodes import Outcome
from nvres.wire.telemetry import GpuReading
from nvres_collector.control.changes import ChangeLog
from nvres_collector.control.status import HostTimings
from nvres_collector.control.versions import HOSTS_NAMED, Versions
from tests.support.cli import final_status, status
from tests.support.journals import START, record, snapshot, state
from tests.support.made_up_runs import made_up, reports
from tests.support.zygote import ROOT

RELEASED = ROOT / "tests/releases/cb214b6/journal.sqlite"


def run(number, versions=None, gpu=None, hosts="n", end=None, **options):
    name = f"llama-{number}"
    job = state(name, started=START + number, **end or {"ended": True})
    job = replace(job, versions=Versions(versions or {}))
    last = snapshot(400, name)
    reading = gpu and GpuReading("GPU-1", gpu)
    views = (replace(view, gpu=reading, host=f"{hosts}{view.rank // 2}") for view in last.ranks)
    packed = reports(made_up(number, **options))
    timings = [HostTimings(name, g, list(ranks), each, 0) for g, (ranks, each) in packed]
    return record(job, [replace(last, ranks=tuple(views))], more=timings)


def test_it_names_the_rank_the_section_the_hosts_and_the_versions(nvres):
    run(1, {"torch": {"2.8.0": ("n0",)}, "cuda": {"12.8": ("n0",)}}, "H100")
    mixed = {"torch": {"2.9.0": ("m0",), "2.8.0\x1b[2J": ("m1",)}, "cuda": {"12.8": ("m0",)}}
    run(2, mixed, "H200", "m", slow={3: 2})
    result = nvres("compare", "llama-1", "llama")
    assert (result.code, result.err) == (0, "")
    assert "Rank 3 on m1 got slower in forward, unlike the others" in result.out
    assert "new: m0, m1; gone: n0, n1" in result.out
    assert "differ in torch: 2.9.0 on m0; 2.8.0?[2J on m1" in result.out
    found = nvres("compare", "llama-1", "llama-2", "--json").json
    assert (found["schema"], found["step"]["verdict"], found["gate"]) == (1, "slower", None)
    assert {each["name"]: each["verdict"] for each in found["versions"]} == {
        "nvres": "unknown",
        "python": "unknown",
        "torch": "changed",
        "cuda": "same",
        "gpu": "changed",
    }


def test_the_gate_has_an_exit_code_for_each_result(nvres):
    run(1), run(2), run(3, slow={None: 1.2}), run(4, steps=5), run(5, steps=20, noise=0.3)
    for second, code, result, words in [
        ("llama-2", 0, "passed", "the limit is +10%"),
        ("llama-3", 1, "failed", "slower, which is more than 10%"),
        ("llama-4", 2, "unknown", "cannot judge: llama-4 has too few steps"),
        ("llama-5", 2, "unknown", "cannot judge: the runs are too noisy"),
    ]:
        done = nvres("compare", "llama-1", second, "--fail-above", "10%", "--json")
        assert (done.code, json.loads(done.out)["gate"]["result"]) == (code, result)
        assert words in done.err
    assert nvres("compare", "llama-3", "llama-1", "--fail-above", 0).code == 0
    assert "too few steps" in nvres("compare", "llama-1", "llama-4").out


def test_a_second_run_that_did_not_finish_can_fail_but_not_pass(nvres):
    crashed = {"ended": True, "outcome": Outcome(False)}
    run(1), run(2, end=crashed), run(3, end={"ended": False}), run(4, end=crashed, slow={None: 2})
    for second, code, words in [(2, 2, "2 failed;"), (3, 2, "3 has not ended;"), (4, 1, "slower")]:
        done = nvres("compare", "llama-1", f"llama-{second}", "--fail-above", 10)
        assert done.code == code and words in done.err
    assert nvres("compare", "llama-2", "llama-1", "--fail-above", 10).code == 0


def test_a_mistake_is_never_a_pass_or_a_slower_step(nvres, tmp_path):
    run(1), run(2)
    (damaged := tmp_path / "damaged.sqlite").write_text("no journal")
    for names, words in [
        (("llama", "llama"), "try `nvres compare llama-1 llama-2`"),
        (("llama-2", "llama"), "both are the run llama-2"),
        (("", "llama"), "a RUN is empty"),
        (("bert", "llama"), "bert"),
        ((damaged, "llama"), "damaged"),
        (("missing.csv", "llama"), "can't be read"),
    ]:
        assert nvres("compare", *names, "--fail-above", 5).failed_with(2, words)
    assert nvres("compare", "bert", "llama").failed_with(1, "bert")
    for limit in ("nan", "-1", "inf", "five"):
        assert nvres("compare", "llama-1", "llama", "--fail-above", limit).failed_with(2, limit)


def test_a_run_is_like_its_own_csv_and_an_old_one_has_unknown_versions(nvres, tmp_path):
    (exported := tmp_path / "old.csv").write_text(nvres("report", RELEASED, "--csv").out)
    found = nvres("compare", exported, RELEASED, "--json").json
    assert found["step"]["first"] == pytest.approx(found["step"]["second"], rel=0.01)
    assert "ranks" in nvres("compare", exported, RELEASED).out
    run(1, {"torch": {"2.9.0": ("n0",)}})
    found = nvres("compare", RELEASED, "llama", "--json").json
    assert {each["verdict"] for each in found["versions"]} == {"unknown"}


def test_the_versions_of_a_large_job_stay_small():
    versions, log = Versions(), ChangeLog()
    versions.attach(log, ("versions",))
    for n in range(4096):
        odd = n == 4000
        versions.note(f"n{n // 8}", [("driver", "550" if odd else "560"), (f"x{n % 50}", str(n))])
    assert versions.by_name["driver"] == {
        "560": tuple(f"n{n}" for n in range(HOSTS_NAMED)),
        "550": ("n500",),
    }
    assert len(log.unsaved) < 300


SCRIPT = """
import os, time
import torch.distributed as dist
import nvres

dist.init_process_group("gloo")
nvres.init(job="paced")
for step in range(40):
    with nvres.section("forward"):
        time.sleep(0.02)
    with nvres.section("sync", kind="wait"):
        dist.barrier()
    nvres.step()
while not os.path.exists({finish!r}):  # On a busy host, the collector may not be up yet.
    time.sleep(0.02)
"""


def test_real_ranks_report_their_versions_and_their_timings(nvres, start_job, tmp_path):
    job = start_job(SCRIPT.format(finish=str(finish := tmp_path / "finish")), 2)
    job.until(lambda: status().get("step") == 40)
    finish.touch()
    assert job.wait() == [0, 0]
    name = final_status(job)["run"]
    job.until(lambda: nvres("compare", RELEASED, name, "--json").json["step"])
    found = nvres("compare", RELEASED, name, "--json").json
    versions = {each["name"]: each["second"] for each in found["versions"]}
    assert versions["python"] == [platform.python_version()]
    assert versions["nvres"] == [version("nvres")]
    assert versions["torch"][0].startswith(version("torch"))
    assert found["step"]["second"] >= 0.02
    assert nvres("hosts", "--json").json["hosts"][0]["host"] == platform.node()


def test_a_failed_run_keeps_the_hosts_whose_ranks_it_lost(nvres):
    run(1)
    failed = state("llama-2", started=START + 2, ended=True, outcome=Outcome(False))
    last = snapshot(400, "llama-2")
    lost = (replace(view, rank=None, state="lost", host="n7") for view in last.ranks)
    record(failed, [replace(last, ranks=tuple(lost))])
    assert nvres("compare", "llama-1", "llama-2", "--json").json["second"]["hosts"] == ["n7"]
