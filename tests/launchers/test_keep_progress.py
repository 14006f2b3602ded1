"""--keep-progress: scripts that never ask to resume, under faults, beside undisturbed runs."""

import json
import signal
import sys

import pytest
import torch

from nvres.training.keeping.folder import Kept, ProgressFolder, RankState
from nvres.training.keeping.signals import handlers_put_off
from nvres.training.keeping.trainings import Trainings
from tests.launchers import rounds
from tests.launchers.rounds import assert_nothing_lost, weights
from tests.support.cli import final_status, nvres
from tests.support.commands import JOBS, job_environment, said
from tests.support.ports import free_port

TRAINER, LIGHTNING = JOBS / "with_trainer.py", JOBS / "with_lightning.py"
EVALUATES = {"eval_strategy": "steps", "eval_steps": 5}
slow = pytest.mark.launchers


def test_a_trainer_ends_with_the_same_weights_and_checkpoints(undisturbed, under_faults, tmp_path):
    """An epoch has 8 steps. Rank 0 dies too, and a rank between its all-reduce and its update."""
    settings = EVALUATES | {"save_steps": 10, "save_total_limit": 1}
    faults = "kill:1:forward:4 kill:0:forward:9 kill:1:evaluation:10 kill:0:update:13"
    run = under_faults(TRAINER, settings, f"{faults} raise:1:evaluation:20")
    starts = [0, 3, 8, 10, 13, 20]
    assert_nothing_lost(run, tmp_path, starts, undisturbed(TRAINER, settings))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-20"]
    state = json.loads((tmp_path / "out/checkpoint-20/trainer_state.json").read_text())
    assert [each["step"] for each in state["log_history"] if "eval_loss" in each] == [5, 10, 15, 20]


def test_lightning_ends_with_the_same_weights(undisturbed, under_faults, tmp_path):
    """The first kill is in the first epoch, and the second in the validation that ends one.

    The first survivor gets SIGTERM as it writes, and Lightning's handler of that raises.
    """
    run = under_faults(LIGHTNING, {}, "kill:0:forward:4 term:1:save:3 kill:1:evaluation:16")
    assert (tmp_path / "term:1:save:3").exists()
    assert "could not write" not in run.output
    assert_nothing_lost(run, tmp_path, [0, 3, 16], undisturbed(LIGHTNING, {}))
    assert len({path.parent for path in (tmp_path / "logs").rglob("*.ckpt")}) == 1
    assert "not resumable" not in run.output


@slow
@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"gradient_accumulation_steps": 3, "eval_strategy": "epoch"}, 2),
        ({"dataloader_num_workers": 2}, 2),
        ({"dataloader_num_workers": 2, "dataloader_persistent_workers": True} | EVALUATES, 2),
        ({"train_sampling_strategy": "sequential", "eval_on_start": True} | EVALUATES, 4),
        ({"stream": True}, 2),
        ({"lora": True}, 2),
    ],
    ids=["accumulation", "workers", "persistent workers", "four ranks", "stream", "lora"],
)
def test_trainers_of_other_shapes(undisturbed, under_faults, tmp_path, settings, ranks):
    run = under_faults(
        TRAINER, settings, "kill:1:forward:4 kill:0:forward:9 kill:1:forward:12", ranks=ranks
    )
    assert_nothing_lost(run, tmp_path, [0, 3, 8, 11], undisturbed(TRAINER, settings, ranks))


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate_grad_batches": 3, "max_epochs": 5},
        {"workers": 2},
        {"val_check_interval": 4, "max_steps": 20, "max_epochs": -1, "save_every": 5},
        {"package": "pytorch_lightning"},
    ],
    ids=["accumulation", "persistent workers", "by steps", "pytorch_lightning"],
)
def test_fits_of_other_shapes(undisturbed, under_faults, tmp_path, settings):
    run = under_faults(LIGHTNING, settings, "kill:1:forward:4 raise:0:forward:9 kill:0:update:11")
    assert_nothing_lost(run, tmp_path, [0, 3, 8, 11], undisturbed(LIGHTNING, settings))


@slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_under_lightnings_own_launchers(undisturbed, command, tmp_path, strategy):
    flags = ("--keep-progress", "--max-restarts=2")
    run = command(
        *("nvres", "exec", *flags, "--", "python", LIGHTNING, json.dumps({"strategy": strategy})),
        env={"FAULTS": "kill:1:forward:4 kill:0:forward:12"},
    )
    assert run.wait() == 0
    alone = tmp_path / "alone"
    alone.mkdir()
    plain = command(
        "python", LIGHTNING, json.dumps({"strategy": strategy}), env=job_environment(alone)
    )
    assert plain.wait() == 0
    assert_nothing_lost(run, tmp_path, [0, 3, 11], weights(alone))


@slow
def test_a_hung_rank_and_its_waiting_peer_keep_the_step(undisturbed, under_faults, tmp_path):
    run = under_faults(TRAINER, {}, "hang:1:forward:7", "--hang-timeout=8")
    assert_nothing_lost(run, tmp_path, [0, 6], undisturbed(TRAINER, {}))


@slow
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["transformers", "lightning"])
def test_operators_restarts_lose_nothing_and_a_stopped_job_leaves_its_step(
    nvres_run, tmp_path, script
):
    flags = ("--nproc-per-node=2", "--keep-progress")
    run = nvres_run(script, *flags, args=['{"endless": true}'], env=job_environment(tmp_path))
    for generation, when in enumerate(["now", "checkpoint"]):
        rounds.trains(run, generation)
        assert nvres("restart", "--yes", "--when", when)[0] == 0
    now, after_saving = rounds.trains(run, 2)["restarts"]
    assert (now["steps_lost"] <= 1, after_saving["steps_lost"] <= 1) == (True, True)
    run.signal(signal.SIGTERM)
    assert run.wait() == 1
    last = max(each["step"] for each in said(tmp_path, "step"))
    kept = max(int(path.name[5:]) for path in tmp_path.rglob("generation-2/step-*"))
    assert kept >= last - 1
    assert f"nvres: kept step {kept} in {tmp_path}" in run.output


@slow
def test_without_a_survivor_the_trainers_own_checkpoint_is_loaded(under_faults, tmp_path):
    run = under_faults(TRAINER, {"save_steps": 5}, "kill:0:forward:9 kill:1:forward:9")
    [restart] = final_status(run)["restarts"]
    assert (restart["resumed_step"], restart["steps_lost"]) == (5, 3)
    assert "went back to the checkpoint of step 5, and lost 3 steps" in run.output


@slow
def test_a_run_that_the_script_resumed_in_mid_epoch_goes_on_as_that_would(
    undisturbed, under_faults, nvres_run, tmp_path
):
    (first := tmp_path / "first").mkdir()
    flags, env = ("--nproc-per-node=2",), job_environment(first)
    assert nvres_run(TRAINER, *flags, args=['{"save_steps": 10}'], env=env).wait() == 0
    settings = {"resume": str(tmp_path / "out/checkpoint-10")}
    run = under_faults(TRAINER, settings, "kill:1:forward:14")
    assert sorted({each["start"] for each in said(tmp_path, "start")}) == [10, 13]
    assert weights(tmp_path) == undisturbed(TRAINER, settings), run.output


@slow
def test_rounding_is_told_of(under_faults):
    run = under_faults(LIGHTNING, {"devices": 4}, "kill:1:forward:4", ranks=4)
    assert "differ from an undisturbed run's by rounding" in run.output


@slow
@pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["transformers", "lightning"])
def test_a_step_is_kept_though_its_callbacks_wait_for_the_dead_rank(
    undisturbed, under_faults, tmp_path, script
):
    run = under_faults(script, {}, "kill:1:callback:5")
    assert_nothing_lost(run, tmp_path, [0, 5], undisturbed(script, {}))
    assert "the trainer's callbacks had not all run for that step" in run.output


@slow
def test_with_no_whole_replica_it_says_at_the_start_what_a_fault_costs(command, tmp_path):
    zero = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": "auto"}
    settings = json.dumps({"deepspeed": zero, "save_steps": 5})
    launcher = ("deepspeed", "--num_gpus=2", f"--master_port={free_port()}")
    run = command(
        *(
            "nvres",
            "exec",
            "--keep-progress",
            "--max-restarts=1",
            "--",
            *launcher,
            TRAINER,
            settings,
        ),
        env={"DS_ACCELERATOR": "cpu", "FAULTS": "kill:1:forward:9"},
    )
    assert run.wait(250) == 0
    cost = "(DeepSpeed), so a fault costs the steps since the trainer's last checkpoint"
    assert f"{cost}, which it saves every 5 steps" in run.output
    [restart] = final_status(run)["restarts"]
    assert (restart["resumed_step"], restart["steps_lost"]) == (5, 3)


@slow
def test_weights_that_a_forward_pass_has_changed_are_not_kept(under_faults):
    run = under_faults(LIGHTNING, {}, "kill:1:forward:4 drift")
    assert "lost 3 steps: the model had changed since step 3, other than by an update" in run.output


def test_a_handler_that_exits_does_so_after_the_writing():
    written = []

    def write():
        with handlers_put_off():
            signal.raise_signal(signal.SIGUSR1)
            written.append(True)

    previous = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            write()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert written


def test_no_training_is_given_anothers_folder(tmp_path):
    """The second generation skips the fold that the first has finished."""
    models = [torch.nn.Identity() for _ in range(3)]

    def folders(*outputs):
        trainings = Trainings()
        return [
            trainings.folder_for_next(tmp_path, *each)
            for each in zip(outputs, models, strict=False)
        ]

    _, interrupted = folders("fold0", "fold1")
    interrupted.mkdir()
    again, later = folders("fold1", "fold2")
    assert again == interrupted != later
    assert folders("same", "same")[1] is None
    assert folders("out-10:00")[0] == folders("out-10:05")[0]


def test_a_torn_record_is_never_read(tmp_path):
    folder, state = ProgressFolder(tmp_path, 0, 1), RankState(1, 2, {"a": b"own"}, b"", [], [])
    folder.write_own(state)
    folder.commit(7, state._replace(random={}), lambda path: None)
    folder.close()
    assert folder.read_states(Kept(0, 7))[0] == state
    [record] = tmp_path.glob("*/rank-1.*")
    record.write_bytes(record.read_bytes().replace(b"own", b"odd"))
    assert folder.read_states(Kept(0, 7))[0] is None
