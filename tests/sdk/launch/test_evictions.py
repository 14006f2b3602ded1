"""--evict-stragglers with real nodes, of which one is slow."""

from pathlib import Path

import pytest
import torch

from tests.benchmarks import eviction_job
from tests.launchers.test_exec import ALONE
from tests.support.ports import free_port

SLOW = {"SLOWER": "3"}
long = pytest.mark.long


def start(nvres_run, args, environments):
    """Two nodes of one rank, and then a spare. The first has the collector and the rendezvous."""
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags += ["--rdzv-id=job", "--evict-stragglers"]
    nodes = []
    for env in environments:
        if len(nodes) == 2:
            has_said(nodes, "watch this job")
        conf = f"--rdzv-conf=is_host={int(not nodes)}"
        nodes.append(nvres_run(Path(eviction_job.__file__), *flags, conf, args=args, env=env))
    return nodes


def has_said(nodes, words):
    nodes[0].while_running(lambda: any(words in node.output for node in nodes))


def finish(nodes, folder):
    """Returns the steps that were taken, once their losses are known to be an undisturbed run's."""
    assert [node.code for node in nodes] == [None] * 3
    (folder / "finish").touch()
    assert [node.wait() for node in nodes] == [0] * 3
    steps, model, losses = eviction_job.steps_in(folder), eviction_job.build(), []
    optimizer = eviction_job.optimizer_of(model)
    for step in range(steps[-1][0] + 1):
        inputs = torch.stack([eviction_job.batch(step, rank) for rank in range(2)])
        errors = (torch.nn.Linear.forward(model, inputs) - inputs).square()
        losses.append(errors[0].mean().item())
        optimizer.zero_grad()
        errors.mean().backward()
        optimizer.step()
    assert [loss for *_, loss in steps] == pytest.approx([losses[n] for n, *_ in steps], abs=2e-6)
    return [number for number, *_ in steps]


@pytest.mark.parametrize(
    "args",
    [
        ["plain"],
        pytest.param(["wrapped"], marks=long),
        pytest.param(["plain", "sharded"], marks=long),
        pytest.param(["wrapped", "sharded"], marks=long),
    ],
    ids=" ".join,
)
def test_a_slow_first_node_is_evicted_and_no_step_is_lost(nvres_run, tmp_path, args):
    nodes = start(nvres_run, args, [SLOW, {}, {}])
    has_said(nodes, "the eviction has won back")
    assert "it was evicted for being slow" in nodes[0].output
    steps = finish(nodes, tmp_path)
    assert steps == list(range(len(steps)))


@long
@pytest.mark.parametrize("loop", ["plain", "wrapped"])
def test_without_a_checkpoint_a_shard_comes_from_its_copy(nvres_run, tmp_path, loop):
    nodes = start(nvres_run, [loop, "sharded", "no-folder"], [{}, SLOW, {}])
    has_said(nodes, "the eviction has won back")
    assert finish(nodes, tmp_path).count(0) == 1


@long
def test_a_host_is_given_back_if_the_rank_is_slow_anywhere(nvres_run, tmp_path):
    nodes = start(nvres_run, ["wrapped"], [SLOW | {"SLOW_RANK": "1"}] * 3)
    has_said(nodes, "the slowness stayed with rank 1")
    [evicted] = [node for node in nodes if "it was evicted" in node.output]
    evicted.while_running(lambda: "stands by as a spare" in evicted.output)
    finish(nodes, tmp_path)


@long
@pytest.mark.parametrize("loop", ["plain", "wrapped"])
def test_the_slow_node_returns_if_the_spare_cannot_run_the_script(nvres_run, tmp_path, loop):
    nodes = start(nvres_run, [loop], [{}, SLOW, {"SLOWER": "no number"}])
    has_said(nodes, "is taken back, since the job failed before its first step")
    before = len(eviction_job.steps_in(tmp_path))
    nodes[0].while_running(lambda: len(eviction_job.steps_in(tmp_path)) > before)
    steps = finish(nodes, tmp_path)
    assert steps == list(range(len(steps)))


@long
def test_nvres_exec_says_that_a_command_without_torchelastic_has_no_spares(command):
    run = command("nvres", "exec", "--evict-stragglers", "--", "python", "-c", ALONE)
    assert run.wait() == 0 and "--evict-stragglers does nothing here" in run.output
