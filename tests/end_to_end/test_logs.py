"""`nvres logs`, the dashboard's view and last lines, on real jobs."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from nvres_collector.journal import Journal, recorded_runs
from nvres_tui.live_jobs import pick_job
from nvres_tui.sources.live import LiveSource
from nvres_tui.sources.replay import Replay
from tests.support.cli import final_status, nvres, status
from tests.support.dashboard import viewing
from tests.support.jobs import processes_of
from tests.support.ports import free_port

SCRIPT = """
import ctypes, os, sys, time
from pathlib import Path

def work(rank, address=None):
    if address:
        import torch.distributed as dist
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
    os.write(1, f"\\x1b[1m[bold]hello\\x1b[0m ``` from {rank}, pid {os.getpid()}\\n".encode())
    while not Path("finish").exists():
        if (flood := Path(f"flood{rank}")).exists():
            flood.unlink()
            for n in range(30_000):
                os.write(1, b"%99d\\n" % n)
            Path("flooded").touch()
        if (order := Path(f"die{rank}")).exists():
            order.unlink()
            ctypes.CDLL(None).dprintf(2, b"native last words of %d\\n", rank)
            os.kill(os.getpid(), 9)
        time.sleep(0.02)

if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        import torch.multiprocessing
        address = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
        torch.multiprocessing.start_processes(work, (address,), nprocs=2, start_method="fork")
    else:
        work(int(os.environ["RANK"]))
"""
HELLO, LAST = "[bold]hello ``` from 1", "native last words of 1"


def lines_of(rank):
    return [line.partition(", pid")[0] for line in nvres("logs", f"--rank={rank}")[1].splitlines()]


def view_only(monkeypatch):
    monkeypatch.setenv("NVRES_KEY", nvres("key", "--view-only")[1].strip())


async def test_two_nodes_from_a_first_death_to_the_last(nvres_run, tmp_path, monkeypatch):
    flags = ("--nnodes=2", "--max-restarts=1", f"--master-port={free_port()}")
    first, second = (nvres_run(SCRIPT, *flags, f"--node-rank={n}") for n in range(2))
    second.while_running(lambda: lines_of(1) == [HELLO])
    (tmp_path / "die1").touch()
    second.while_running(lambda: lines_of(1) == [HELLO, LAST, HELLO])
    first.while_running(lambda: len(lines_of(0)) == 2)
    [dead] = status()["restarts"][0]["last_lines"]
    assert (dead["rank"], dead["lines"][-1]) == (1, LAST)
    _, out, notes = nvres("logs")
    assert f"[rank 1] {LAST}\n" in out and "[rank 0] [bold]hello" in out and "--rank R" in notes
    both = nvres("logs", "--rank=0-1")[1]
    assert f"[rank 1] {LAST}\n" in both and "[rank 0] [bold]hello" in both
    row = json.loads(nvres("logs", "--rank=1", "--json")[1].splitlines()[1])
    assert row == {"schema": 1, "rank": 1, "initial_rank": 1, "host": dead["host"], "text": LAST}

    with monkeypatch.context() as patch:
        view_only(patch)
        code, out, error = nvres("logs", "--rank=1")
        assert (code, out) == (1, "") and "--share-logs" in error
        for words in ("status --json", "explain", "explain --json", "events --details"):
            code, out, _ = nvres(*words.split())
            assert code == 0 and "SIGKILL" in out and LAST not in out

    async with viewing(LiveSource(pick_job())) as viewer:
        await viewer.sees("2/2")
        await viewer.press("6")
        await viewer.sees("Output of rank", "[bold]hello")
        if HELLO not in viewer.words:
            await viewer.press("right")
        await viewer.sees("Output of rank 1", HELLO, LAST, "a new process")
        await viewer.press("left")
        await viewer.sees("Output of rank 0", "hello ``` from 0")
        assert LAST not in viewer.words
        (tmp_path / "die0").touch()
        await viewer.sees("native last words of 0")

    assert (first.wait(), second.wait()) == (1, 1)
    assert f"{LAST}\n" in second.output and "\x1b[1m[bold]hello\x1b[0m" in second.output
    assert final_status(first)["last_lines"][0]["lines"][-1] == "native last words of 0"
    page = nvres("explain")[1]
    assert "## Last lines of rank 0" in page and "native last words of 0\n````\n" in page
    assert "### Last lines of rank 1" in page and f"{LAST}\n````\n" in page
    assert lines_of(1) == [HELLO, LAST]
    assert "only those of ranks 0-1" in nvres("logs", "--rank=2")[2]
    [path] = recorded_runs()[0]
    replay = Replay(Journal(path))
    replay.seek(float("inf"))
    async with viewing(replay) as viewer:
        await viewer.press("6")
        await viewer.sees("native last words", "A journal has only")


def test_under_another_launcher_that_exits_at_once(command, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = command("nvres", "exec", "--share-logs", "--", "python", "train.py", "spawn")
    run.while_running(lambda: lines_of(1) == [HELLO])
    view_only(monkeypatch)
    assert lines_of(1) == [HELLO]
    run.order("die1")
    assert run.wait() == 1
    assert run.output.index(LAST) < run.output.index("terminated with signal SIGKILL")
    run.until(lambda: LAST in nvres("explain")[1])


def test_ranks_that_only_import_nvres_keep_their_descriptors(start_job):
    script = """
        import os, nvres
        from tests.support.jobs import idle, say
        nvres.init()
        say(output=[os.readlink(f"/proc/self/fd/{n}") for n in (1, 2)])
        idle()
    """
    job = start_job(script, ranks=1)
    [said] = job.until(lambda: job.said("output"))
    assert said["output"] == [str(job.ranks[0].log)] * 2
    job.until(status)
    code, _, error = nvres("logs")
    assert code == 1 and "only in jobs that nvres-run or `nvres exec` has started" in error


@pytest.mark.long
def test_no_logs_leaves_the_descriptors_alone_and_the_command_says_so(nvres_run):
    script = "import os, time; print(os.readlink('/proc/self/fd/1')); time.sleep(600)"
    run = nvres_run(script, "--no-logs")
    run.while_running(lambda: f"{run.log}\n" in run.output)
    assert "--no-logs" in nvres("logs")[2]


@pytest.mark.long
def test_a_rank_writes_on_while_all_of_nvres_is_stopped_and_a_new_agent_has_it(
    nvres_run, tmp_path, home
):
    run = nvres_run(SCRIPT, "--nproc-per-node=2")
    run.while_running(lambda: lines_of(1) == [HELLO])
    ours = {p.cmdline()[2]: p for p in processes_of(home) if p.cmdline()[1:2] == ["-m"]}
    stopped = [psutil.Process(run.pid), ours["nvres.agent"], ours["nvres_collector"]]
    for process in stopped:
        process.suspend()
    (tmp_path / "flood1").touch()
    run.until(lambda: (tmp_path / "flooded").exists() and f"{29_999:99}\n" in run.output)
    ours["nvres.agent"].kill()
    for process in (stopped[0], stopped[2]):
        process.resume()
    run.while_running(lambda: lines_of(1)[-1:] == [f"{29_999:99}"])
    _, out, notes = nvres("logs", "--rank=1")
    assert 2**20 - 100 < len(out) <= 2**20 and "no longer kept" in notes
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    run.until(lambda: not [p for p in processes_of(home) if "nvres-output" in p.cmdline()])


@pytest.mark.long
def test_following_goes_through_a_restart_to_the_last_words(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = command("nvres", "exec", "--max-restarts=1", "--", "python", "train.py", "spawn")
    run.while_running(lambda: lines_of(1) == [HELLO])
    words = [sys.executable, "-m", "nvres_tui", "logs", "--rank=1", "--follow"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as follower:
        for _ in range(2):
            assert follower.stdout.readline().startswith(HELLO)
            run.order("die1")
            assert follower.stdout.readline() == f"{LAST}\n"
        assert (follower.stdout.read(), follower.wait(), run.wait()) == ("", 0, 1)


@pytest.mark.long
def test_a_rank_that_is_ended_for_a_hang_leaves_its_last_lines(nvres_run):
    script = """
        import os, time, torch, torch.distributed as dist, nvres
        dist.init_process_group("gloo")
        for step in range(99):
            if step == 20 and dist.get_rank() == 1:
                print("waiting for the file server")
                time.sleep(600)
            dist.all_reduce(torch.ones(1))
            nvres.step()
    """
    run = nvres_run(script, "--nproc-per-node=2", "--hang-timeout=5")
    assert run.wait() == 1
    dead = final_status(run)["last_lines"][0]
    assert dead["rank"] == 1 and "waiting for the file server" in dead["lines"]


def test_a_log_file_stays_one_and_trouble_with_it_is_told(nvres_run, tmp_path, home):
    script = """
        import os, sys, time
        sys.stdout.reconfigure(encoding="utf-8")
        print("first", flush=True)
        os.fsync(sys.stdout.fileno())
        print("synced", flush=True)
        while not os.path.exists("finish"):
            time.sleep(0.02)
        print("second", flush=True)
        os.fsync(1)
    """

    def copiers():
        return [each for each in processes_of(home) if "nvres-output" in each.cmdline()]

    run = nvres_run(script)
    run.while_running(lambda: "synced\n" in run.output)
    copiers()[0].kill()
    run.while_running(lambda: "output of rank 0 died (code -9). Another takes over" in run.output)
    os.truncate(run.log, size := 2**21)  # The limit holds for the ring too.
    copiers()[0].rlimit(psutil.RLIMIT_FSIZE, (size, size))
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    told = "7 B of the output of rank 0 could not be written: File too large"
    assert told in run.output
    run.until(lambda: told in nvres("events")[1])


@pytest.mark.long
def test_a_full_disk_is_told_under_another_launcher_too(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = command("nvres", "exec", "--", "sh", "-c", "python train.py spawn > /dev/full")
    run.while_running(lambda: "could not be written: No space left on device" in run.output)
    (tmp_path / "finish").touch()
    assert run.wait() == 0
