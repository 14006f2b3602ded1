"""--preflight with real CUDA and NCCL. Two nodes share one card."""

import re

import pytest

from tests.support.ports import free_port

pytestmark = pytest.mark.usefixtures("one_gpu")

SCRIPT = """
    import psutil, torch
    from tests.support.jobs import say

    launcher = psutil.Process().parent().parent()
    probes = [p.pid for p in launcher.children(recursive=True) if p.name() == "nvres-probe"]
    was_started = torch.cuda.is_initialized()
    say(probes=probes, was_started=was_started, sum=torch.ones(3).cuda().sum().item())
"""


def test_two_nodes_test_their_link_over_nccl_and_leave_the_card_free(nvres_run):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    # NCCL lets ranks share a card only if it takes them for different hosts.
    shared = {"PET_STANDALONE": "0", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    runs = [
        nvres_run(SCRIPT, "--preflight", *flags, env=shared | {"NCCL_HOSTID": name})
        for name in ("first", "second")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    output = "".join(run.output for run in runs)
    assert re.search(r"2 hosts passed .* runs at \S+ [MG]B/s \(NCCL, for each GPU\)", output)
    for run in runs:
        [said] = run.said("probes")
        assert (said["probes"], said["was_started"], said["sum"]) == ([], False, 3)
