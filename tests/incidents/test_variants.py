"""Hangs that are harder to tell: ties, chains of waits, restarts, and work that looks alike."""

import re
import textwrap

import pytest

from tests.support.cli import nvres, status

LOOP = """
import ctypes, os, sys, threading, time
from datetime import timedelta
import torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
rank = int(os.environ["RANK"])
{setup}
def main():
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=timedelta(seconds={timeout}))
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer = torch.optim.SGD(model.parameters())
    for step, batch in enumerate({loader}):  # loop
        if step == 10:
{fault}
        model(batch).sum().backward()
        optimizer.step()
{after}
main()
"""


def job(fault="pass", setup="", after="pass", timeout=600, loader="torch.randn(20, 2, 4)"):
    return LOOP.format(
        fault=textwrap.indent(textwrap.dedent(fault), " " * 12),
        setup=textwrap.dedent(setup),
        after=textwrap.indent(textwrap.dedent(after), " " * 4),
        timeout=timeout,
        loader=loader,
    )


UNEVEN = "DataLoader(torch.randn(2 * (15 if rank in {} else 20), 4), batch_size=2)"
SIZES = "dist.all_reduce(torch.ones({} if rank == 1 else {}), group=group)  # <- here"
CASES = {
    "a short shard of two": (
        2,
        job(loader=UNEVEN.format([1]), after="dist.barrier(group)  # <- here"),
        ("mismatch", [1], "ran out after 15 batches"),
    ),
    "a short shard, and a barrier in another group": (
        3,
        job(loader=UNEVEN.format([1]), after="dist.barrier()  # <- here"),
        ("mismatch", [1], "ran out after 15 batches"),
    ),
    "a short shard, and nothing after the loop": (
        3,
        job(loader=UNEVEN.format([1]), after="dist.destroy_process_group()").replace(
            "# loop", "# <- here"
        ),
        ("left", [1], "ran out after 15 batches"),
    ),
    "one of two evaluates through DDP": (
        2,
        job(
            """
            if rank == 1:
                with torch.no_grad():
                    model(batch)  # <- here
            dist.barrier(group)
            """
        ),
        ("mismatch", [1], "model.module"),
    ),
    "a smaller tensor": (4, job(SIZES.format(1000, 3000)), ("mismatch", [1], "same shape")),
    "a larger tensor": (4, job(SIZES.format(3000, 1000)), ("mismatch", [1], "same shape")),
    "an extra all-reduce": (
        4,
        job("if rank == 1: dist.all_reduce(torch.ones(1), group=group)  # <- here"),
        ("mismatch", [1], "look for a branch"),
    ),
    "all receive first": (
        3,
        job("dist.recv(batch, (rank - 1) % 3)  # <- here"),
        ("mismatch", [], "wait for each other in recv"),
    ),
    "a regular expression that does not end": (
        2,
        job("if rank == 1: re.match('(a+)+$', 'a' * 99 + 'b')  # <- here", setup="import re"),
        ("absent", [1], "is computing"),
    ),
    "a hidden error outlasts the timeout": (
        3,
        job(
            """
            if rank == 1:
                try:
                    {}["label"]  # <- here
                finally:
                    dist.barrier(group)
            """,
            timeout=4,
        ),
        ("raised", [1], "KeyError"),
    ),
    "an error, and a thread that keeps the process": (
        3,
        job(
            """
            if rank == 1:
                threading.Thread(target=threading.Event().wait).start()
                raise KeyError("label")  # <- here
            """
        ),
        ("raised", [1], "KeyError"),
    ),
    "the others wait through a handle": (
        3,
        job(
            """
            if rank == 1:
                time.sleep(3600)  # <- here
            dist.all_reduce(batch, async_op=True).wait()
            """
        ),
        ("absent", [1], "all_reduce of 8 floats"),
    ),
    "a chain of receives": (
        4,
        job(
            """
            if rank == 1:
                time.sleep(3600)  # <- here
            dist.recv(batch, (rank - 1) % 4)
            """
        ),
        ("absent", [1], "recv from rank 1"),
    ),
    "a group that one rank makes alone": (
        3,
        job("if rank == 1: dist.new_group()  # <- here"),
        ("never_joined", [1], "Every rank must create each group"),
    ),
    "a prompt for input": (
        3,
        job(
            """
            if rank == 1:
                os.dup2(os.pipe()[0], 0)
                input("go on?")  # <- here
            """
        ),
        ("debugger", [1], "at a prompt"),
    ),
    "the others poll for a rank that is stuck": (
        3,
        job(
            """
            if rank == 1:
                threading.Event().wait()  # <- here
            while not os.path.exists("never"):
                time.sleep(0.05)
            """
        ),
        ("all_stuck", [1], "outside any collective"),
    ),
    "a spawned worker": (
        2,
        job(
            setup="""
            class Samples(list):
                def __getitem__(self, index):
                    if rank == 1 and index == 20:
                        time.sleep(3600)  # <- here
                    return torch.ones(4)
            """,
            loader="DataLoader(Samples(range(40)), 2, num_workers=1, "
            "multiprocessing_context='spawn')",
        ).replace("\nmain()", "\nif __name__ == '__main__': main()"),
        ("loader", [1], "worker 0"),
    ),
    "another thread holds the GIL": (
        3,
        job(
            "if rank == 1: threading.Thread(target=hog).start(); time.sleep(1)",
            setup="def hog(): ctypes.PyDLL(None).sleep(3600)  # <- here",
        ),
        ("absent", [1], "holds the GIL"),
    ),
}


def marked_line(source):
    return next(n for n, line in enumerate(source.split("\n"), 1) if "# <- here" in line)


def hang():
    return next((each for each in status().get("findings", ()) if each["kind"] == "hang"), None)


@pytest.mark.parametrize("case", CASES)
def test_the_first_word_on_a_hang_has_its_reason_culprit_and_line(nvres_run, case):
    ranks, source, (reason, culprits, words) = CASES[case]
    run = nvres_run(source, "--standalone", f"--nproc-per-node={ranks}")
    finding = run.until(hang)
    assert (finding["reason"], finding["ranks"]) == (reason, culprits), finding
    assert finding["location"]["line"] == marked_line(source), finding
    assert words in finding["summary"] + finding["advice"]
    run.until(lambda: finding["summary"] in run.output and finding["advice"] in run.output)


def test_the_log_says_when_a_hang_has_passed(nvres_run, tmp_path):
    fault = "if rank == 1: os.system('until [ -e go ]; do sleep 0.1; done')"
    run = nvres_run(job(fault, loader="torch.randn(10**5, 2, 4)"), "--nproc-per-node=2")
    run.until(lambda: "nvres: hang" in run.output)
    (tmp_path / "go").touch()
    run.until(lambda: "that hang is over" in run.output)


def test_a_restart_of_all_processes_names_the_cause_and_spares_its_host(nvres_run):
    fault = "if rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': sys.exit()"
    run = nvres_run(job(fault), "--standalone", "--nproc-per-node=3", "--max-restarts=1")
    assert run.wait() == 0
    (restart,) = run.until(lambda: (now := status())["state"] == "finished" and now)["restarts"]
    assert (restart["ranks"], restart["finding"]["reason"]) == ([1], "left")
    assert re.search(r"restarting all processes.*rank 1 exited with code 0", run.output)
    assert '"hosts": []' in nvres("report", "--json")[1].replace(":[", ": [")


WRAPPED = """
import os, threading, time, torch, nvres
import torch.distributed as dist
from torch.utils.data import DataLoader
rank = int(os.environ["RANK"])
class Samples(list):
    def __getitem__(self, index):
        if is_faulty and index == 3:
{in_worker}
        return torch.ones(1)
@nvres.inprocess.Wrapper(soft_timeout=7)
def train(handle: nvres.inprocess.CallWrapper):
    global is_faulty
    is_faulty = rank == 1 and handle.iteration == 0
    dist.init_process_group("gloo")
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    loader = DataLoader(Samples(range(6)), num_workers=1, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        if is_faulty and step == 3:
{in_rank}
        dist.all_reduce(batch)
        optimizer.step()
        {ping}
train()
"""
BUSY = "end = time.monotonic() + 10\nwhile time.monotonic() < end: {}"
SAVING = BUSY.format("torch.save(torch.ones(250_000), 'model.pt'); time.sleep(0.1)")


def restarts_of(nvres_run, in_worker="pass", in_rank="pass", ping=""):
    indented = {"in_worker": in_worker, "in_rank": in_rank}
    indented = {name: textwrap.indent(text, " " * 12) for name, text in indented.items()}
    run = nvres_run(WRAPPED.format(**indented, ping=ping), "--standalone", "--nproc-per-node=2")
    assert run.wait() == 0
    return run, run.until(lambda: (now := status())["state"] == "finished" and now)["restarts"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"in_worker": "threading.Event().wait()"}, "loader"),
        ({"in_rank": "while not os.path.exists('never'): time.sleep(0.05)"}, "absent"),
    ],
    ids=["for a worker", "for a file"],
)
def test_polling_is_no_progress(nvres_run, fault, reason):
    _, (restart,) = restarts_of(nvres_run, **fault)
    assert (restart["ranks"], restart["finding"]["reason"]) == ([1], reason)
    assert 7 <= restart["phases"]["detect"] < 14


@pytest.mark.parametrize(
    "work",
    [
        {"in_worker": BUSY.format("pass")},
        {"in_rank": SAVING, "ping": "handle.ping()"},
        {"in_rank": "torch.compile(lambda x: x + 1, backend=lambda graph, _: slow(graph))(batch)"},
    ],
    ids=["a slow worker", "a save", "a compile"],
)
def test_work_that_is_getting_on_is_never_restarted(nvres_run, work):
    if "compile" in work.get("in_rank", ""):
        slow = textwrap.indent(BUSY.format("pass"), "    ")
        work = {
            "in_rank": f"def slow(graph):\n{slow}\n    return graph\n{work['in_rank']}",
            "ping": "handle.ping()",
        }
    run, restarts = restarts_of(nvres_run, **work)
    assert restarts == []
    assert "in_worker" in work or "nvres: hang" not in run.output
