"""--keep-progress under FSDP2: the same scripts go on from snapshots. An epoch has 8 steps."""

import json
import os
import signal

import pytest

from nvres.wire.snapshots import HEADER_BYTES
from tests.launchers import rounds
from tests.launchers.rounds import assert_nothing_lost, weights
from tests.support.cli import final_status, nvres
from tests.support.commands import JOBS, job_environment, said
from tests.support.jobs import processes_of
from tests.support.snapshots import agent_among, buffers_of
from tests.support.waiting import until

TRAINER, LIGHTNING = JOBS / "with_trainer.py", JOBS / "with_lightning.py"
FSDP = {TRAINER: {"fsdp": True}, LIGHTNING: {"mesh": [2, 1]}}
UNSAVED = {
    TRAINER: FSDP[TRAINER] | {"save_strategy": "no"},
    LIGHTNING: FSDP[LIGHTNING] | {"save_every": 1000},
}
EACH_STEP = {"NVRES_SNAPSHOT_EVERY": "1"}
TWO_RANKS = """
export WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$TEST_PORT
RANK=1 LOCAL_RANK=1 "$@" &
RANK=0 LOCAL_RANK=0 "$@" && wait $!
"""
slow = pytest.mark.launchers
both = pytest.mark.parametrize("script", [TRAINER, LIGHTNING], ids=["transformers", "lightning"])


def restarts(run):
    return [
        (each["resumed_from"], each["resumed_step"], each["steps_lost"])
        for each in final_status(run)["restarts"]
    ]


@both
def test_shards_outlive_one_rank_and_all_ranks(undisturbed, under_faults, tmp_path, script):
    run = under_faults(script, UNSAVED[script], "kill:1:forward:4 kill:all:forward:9")
    assert_nothing_lost(run, tmp_path, [0, 3, 8], undisturbed(script, UNSAVED[script]))
    assert restarts(run) == [("memory", 3, 0), ("memory", 8, 0)]
    assert not [*tmp_path.rglob("checkpoint-*"), *tmp_path.rglob("*.ckpt")]


@slow
@pytest.mark.parametrize(
    ("script", "settings", "ranks"),
    [
        (TRAINER, {"gradient_accumulation_steps": 3, "eval_strategy": "epoch"}, 2),
        (TRAINER, {"eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "bf16": True}, 2),
        (TRAINER, {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}, 3),
        (TRAINER, {"lora": True}, 2),
        (LIGHTNING, {"accumulate_grad_batches": 3, "max_epochs": 5}, 2),
        (LIGHTNING, {"package": "pytorch_lightning", "workers": 2}, 2),
        (LIGHTNING, {"mesh": [2, 2], "devices": 4}, 4),
    ],
    ids=["accumulation", "saves", "workers", "lora", "fit accumulates", "package", "tensor"],
)
def test_other_shapes(undisturbed, under_faults, tmp_path, script, settings, ranks):
    settings = FSDP[script] | settings
    faults = "kill:0:forward:5 kill:all:forward:10 raise:1:forward:12"
    run = under_faults(script, settings, faults, ranks=ranks)
    assert_nothing_lost(run, tmp_path, [0, 4, 9, 11], undisturbed(script, settings, ranks))


@slow
@both
def test_a_death_in_the_last_evaluation_costs_nothing(undisturbed, under_faults, tmp_path, script):
    settings = UNSAVED[script] | ({"eval_strategy": "epoch"} if script == TRAINER else {})
    last = 20 if script == TRAINER else 24
    run = under_faults(script, settings, f"kill:1:evaluation:8 kill:0:evaluation:{last}")
    assert_nothing_lost(run, tmp_path, [0, 8, last], undisturbed(script, settings))


@slow
@both
def test_steps_since_the_last_snapshot_are_done_again(undisturbed, under_faults, tmp_path, script):
    run = under_faults(script, UNSAVED[script], "kill:1:forward:10", every=5)
    assert restarts(run) == [("memory", 6, 3)]
    assert "lost 3 steps: that was the last step of which all ranks had a snapshot" in run.output
    assert weights(tmp_path) == undisturbed(script, UNSAVED[script])


@slow
@both
def test_a_later_checkpoint_is_preferred(under_faults, script):
    """Both save after the epoch's last step. The step after that gets a snapshot at once."""
    settings = FSDP[script] | ({"save_strategy": "epoch"} if script == TRAINER else {})
    run = under_faults(script, settings, "kill:1:forward:9 kill:1:forward:18", every=100)
    assert restarts(run) == [("checkpoint", 8, 0), ("memory", 17, 0)]
    assert "since the trainer's checkpoint was later than the last snapshot" in run.output


@slow
@both
def test_without_snapshots_it_says_what_a_fault_costs(under_faults, script):
    settings = FSDP[script] | {"save_steps" if script == TRAINER else "save_every": 5}
    run = under_faults(script, settings, "kill:1:forward:8", every=0)
    assert "which it saves every 5 steps. There are no snapshots" in run.output
    assert restarts(run) == [("checkpoint", 5, 2)]


@slow
@both
@pytest.mark.parametrize(("damaged", "start"), [([5], 4), ([4, 5], 0)], ids=["newest", "all"])
def test_damaged_snapshots_are_passed_over(
    undisturbed, nvres_run, home, tmp_path, script, damaged, start
):
    env = job_environment(tmp_path) | EACH_STEP | {"FAULTS": "hang:1:forward:6"}
    flags = ("--nproc-per-node=2", "--keep-progress", "--max-restarts=1")
    run = nvres_run(script, *flags, args=[json.dumps(UNSAVED[script])], env=env)
    run.while_running((tmp_path / "hang:1:forward:6").exists)
    for step in damaged:
        with buffers_of(agent_among(lambda: processes_of(home)))[1, step].open("r+b") as file:
            [byte] = os.pread(file.fileno(), 1, HEADER_BYTES + 1)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), HEADER_BYTES + 1)
    rounds.kill(1)
    assert run.wait() == 0
    assert restarts(run) == [("memory" if start else "fresh", start, 5 - start)]
    assert "rank 1's can't be read: it is damaged" in run.output
    assert weights(tmp_path) == undisturbed(script, UNSAVED[script])


@slow
@both
def test_an_operators_restart_after_a_checkpoint_has_a_snapshot_too(nvres_run, tmp_path, script):
    env = job_environment(tmp_path) | {"NVRES_SNAPSHOT_EVERY": "100000"}
    settings = json.dumps(UNSAVED[script] | {"endless": True})
    run = nvres_run(script, "--nproc-per-node=2", "--keep-progress", args=[settings], env=env)
    run.while_running(lambda: len(said(tmp_path, "step")) > 4)
    assert nvres("restart", "--yes", "--when", "checkpoint")[0] == 0
    rounds.trains(run, 1)
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    [(source, step, lost)] = restarts(run)
    assert (source, step > 2, lost) == ("memory", True, 0)
    assert [*tmp_path.rglob(f"checkpoint-{step}"), *tmp_path.rglob("last.ckpt")]


@slow
@both
def test_a_finished_training_leaves_no_snapshot(under_faults, tmp_path, script):
    under_faults(script, UNSAVED[script], "kill:1:end:0")
    assert [each["start"] for each in said(tmp_path, "start")] == [0] * 4


def under_exec(command, script, settings, faults):
    """Lightning starts its own ranks."""
    launcher = ("sh", "-c", TWO_RANKS, "sh") if script == TRAINER else ()
    flags = ("--keep-progress", f"--max-restarts={len(faults.split())}")
    env = EACH_STEP | {"FAULTS": faults}
    return command(
        "nvres", "exec", *flags, "--", *launcher, "python", script, json.dumps(settings), env=env
    )


@slow
@both
def test_the_agent_outlasts_a_command_that_is_run_again(
    undisturbed, command, home, tmp_path, script
):
    run = under_exec(command, script, UNSAVED[script], "kill:0:forward:4 kill:all:forward:12")
    assert run.wait(250) == 0
    until(lambda: not any(map(buffers_of, processes_of(home))), "the memory to be freed")
    assert_nothing_lost(run, tmp_path, [0, 3, 11], undisturbed(script, UNSAVED[script]))


@slow
@pytest.mark.parametrize("how", ["no restart is left", "killed", "killed between two runs"])
def test_the_agent_ends_with_the_job(command, home, tmp_path, how):
    run = under_exec(command, LIGHTNING, UNSAVED[LIGHTNING] | {"endless": True}, "none")
    run.while_running(lambda: len(run.said("step")) > 4)
    agent = agent_among(lambda: processes_of(home))
    assert buffers_of(agent)
    if how != "killed":
        rounds.kill(1)
        run.while_running(lambda: run.output.count("Seed set to") > 2)
    if how == "no restart is left":
        rounds.trains(run, 1)
        rounds.kill(1)
    else:
        run.process.send_signal(signal.SIGKILL)
    until(lambda: agent not in processes_of(home), "the agent to exit", 90)
