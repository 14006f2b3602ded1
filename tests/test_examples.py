"""Today's examples, and those of each release, run as they are written."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.ports import free_port
from tests.support.zygote import ROOT


def each_version_of(name):
    """An example that has not changed since a release is run once, as that release's."""
    paths = [ROOT / "examples" / name, *sorted(ROOT.glob(f"tests/releases/*/examples/{name}"))]
    distinct = {path.read_bytes(): path for path in paths}.values()
    return pytest.mark.parametrize("example", distinct, ids=lambda path: path.parents[1].name)


def final_loss(job):
    return re.search(r"finished 50 steps with loss (\S+)", job.output)[1]


@each_version_of("restart_minimal.py")
def test_restart_minimal_carries_on_from_its_checkpoint(start_job, example):
    job = start_job(example)
    assert job.wait() == [0] * 4
    assert re.findall(r"run (\d) starts after step (\d+)", job.output) == [("0", "0"), ("1", "20")]
    assert float(final_loss(job)) < 0.1
    assert not list(job.folder.glob("*.pt*"))


@each_version_of("restart_keep_model.py")
def test_restart_keep_model_ends_as_if_nothing_had_failed(start_job, example):
    jobs = []
    for fail_at in (25, -1):
        arguments = [f"--store-port={free_port()}", f"--fail-at={fail_at}"]
        jobs.append(start_job(example, ranks=2, args=arguments))
        assert jobs[-1].wait() == [0, 0]
    restarted, unbroken = jobs
    assert "run 1 starts after step 20" in restarted.output
    assert "run 1" not in unbroken.output
    assert final_loss(restarted) == final_loss(unbroken)


@each_version_of("quickstart.py")
def test_quickstart_shows_its_slow_rank_to_a_command_with_no_arguments(start_job, example):
    job = start_job(example, args=["100000"])

    def slow_ranks():
        command = [sys.executable, "-m", "nvres_tui", "status", "--json"]
        status = subprocess.run(command, capture_output=True, check=False).stdout or "{}"
        findings = json.loads(status).get("findings", ())
        return [finding["ranks"] for finding in findings if finding["kind"] == "slow_rank"]

    job.until(lambda: "nvres-top" in job.output)
    assert job.until(slow_ranks) == [[3]]


@each_version_of("language_model.py")
def test_the_language_model_learns_through_a_fault(start_job, example):
    flags = ["--steps=30", "--width=32", "--layers=1", "--fail-every=20"]
    job = start_job(example, ranks=2, args=flags)
    assert job.wait() == [0, 0]
    assert re.search(r"generation 1 starts at step (19|20) \((memory|peer)\)", job.output)
    first, last = map(float, re.findall(r"([\d.]+) bits per byte", job.output))
    assert last < first - 1


@each_version_of("sharded_model.py")
def test_the_sharded_model_ends_as_if_no_rank_had_been_killed(nvres_run, example):
    def output(*arguments):
        flags = ("--standalone", "--nproc-per-node=2", "--max-restarts=1")
        job = nvres_run(example, *flags, args=("--steps=12", *arguments))
        assert job.wait() == 0
        return job.output

    killed, undisturbed = output("--kill-at=8"), output()
    assert re.search(r"rank 1, pid \d+, starts at step [1-8] \(memory\)", killed)
    assert re.search(r"finished 12 steps with weights \w{16}", undisturbed)[0] in killed


@each_version_of("detector.py")
def test_the_detector_names_its_slow_rank(start_job, example):
    arguments = ["--steps", "30", "--interval", "0.3"]
    job = start_job(example, ranks=2, args=arguments)
    assert job.wait() == [0, 0]
    assert "straggler: rank 1" in job.output
