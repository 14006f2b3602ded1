"""Unmodified scripts whose numbers go wrong, under `nvres-run`."""

import json

import pytest

from tests.support.cli import final_status, nvres

SCRIPT = """
import sys
import torch, torch.distributed as dist

case = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
network = torch.nn.Linear(4, 2)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(40):
    optimizer.zero_grad()
    outputs = (network if case == "bypass" else model)(torch.randn(4, 4))
    is_bad = case != "bypass" and (step, dist.get_rank()) == (20, 1)
    loss = (outputs * (not is_bad)).square().sum().sqrt()
    assert case != "next loss raises" or loss.isfinite()
    loss.backward()
    if case == "clipping raises":
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    optimizer.step()
dist.barrier()
"""
NAN = ("bad_numbers", [1], "loss.backward()", "NaN first appeared at step 20 in a gradient")


@pytest.mark.parametrize(
    ("case", "code", "expected"),
    [
        ("bypass", 0, ("diverged", [], "outputs = (network", "goes round the DDP wrapper")),
        ("next loss raises", 1, NAN),
        ("clipping raises", 1, NAN),
    ],
)
def test_the_finding_outlasts_a_job_that_ends_a_moment_later(nvres_run, case, code, expected):
    kind, ranks, source, words = expected
    run = nvres_run(SCRIPT, "--standalone", "--nproc-per-node=3", args=[case])
    assert run.wait() == code
    [finding] = [each for each in final_status(run)["findings"] if each["kind"] == kind]
    assert finding["ranks"] == ranks and finding["restart_helps"] is False
    assert source in SCRIPT.split("\n")[finding["location"]["line"] - 1]
    assert words in finding["summary"]
    assert words in json.dumps(json.loads(nvres("report", "--json")[1])["findings"])
