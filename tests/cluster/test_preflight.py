"""--preflight, with hosts that are network namespaces and links that are really throttled."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.network import on_host

SCRIPT = """
    import os, socket, torch, torch.distributed as dist
    from tests.support.jobs import say

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    say(host=socket.gethostname(), total=total.item())
    dist.destroy_process_group()
"""
DROP_ALL_BUT_THE_FIRST_NODE = """
table inet broken {
    chain input { type filter hook input priority 0; iifname "eth0" ip saddr != 192.0.2.1 drop; }
}
"""


@pytest.fixture
def start(nvres_run):
    def start(hosts, nnodes):
        flags = [f"--nnodes={nnodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
        return [nvres_run(SCRIPT, "--preflight", *flags, **on_host(host)) for host in hosts]

    return start


def trained_on(runs):
    said = [facts for run in runs for facts in run.said("host")]
    assert all(facts["total"] == len(said) for facts in said)
    return sorted(facts["host"] for facts in said)


def output(runs):
    return "".join(run.output for run in runs)


def nvres(*words):
    command = [Path(sys.executable).with_name("nvres"), *words]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_a_throttled_first_node_gives_way_to_a_spare(hosts, start):
    hosts[0].throttle("20mbit")
    runs = start(hosts[:3], 3)
    runs[0].while_running(lambda: "nvres-top" in runs[0].output)
    runs += start(hosts[3:], 3)
    assert [run.wait() for run in runs] == [0, 0, 0, 0]
    assert trained_on(runs) == ["node2", "node3", "node4"]
    [(blamed, rate)] = re.findall(
        r"(\w+) failed its preflight: .* ran at (\S+) MB/s", output(runs[1:])
    )
    assert blamed == "node1" and float(rate) < 5
    assert "3 of 4 hosts passed" in output(runs)
    assert nvres("hosts", "--bad").split() == ["node1"]


@pytest.mark.long
def test_without_a_spare_the_job_names_the_host_and_stops(hosts, start):
    hosts[1].throttle("20mbit")
    runs = start(hosts[:3], 3)
    assert [run.wait() for run in runs] == [1, 1, 1]
    assert trained_on(runs) == []
    why = "node2 failed its preflight: all-reduce with 2 good hosts ran at"
    assert all(why in run.output and "it has no spare" in run.output for run in runs)
    assert why in nvres("explain")
    [finding] = json.loads(nvres("status", "--json"))["findings"]
    assert finding["kind"] == "preflight" and why in finding["summary"]
    runs[0].until(lambda: not any(host.processes() for host in hosts))


@pytest.mark.long
def test_healthy_hosts_pass_with_one_line(hosts, start):
    runs = start(hosts, 4)
    assert [run.wait() for run in runs] == [0, 0, 0, 0]
    assert trained_on(runs) == [host.name for host in hosts]
    [line] = [line for line in output(runs).splitlines() if "preflight" in line]
    assert re.search(r"4 hosts passed in .* runs at \S+ [MG]B/s \(gloo\)", line)


@pytest.mark.long
def test_two_throttled_hosts_of_four_are_both_left_out(hosts, start):
    hosts[1].throttle("20mbit")
    hosts[3].throttle("100mbit")
    runs = start(hosts, "2:4")
    assert [run.wait() for run in runs] == [0, 0, 0, 0]
    assert trained_on(runs) == ["node1", "node3"]


@pytest.mark.long
def test_one_slow_link_between_two_hosts_blames_neither(hosts, start):
    hosts[1].throttle("20mbit")
    runs = start(hosts[:2], 2)
    assert [run.wait() for run in runs] == [0, 0]
    assert trained_on(runs) == ["node1", "node2"]
    assert re.search("between node1 and node2 ran .* none is blamed", output(runs))
    assert nvres("hosts", "--bad").split() == []


@pytest.mark.long
def test_a_host_that_reaches_only_the_collector_is_left_out(hosts, start):
    """Its collectives hang, and one host that it can reach does not clear it."""
    hosts[2].run("nft", "-f", "-", text=DROP_ALL_BUT_THE_FIRST_NODE)
    runs = start(hosts, "3:4")
    assert [run.wait() for run in runs] == [0, 0, 0, 0]
    assert trained_on(runs) == ["node1", "node2", "node4"]
