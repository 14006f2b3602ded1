"""One process and no Wrapper, so all state comes from the disk."""

import json
import math
import os
import random
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from nvres import Resume
from nvres.training import NvresError
from nvres.training.checkpoints.contents import Staged
from tests.sdk.training.helpers import assert_same, names, small_training, take_step
from tests.support.waiting import until

VERSION_1 = Path(__file__).with_name("checkpoint_version_1")


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("NVRES_DISABLE", "1")


def train(folder, total, seed=0, **settings):
    objects, taken = small_training(seed=seed), []
    for step in Resume(folder, **settings, **objects).steps(total):
        take_step(**objects)
        taken.append(step)
    return objects["model"].state_dict(), taken


def test_a_new_process_goes_on_as_if_nothing_had_happened(tmp_path):
    expected, _ = train(None, 10)
    train(tmp_path, 4)
    weights, taken = train(tmp_path, 10, seed=99)
    assert taken == [4, 5, 6, 7, 8, 9]
    assert_same(weights, expected)
    weights, taken = train(tmp_path, 10)
    assert taken == []
    assert_same(weights, expected)


def test_random_numbers_are_the_script_s_own_and_go_on_from_a_checkpoint(tmp_path):
    def draws(loop, seed):
        objects, own = small_training(seed=seed), np.random.default_rng(seed)
        random.seed(seed)
        np.random.seed(seed)
        kinds = random.random, np.random.rand, lambda: torch.rand(1).item(), own.random
        return [[draw() for draw in kinds] for _ in loop(own=own, **objects)]

    first = draws(lambda **objects: Resume(tmp_path, **objects).steps(2), seed=1)
    rest = draws(lambda **objects: Resume(tmp_path, **objects).steps(4), seed=2)
    assert first + rest == draws(lambda **_: range(4), seed=1)


def spoil(objects, what):
    tensors = {
        "model.0.weight holds NaN": (objects["model"][0].weight, math.nan),
        "model.1.running_var holds infinity": (objects["model"][1].running_var, math.inf),
        "optimizer.state.0.exp_avg_sq holds infinity": (
            next(iter(objects["optimizer"].state.values()))["exp_avg_sq"],
            math.inf,
        ),
    }
    tensor, value = tensors[what]
    tensor.data.view(-1)[-1] = value


@pytest.mark.parametrize(
    "what",
    [
        "model.0.weight holds NaN",
        "model.1.running_var holds infinity",
        "optimizer.state.0.exp_avg_sq holds infinity",
    ],
)
def test_bad_numbers_never_replace_a_good_checkpoint(tmp_path, warnings, what):
    train(tmp_path, 2)
    objects = small_training()
    for _ in Resume(tmp_path, every=1, keep=1, **objects).steps(5):
        spoil(objects, what)
    assert names(tmp_path) == ["step-000000002"]
    assert f"the checkpoint of step 5 was not saved: {what}" in warnings()


def test_a_mask_of_infinities_is_saved_like_anything_else(tmp_path):
    for total in (1, 2):
        model = nn.Linear(1, 1)
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        model.register_buffer("cache", None, persistent=False)
        for _ in Resume(tmp_path, model=model).steps(total):
            model.cache = model.mask.clone()
    assert names(tmp_path) == ["step-000000001", "step-000000002"]


def test_a_checkpoint_that_holds_nan_is_not_restored(tmp_path, monkeypatch, warnings):
    expected, _ = train(tmp_path, 2)
    with monkeypatch.context() as as_format_1_did:
        as_format_1_did.setattr(Staged, "non_finite", lambda _: None)
        objects = small_training()
        for _ in Resume(tmp_path, **objects).steps(3):
            spoil(objects, "model.0.weight holds NaN")
    assert_same(train(tmp_path, 2)[0], expected)
    assert "step 3 is damaged: model.0.weight holds NaN" in warnings()[0]


def test_a_checkpoint_in_place_of_the_folder_is_not_taken_for_an_empty_folder(tmp_path, warnings):
    train(tmp_path, 2)
    with pytest.raises(NvresError, match=f"is a checkpoint, and not a folder.*it, {tmp_path},"):
        train(tmp_path / "step-000000002", 4)
    (tmp_path / "step-000000002").rename(tmp_path / "best")
    with pytest.raises(NvresError, match="checkpoints; copy it into an empty folder as step-N"):
        train(tmp_path / "best", 4)
    train(tmp_path, 1)
    assert f"starts at step 0, though {tmp_path / 'best'} is a checkpoint" in warnings()[0]


def test_a_run_may_end_in_the_middle_of_an_accumulation(tmp_path):
    def accumulate(folder, total):
        objects = small_training()
        for step in Resume(folder, every=2, **objects).steps(total):
            objects["model"](torch.randn(6, 4)).sum().backward()
            if step % 3 == 2:
                objects["optimizer"].step()
                objects["optimizer"].zero_grad()
        return objects["model"].state_dict()

    accumulate(tmp_path, 4)
    assert names(tmp_path) == ["step-000000003", "step-000000004"]
    assert_same(accumulate(tmp_path, 9), accumulate(None, 9))


def test_a_change_after_restore_holds_and_one_that_an_epoch_s_top_repeats_does_not(tmp_path):
    rates = []
    for last in (2, 3):
        objects = small_training()
        [group], resume = objects["optimizer"].param_groups, Resume(tmp_path, 2, **objects)
        resume.restore()
        group["eps"] = last
        for _ in resume.epochs(2):
            group["lr"] /= 2
            for step, _ in resume.batches(range(9)):
                rates.append((group["lr"], group["eps"]))
                if step == last:
                    until((tmp_path / "step-000000002").exists)
                    break
            break
    assert set(rates) == {(0.005, 2), (0.005, 3)}


def test_a_scheduler_that_was_left_out_is_warned_of(tmp_path, monkeypatch, warnings):
    monkeypatch.setattr("nvres.log._warned", set())
    for total in (1, 2):
        objects = small_training()
        for _ in Resume(tmp_path, **objects | {"schedule": None}).steps(total):
            assert len(warnings()) == total - 1
    assert "a scheduler that Resume was not given" in warnings()[0]


def test_an_optimizer_that_accelerate_has_wrapped_is_kept(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for total in (2, 4):
        objects = small_training()
        objects["optimizer"] = accelerate.Accelerator(cpu=True).prepare(objects["optimizer"])
        for _ in Resume(tmp_path, **objects).steps(total):
            take_step(**objects)
    assert_same(objects["model"].state_dict(), train(None, 4)[0])


def test_a_buffer_that_grows_and_a_module_s_extra_state_are_kept(tmp_path):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.empty(0))
            self.words, self.total = [], torch.zeros(())

        def get_extra_state(self):
            return self.words

        def set_extra_state(self, state):
            self.words = state

    for total in (2, 3):
        memory = Memory()
        for step in Resume(tmp_path, memory=memory).steps(total):
            memory.seen = torch.cat([memory.seen, torch.tensor([step])])
            memory.words.append(str(step))
            memory.total += 1
            if step == 0:
                memory.register_buffer("late", torch.ones(1))
    assert memory.total == 3 and "late" in memory.state_dict()
    assert (memory.seen.tolist(), memory.words) == ([0, 1, 2], ["0", "1", "2"])


def test_only_the_last_few_stay_and_other_files_are_left_alone(tmp_path):
    (tmp_path / ".unfinished-0123").mkdir()
    (tmp_path / "notes.txt").touch()
    for total in (1, 2, 3):
        train(tmp_path, total, keep=2)
    assert names(tmp_path) == ["notes.txt", "step-000000002", "step-000000003"]


def test_training_goes_on_during_a_save_which_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    storage_answers, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: storage_answers.wait() and fsync(file))
    objects = small_training()
    for step in Resume(tmp_path, every=2, **objects).steps(9):
        take_step(**objects)
        if step == 8:
            assert not list(tmp_path.glob("step-*"))
            storage_answers.set()
    assert names(tmp_path) == ["step-000000002", "step-000000009"]
    shutil.rmtree(tmp_path / "step-000000009")
    assert_same(train(tmp_path, 2)[0], train(None, 2)[0])


def test_a_full_disk_costs_a_warning_and_only_the_last_save_is_an_error(
    tmp_path, monkeypatch, warnings
):
    def full(_):
        raise OSError(28, "No space left on device")

    train(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", full)
    objects = small_training()
    resume = Resume(tmp_path, every=2, **objects)
    with pytest.raises(NvresError, match=r"last checkpoint was not saved.*No space left"):
        for _ in resume.steps(5):
            take_step(**objects)
    assert resume.step == 5
    assert "the checkpoint of step 2 was not saved" in warnings()[0]
    assert names(tmp_path) == ["step-000000001"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        ("__0_0.distcp", lambda path: os.truncate(path, 100)),
        ("__0_0.distcp", Path.unlink),
        (".metadata", flip_a_bit),
        ("nvres.json", Path.unlink),
        ("nvres.json", lambda path: os.truncate(path, 10)),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    tmp_path, warnings, name, harm
):
    train(tmp_path, 2)
    expected, _ = train(tmp_path, 4)
    harm(tmp_path / "step-000000004" / name)
    weights, taken = train(tmp_path, 4)
    assert taken == [2, 3]
    assert_same(weights, expected)
    [warning] = warnings()
    assert f"step 4 is damaged: {name}" in warning
    assert len(list(tmp_path.glob("step-000000004.damaged-*"))) == 1


def test_nothing_but_damaged_checkpoints_is_an_error_every_time(tmp_path):
    train(tmp_path, 2)
    flip_a_bit(tmp_path / "step-000000002" / "__0_0.distcp")
    for _ in range(2):
        with pytest.raises(NvresError, match=r"every checkpoint in .* is damaged"):
            train(tmp_path, 4)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda _: small_training(width=9), r"0.weight is \[8, 4\] there and \[9, 4\] here"),
        (lambda o: {"model": o["model"][:1]}, r"1.weight is \[8\] there and absent here"),
        (lambda o: {"optimizer": torch.optim.SGD(o["model"].parameters())}, "Adam there and SGD"),
        (lambda o: {"average": nn.Linear(1, 1)}, "nothing called average"),
    ],
)
def test_a_checkpoint_of_something_else_is_an_error_that_changes_nothing(tmp_path, change, why):
    train(tmp_path, 2)
    objects = small_training()
    objects |= change(objects)
    before = [parameter.clone() for parameter in objects["model"].parameters()]
    with pytest.raises(NvresError, match=f"is a checkpoint of something else: .*{why}") as error:
        Resume(tmp_path, **objects).restore()
    assert error.exconly().startswith("nvres.training.NvresError: ")
    assert {entry.path.name for entry in error.traceback[1:]} == {"resume.py"}
    assert_same(list(objects["model"].parameters()), before)
    assert names(tmp_path) == ["step-000000002"]


def test_a_newer_format_is_refused_and_left_untouched(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 2)
    (tmp_path / "step-000000002" / "nvres.json").write_text('{"format": 3, "files": []}')
    with pytest.raises(NvresError, match=r"has format 3.*upgrade nvres"):
        train(tmp_path, 4)
    assert names(tmp_path) == ["step-000000001", "step-000000002"]


def test_version_1_still_loads(tmp_path):
    """Made by `train(folder, 4)`, with the weights that it returned. Never make it again."""
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    objects = small_training(seed=5)
    resume = Resume(folder, **objects)
    assert (resume.restore(), resume.step) == ("checkpoint", 4)
    weights = {name: value.tolist() for name, value in objects["model"].state_dict().items()}
    assert weights == json.loads((VERSION_1 / "weights.json").read_text())
    assert [state["step"] for state in objects["optimizer"].state.values()] == [4] * 6
    assert objects["schedule"].get_last_lr() == [0.005]
    for _ in resume.steps(8):
        take_step(**objects)
    assert objects["schedule"].get_last_lr() == [0.0025]


def test_version_1_goes_on_as_it_did_also_from_its_later_checkpoints(tmp_path):
    """What the release of format 1 drew after the same checkpoint. Never make it again."""
    folder = shutil.copytree(VERSION_1, tmp_path / "copy")
    drawn = [each for total in (6, 11) for each in draws_after_version_1(folder, total)]
    assert drawn == json.loads((VERSION_1 / "draws.json").read_text())


def draws_after_version_1(folder, total):
    loader = torch.utils.data.DataLoader(range(9), 3, shuffle=True)
    return [
        [step, batch.tolist(), random.random(), np.random.rand(), torch.randint(999, ()).item()]
        for step, batch in Resume(folder, **small_training(seed=5)).batches(loader, total)
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_torch_reads_the_weights_however_the_model_was_wrapped(tmp_path):
    objects = small_training()
    compiled = torch.compile(objects["model"], backend="eager")
    for _ in Resume(tmp_path, model=compiled).steps(1):
        take_step(**objects)
    loaded = {"model": small_training(seed=1)["model"].state_dict()}
    dcp.load(loaded, checkpoint_id=tmp_path / "step-000000001")
    assert_same(loaded["model"], objects["model"].state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "every takes a whole number from 1 up"),
        ({"keep": 1.5}, "keep takes a whole number"),
        ({"grace": -1}, "grace takes a number of seconds"),
        ({"evry": 10}, "no setting called evry"),
        ({"model": None}, "nothing to keep"),
        ({"model": nn.LazyLinear(1)}, "call it once before Resume"),
        ({"per_rank": ["stage"]}, "no such object"),
        ({"directory": "s3://bucket/run"}, "the path of a folder"),
        ({"directory": Path(__file__, "below")}, "can't be written to"),
    ],
)
def test_bad_arguments_name_the_fix(tmp_path, arguments, message):
    with pytest.raises(NvresError, match=message):
        Resume(**{"directory": tmp_path, "model": nn.Linear(1, 1)} | arguments).restore()
