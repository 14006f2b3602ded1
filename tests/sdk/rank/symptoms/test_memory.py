import mmap
import random
import weakref
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from pytest import approx

from nvres.rank.symptoms.holders import HolderSearch
from nvres.rank.symptoms.memory import MemoryWatch, Trend
from nvres.wire.cgroups import free_memory, oom_kills
from nvres.wire.telemetry import GpuReading

MB, GB = 10**6, 10**9


def verdicts(used, seconds, every=0.25):
    trend = Trend()
    for number in range(int(seconds / every)):
        trend.add(number * every, 10 * number, int(GB + used(number * every)))
        yield trend.growth()


def test_fast_growth_is_found_within_three_seconds():
    *_, growth = verdicts(lambda t: 40 * MB * t, 3)
    assert growth.grown / growth.seconds == approx(40 * MB)


def test_slow_growth_is_found_under_noise():
    chance = random.Random(0)
    *_, growth = verdicts(lambda t: 0.1 * MB * t + chance.uniform(0, 20 * MB), 3600, every=2)
    assert growth.grown / growth.seconds == approx(0.1 * MB, rel=0.2)


@pytest.mark.parametrize(
    ("used", "quiet_after"),
    [
        (lambda t: 500 * MB * (t > 5), 0),
        (lambda t: random.Random(t).uniform(0, 200 * MB), 10),
        (lambda t: 300 * MB * (1 - 0.3**t), 0),
        (lambda t: 40 * MB * min(t, 6), 8),
        (lambda t: 40 * MB * (t % 8), 8),
    ],
    ids=["one jump", "noise", "warm-up", "cache", "freed now and then"],
)
def test_memory_that_levels_off_is_not_growing(used, quiet_after):
    assert not any(list(verdicts(used, 120))[4 * quiet_after :])


def test_a_gpus_memory_is_followed_too_and_the_end_of_a_script_takes_nothing_back():
    watch = MemoryWatch(lambda search: None)
    for step in range(40):
        used = 10 * GB + step * 100 * MB if step < 39 else GB
        growth = watch.sample(step, step, GpuReading("id", memory_used=used, memory_total=80 * GB))
    assert (growth.of, growth.grown / growth.steps) == ("gpu", 100 * MB)
    assert growth.free == 80 * GB - growth.used


def test_the_pages_of_a_mapped_file_do_not_count(tmp_path):
    watch, path = MemoryWatch(lambda search: None), tmp_path / "data"
    with path.open("w+b") as file:
        file.truncate(80 * MB)
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
            for step in range(40):
                assert not any(pages[step * 2 * MB : (step + 1) * 2 * MB : mmap.PAGESIZE])
                assert watch.sample(step, step, None) is None


V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/slurm/job/task", "slurm/job", V2),
        ("0::/", "", V2),
        ("5:cpu:/\n4:memory:/slurm/job/task", "memory/slurm/job", V1),
        ("4:memory:/docker/not-mounted-here", "memory", V1),
    ],
)
def test_free_memory_is_the_least_that_a_cgroup_leaves(tmp_path, membership, folder, names):
    (tmp_path / "cgroup").write_text(membership)
    assert free_memory(tmp_path / "cgroup", tmp_path) == approx(
        psutil.virtual_memory().available, rel=0.5
    )
    for path, limit in ((tmp_path / folder, 9000), (tmp_path / folder / "task", "max")):
        path.mkdir(parents=True, exist_ok=True)
        (path / names[0]).write_text(f"{limit}\n")
        (path / names[1]).write_text("7000\n")
        (path / "memory.stat").write_text(f"anon 5\n{names[2]} 500\n")
    assert free_memory(tmp_path / "cgroup", tmp_path) == 2500


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/task", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")],
)
def test_kills_for_memory_are_the_nearest_cgroups_count(tmp_path, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    assert oom_kills(tmp_path / "cgroup", tmp_path) is None
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("oom 3\noom_kill 2\n")
    assert oom_kills(tmp_path / "cgroup", tmp_path) == 2


KEPT = []


class Replay:
    def __init__(self):
        self.items = deque()

    def push(self, item):
        self.items.append({"state": item})  # replay.items


class Numbers:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)


def holder_of(where):
    """A loop that keeps a number in several places, and a megabyte in one."""
    search, replay, numbers = HolderSearch(), Replay(), Numbers()
    by_step, losses, weight = {}, [], torch.ones(1, requires_grad=True)
    for step in range(3):
        numbers.push(float(step))
        if where == "KEPT":
            KEPT.append(torch.ones(MB // 4)[:1])  # KEPT
        elif where == "replay.items":
            replay.push(np.ones(MB // 8))
        elif where == "by_step":
            by_step[step] = (step, bytes(MB))  # by_step
        elif where == "losses":
            losses += [(weight * torch.ones(MB // 4)).sum()]  # losses
        holder = search.advance(step, step, MB, on_gpu=False)
    KEPT.clear()
    return holder


@pytest.mark.parametrize("where", ["KEPT", "replay.items", "by_step", "losses"])
def test_what_keeps_the_memory_is_named_with_the_line_that_fills_it(where):
    name, location = holder_of(where)
    assert (name, location.file) == (where, __file__)
    assert Path(__file__).read_text().split("\n")[location.line - 1].endswith(f"# {where}")


def test_a_list_that_is_too_light_to_explain_the_growth_is_not_named():
    assert holder_of("nowhere") is None


def test_a_search_keeps_none_of_the_scripts_values_alive_and_leaves_its_locals_whole():
    def train(keeps_locals):
        batch = torch.ones(1)
        settings = locals() if keeps_locals else {}
        HolderSearch().advance(0, 0, MB, on_gpu=False)
        alive = weakref.ref(batch)
        del batch
        return alive() is not None, "batch" in settings

    assert train(keeps_locals=False) == (False, False)
    assert train(keeps_locals=True) == (True, True)
