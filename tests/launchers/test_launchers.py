"""Each launcher with its real package, under the command that the manual gives for it."""

import json
import sys

import pytest

from tests.launchers import rounds
from tests.support.cli import final_status, status
from tests.support.commands import JOBS
from tests.support.ports import free_port

EXEC = ("nvres", "exec", "--max-restarts", "1", "--")
ON_RAY = {"RAY_USAGE_STATS_ENABLED": "0"}
slow = pytest.mark.launchers


def accelerate_flags():
    """`--multi_gpu` has accelerate call torchelastic. The script then keeps to the CPU."""
    return "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"


def is_recognised(run):
    """For the loops whose loss is always 3."""
    rounds.trains(run)
    rounds.has_all_sections(run)
    assert status()["loss"] == 3


def test_accelerate_launch(command, tmp_path):
    run = command(*EXEC, "accelerate", "launch", *accelerate_flags(), JOBS / "with_accelerate.py")
    is_recognised(run)
    rounds.goes_through_all(run)
    rounds.steps_were_counted_once(run, tmp_path)


def test_spawn(command):
    rounds.goes_through_all(command(*EXEC, "python", JOBS / "plain.py", "spawn"))


@slow
def test_trls_command(command):
    assert command("python", JOBS / "tiny_text_model.py").wait() == 0
    sft = ("--model_name_or_path=model", "--dataset_name=data", "--output_dir=out", "--use_cpu")
    sft += ("--max_steps=100000", "--disable_tqdm=true", "--bf16=false", "--logging_steps=500")
    words = ("nvres", "exec", "--max-restarts", "1", "--keep-progress", "--", "trl", "sft")
    run = command(*words, *accelerate_flags(), *sft, env={"PYTHONPATH": f"{JOBS}/trl_site:{JOBS}"})
    assert [each["steps_lost"] <= 1 for each in rounds.goes_through_all(run)["restarts"]] == [
        True
    ] * 2


@slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_launchers(command, tmp_path, strategy):
    settings = json.dumps({"strategy": strategy, "endless": True})
    run = command(*EXEC, "python", JOBS / "with_lightning.py", settings)
    rounds.goes_through_all(run)
    rounds.steps_were_counted_once(run, tmp_path)


@slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(command, tmp_path, stage):
    launcher = ("deepspeed", "--num_gpus=2", f"--master_port={free_port()}")
    run = command(
        *EXEC, *launcher, JOBS / "with_deepspeed.py", stage, env={"DS_ACCELERATOR": "cpu"}
    )
    is_recognised(run)
    rounds.goes_through_all(run)
    rounds.steps_were_counted_once(run, tmp_path)
    assert list(tmp_path.glob("logs/**/*slow_rank_rank*"))


@slow
def test_mpirun(command):
    flags = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2)
    rounds.goes_through_all(command(*EXEC, "mpirun", *flags, sys.executable, JOBS / "plain.py"))


@slow
def test_ray_train(command):
    run = command("python", JOBS / "with_ray.py", 1, env=ON_RAY)
    assert rounds.goes_through_all(run, takes_orders=False)["job"] == "on-ray"


@slow
def test_an_error_that_ray_does_not_restart_for_is_the_jobs_cause(command):
    run = command("nvres", "exec", "--", "python", JOBS / "with_ray.py", 0, env=ON_RAY)
    rounds.trains(run)
    run.order("raise")
    assert run.wait() == 1
    outcome = final_status(run)["outcome"]
    assert outcome.startswith("rank 1 on ")
    assert "ValueError: a bad batch" in outcome
    assert "Ray's max_failures allows no further restart" in outcome
