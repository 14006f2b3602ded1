import json
import re
import subprocess
import sys

from tests.support.ports import free_port
from tests.support.zygote import ROOT

EXAMPLES = ROOT / "examples"


def final_loss(job):
    return re.search(r"finished 50 steps with loss (\S+)", job.output)[1]


def test_restart_minimal_carries_on_from_its_checkpoint(start_job):
    job = start_job(EXAMPLES / "restart_minimal.py")
    assert job.wait() == [0] * 4
    assert re.findall(r"run (\d) starts after step (\d+)", job.output) == [("0", "0"), ("1", "20")]
    assert float(final_loss(job)) < 0.1
    assert not list(job.folder.glob("*.pt*"))


def test_restart_keep_model_ends_as_if_nothing_had_failed(start_job):
    jobs = []
    for fail_at in (25, -1):
        arguments = [f"--store-port={free_port()}", f"--fail-at={fail_at}"]
        jobs.append(start_job(EXAMPLES / "restart_keep_model.py", ranks=2, args=arguments))
        assert jobs[-1].wait() == [0, 0]
    restarted, unbroken = jobs
    assert "run 1 starts after step 20" in restarted.output
    assert "run 1" not in unbroken.output
    assert final_loss(restarted) == final_loss(unbroken)


def test_quickstart_shows_its_slow_rank_to_a_command_with_no_arguments(start_job):
    job = start_job(EXAMPLES / "quickstart.py", args=["100000"])

    def slow_ranks():
        command = [sys.executable, "-m", "nvres_tui", "status", "--json"]
        status = subprocess.run(command, capture_output=True, check=False).stdout or "{}"
        findings = json.loads(status).get("findings", ())
        return [finding["ranks"] for finding in findings if finding["kind"] == "slow_rank"]

    job.until(lambda: "nvres-top" in job.output)
    assert job.until(slow_ranks) == [[3]]
