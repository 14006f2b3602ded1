import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from nvres import Runner
from nvres.training import NvresError
from nvres.training.runner.batches import checked_outputs, sharded
from tests.sdk.training.helpers import SCRIPTS
from tests.support.launchers import Launcher


@pytest.fixture
def run_script(zygote, tmp_path):
    """With no launcher."""

    def run(**settings):
        log = tmp_path / f"script{len(list(tmp_path.glob('*.log')))}.log"
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        argv = [SCRIPTS / "runner.py", json.dumps(settings)]
        script = Launcher(zygote.start(argv, env, log, tmp_path), log)
        assert script.wait(240) == 0, script.output
        return script

    return run


def history_of(script):
    return script.said("history")[0]["history"]


def test_three_ranks_measure_and_learn_what_one_process_does(run_script, tmp_path):
    alone = run_script(evaluates=True)
    expected = history_of(alone)
    assert expected[2]["eval/loss"] < expected[0]["eval/loss"]
    assert alone.said("evaluation")[0]["evaluation"]["loss"] == expected[2]["eval/loss"]
    assert alone.said("calls")[0]["calls"] == {
        **{f"train/{hook}": 1 for hook in ("run_start", "run_end")},
        **{f"{phase}/epoch_{end}": 3 for phase in ("train", "eval") for end in ("start", "end")},
        **{f"train/{hook}": 3 * 8 for hook in ("batch_start", "update", "batch_end")},
        **{f"eval/{hook}": 3 * 7 for hook in ("batch_start", "batch_end")},
    }

    settings = {"processes": 3, "start_method": "fork", "checkpoints": "saved"}
    three = run_script(
        runner=settings
        | {
            "main_rank": 1,
            "tensorboard": "board",
            "init_method": "file://" + str(tmp_path / "store"),
        },
        raise_at=[[2, True, 5], [0, False, 16]],
    )
    assert history_of(three) == [pytest.approx(row, rel=1e-5) for row in expected]
    assert {said["calls"]["train/run_start"] for said in three.said("calls")} == {3}
    assert [said["rank"] for said in three.said("calls") if said["is_main"]] == [1]
    assert three.output.count("epoch 3/3: train/accuracy") == 1
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in board.Scalars("eval/loss")] == [8, 16, 24]
    assert {event.step for event in board.Scalars("batch/loss")} == set(range(1, 25))

    assert "resumed from" not in three.output
    again = run_script(runner={"checkpoints": "saved"})
    assert "resumed from saved at step 24, 3 of 3 epochs done" in again.output
    assert history_of(again) == history_of(three)

    later = run_script(runner=settings | {"processes": 2}, trains=False, evaluates=True)
    assert later.said("evaluation")[0]["evaluation"] == pytest.approx(
        {name: expected[2][f"eval/{name}"] for name in ("loss", "accuracy")}, rel=1e-5
    )


def test_it_joins_a_launcher_and_all_ranks_stop_on_one_ranks_nan(start_job):
    job = start_job(SCRIPTS / "runner.py", ranks=3, args=[json.dumps({"poison_at": [1, True, 4]})])
    assert job.wait() == [0, 0, 0]
    assert ["the loss is nan at step 4" in said["error"] for said in job.said("error")] == [
        True
    ] * 3
    for said in job.said("calls"):
        assert (said["calls"]["train/update"], said["calls"]["train/run_start"]) == (4, 1)


def test_synchronised_batch_norm_equals_one_process_with_the_whole_batch(start_job):
    script = """
    import copy, torch, nvres
    from torch import nn
    from tests.support.jobs import say

    torch.manual_seed(1)
    images = 3 * torch.randn(5, 2, 3, 3) + 1
    expected = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 1, 3))
    runner = nvres.Runner(
        model=lambda: copy.deepcopy(expected),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        step=lambda model, batch: model(batch).square().mean(),
        train_loader=lambda: torch.utils.data.DataLoader(images, 3),
        sync_batch_norm=True,
        device="cpu",
    )
    runner.train(3)
    optimizer = runner.optimizer(expected)
    for _ in range(3):
        optimizer.zero_grad()
        runner.step(expected, images).backward()
        optimizer.step()
    torch.testing.assert_close(runner.weights, expected.state_dict())
    say(compared=len(runner.weights))
    """
    job = start_job(script, ranks=2)
    assert job.wait() == [0, 0]
    assert [said["compared"] for said in job.said("compared")] == [9, 9]


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_shards_hold_each_sample_once(samples, batch_size, ranks, drop_last, own_sampler):
    def batches_of(rank):
        sampler = DistributedSampler(range(samples), ranks, rank) if own_sampler else None
        loader = DataLoader(
            range(samples), batch_size, not own_sampler, sampler=sampler, drop_last=drop_last
        )
        loader, shard = sharded(loader, rank, ranks, seed=0, fill=True)
        batches = [batch.tolist() for batch in loader]
        assert len(batches) == len(loader)
        return [batch[: shard.counts(number)[0]] for number, batch in enumerate(batches)]

    shards = [batches_of(rank) for rank in range(ranks)]
    counted = [sample for batches in shards for batch in batches for sample in batch]
    assert len({len(batches) for batches in shards}) == 1
    assert (
        len(counted) == len(set(counted)) == samples - drop_last * (samples % (batch_size * ranks))
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": nn.Linear(1, 1)}, "model takes a function"),
        ({"optimizer": None}, r"needs Runner\(optimizer="),
        ({"processes": 0}, "processes takes a whole number"),
        ({"processes": 2, "main_rank": 2}, "only 2 ranks"),
        ({"processes": 2, "step": lambda *_: 0}, "top level of a module"),
        ({"schedule_by": "batch"}, "schedule_by takes one of"),
        ({"address": "no port"}, "address"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(settings, message):
    functions = dict.fromkeys(("model", "step", "optimizer", "train_loader"), print)
    with pytest.raises(NvresError, match=message):
        Runner(device="cpu", **functions | settings).train()


@pytest.mark.parametrize("result", [None, 1.0, {"error": torch.ones(())}, torch.ones(2)])
def test_a_step_must_give_one_loss(result):
    with pytest.raises(NvresError, match="step"):
        checked_outputs(result)
