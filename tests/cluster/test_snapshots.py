"""Shards that outlive their host, and snapshots under a real limit of memory."""

import json
import os
import re
from contextlib import suppress

import psutil
import pytest

from nvres.wire import cgroups
from tests.cluster.network import on_host
from tests.sdk.training.helpers import PRELUDE, SCRIPTS
from tests.support.snapshots import agent_among, buffers_of
from tests.support.waiting import until

EACH_STEP = {"NVRES_SNAPSHOT_EVERY": "1"}
FLAGS = [
    "--max-restarts=2",
    "--node-timeout=4",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=node1:29400",
]


def said(runs, key):
    return [facts for run in runs for facts in run.said(key)]


def alone(nvres_run, ranks, settings):
    flags = ("--standalone", f"--nproc-per-node={ranks}")
    run = nvres_run(SCRIPTS / "layouts.py", *flags, args=[json.dumps(settings)])
    assert run.wait() == 0
    return run


def start(nvres_run, hosts, flags, settings):
    """Rank 0 waits for the file `go` in step 6."""
    arguments = [json.dumps(settings | {"faults": [[6, "top", [0], "go"]]})]
    script = SCRIPTS / "layouts.py"
    return [
        nvres_run(script, *FLAGS, *flags, args=arguments, **on_host(h, EACH_STEP)) for h in hosts
    ]


def await_copies(hosts, runs, count):
    runs[0].while_running(lambda: said(runs, "waiting"))

    def have_all():
        held = (buffers_of(agent_among(host.processes)) for host in hosts)
        return all(sum(step == 6 for _, step in each) == count for each in held)

    until(have_all, "the copies of step 6")


@pytest.mark.parametrize(
    ("layout", "wrapped", "each"), [("fsdp", True, 1), ("pipeline", False, 1), ("hsdp", False, 2)]
)
def test_a_spare_takes_a_lost_hosts_shards_from_another(
    hosts, nvres_run, tmp_path, layout, wrapped, each
):
    settings = {"layout": layout, "wrapped": wrapped, "steps": 9, "width": 50_000}
    flags = ["--nnodes=2", f"--nproc-per-node={each}"]
    runs = start(nvres_run, hosts[:2], flags, settings)
    await_copies(hosts[:2], runs, 2 * each)
    runs += start(nvres_run, hosts[2:3], flags, settings)
    runs[2].while_running(lambda: "stands by as a spare" in runs[2].output)
    if layout == "hsdp":  # The replicas make a copy of the shards needless.
        sizes = sorted(
            p.stat().st_size for p in buffers_of(agent_among(hosts[0].processes)).values()
        )
        assert sizes[0] < sizes[-1] / 20
    hosts[1].kill()
    (tmp_path / "go").touch()
    assert [runs[0].wait(), runs[2].wait()] == [0, 0]
    assert {(each["start"], each["source"]) for each in runs[2].said("source")} == {(6, "peer")}
    calm = alone(nvres_run, 2 * each, settings)
    assert dict(s["final"] for s in said(runs, "final")) == dict(
        s["final"] for s in calm.said("final")
    )
    until(lambda: not any(host.processes() for host in hosts), "all to end")


def test_without_a_spare_the_shards_are_divided_anew(hosts, nvres_run, tmp_path):
    settings = {"layout": "fsdp", "wrapped": False, "steps": 9, "width": 7, "same_batch": True}
    runs = start(nvres_run, hosts[:3], ["--nnodes=2:3", "--nproc-per-node=1"], settings)
    await_copies(hosts[:3], runs, 2)
    assert until(lambda: hosts[0].status()["fault_cost"], "the cost")["host"] is not None
    hosts[2].kill()
    (tmp_path / "go").touch()
    assert [runs[0].wait(), runs[1].wait()] == [0, 0]
    assert [(s["start"], s["size"]) for s in said(runs, "source") if s["start"]] == [(6, 2)] * 2
    [weights], [expected] = said(runs, "weights"), alone(nvres_run, 1, settings).said("weights")
    assert weights["weights"] == pytest.approx(expected["weights"], abs=1e-5)


@pytest.fixture
def cgroup():
    """A memory cgroup inside this process's own. Gives its folder and its limit's file."""
    for parent in cgroups._folders(cgroups._MEMBERSHIP, cgroups._MOUNTS):
        with suppress(OSError):
            (folder := parent / f"nvres-test-{os.getpid()}").mkdir()
            if limit := next(
                (folder / n for n, *_ in cgroups._LIMITS if (folder / n).exists()), None
            ):
                break
            folder.rmdir()
        pytest.skip("no memory cgroup can be made here")
    else:
        pytest.skip("this process is in no cgroup")
    yield folder, limit
    for pid in (folder / "cgroup.procs").read_text().split():
        with suppress(psutil.Error):
            psutil.Process(int(pid)).kill()
    until(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
    folder.rmdir()


def test_snapshots_give_way_when_the_job_needs_their_memory(nvres_run, cgroup, tmp_path):
    folder, limit = cgroup
    limit.write_text(str(2000 << 20))
    entry = tmp_path / "in_cgroup.py"
    entry.write_text(
        f"import os; open('{folder}/cgroup.procs', 'w').write(str(os.getpid()))\n"
        "from nvres.launch.cli import main; main()"
    )
    script = f"""
def used():
    counts = dict(map(str.split, Path("{folder}/memory.stat").read_text().splitlines()))
    return int(counts["shmem"]), int(counts.get("anon") or counts["rss"])

model = torch.nn.Embedding(2**20, 64)
for step in nvres.Resume(None, model=model).steps(8):
    if step == 4:
        shared, own = used()
        more = torch.ones((2000 << 20) - own - shared // 2, dtype=torch.uint8)
        say(before=shared >> 20, after=used()[0] >> 20)
        del more
say(at_end=used()[0] >> 20)
"""
    run = nvres_run(PRELUDE + script, "--standalone", entry=entry, env=EACH_STEP)
    assert run.wait() == 0
    [facts], [end] = run.said("before"), run.said("at_end")
    assert facts["before"] >= 512 and facts["after"] == end["at_end"] == 0
    assert re.search("a fault costs all steps since the start: snapshots need 512 MiB", run.output)
