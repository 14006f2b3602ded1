"""Each launcher with its real package, under the command that the manual gives for it."""

import json
import sys

import pytest

from tests.launchers import rounds
from tests.support.commands import JOBS
from tests.support.ports import free_port

EXEC = ("nvres", "exec", "--max-restarts", "1", "--")


def test_accelerate_launch(command):
    flags = ("--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}")
    run = command(*EXEC, "accelerate", "launch", *flags, JOBS / "with_accelerate.py")
    rounds.goes_through_all(run)


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_own_launchers(command, strategy):
    settings = json.dumps({"strategy": strategy, "endless": True})
    rounds.goes_through_all(command(*EXEC, "python", JOBS / "with_lightning.py", settings))


def test_spawn(command):
    rounds.goes_through_all(command(*EXEC, "python", JOBS / "plain.py", "spawn"))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(command, stage):
    flags = ("--num_gpus=2", f"--master_port={free_port()}")
    script = (JOBS / "with_deepspeed.py", stage)
    rounds.goes_through_all(
        command(*EXEC, "deepspeed", *flags, *script, env={"DS_ACCELERATOR": "cpu"})
    )


def test_mpirun(command):
    flags = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2)
    rounds.goes_through_all(command(*EXEC, "mpirun", *flags, sys.executable, JOBS / "plain.py"))


def test_ray_train(command):
    run = command("python", JOBS / "with_ray.py", 1, env={"RAY_USAGE_STATS_ENABLED": "0"})
    assert rounds.goes_through_all(run, takes_orders=False)["job"] == "on-ray"
