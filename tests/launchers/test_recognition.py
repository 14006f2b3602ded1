"""Trainers with no callback added by hand, under nvres-run."""

import csv
import json
import subprocess
import sys

import pytest

from nvres.launch.leading_imports import PACKAGES, leading_imports
from tests.launchers import rounds
from tests.support.cli import final_status, nvres, status
from tests.support.commands import JOBS, job_environment, said
from tests.support.ports import free_port
from tests.support.zygote import ROOT

slow = pytest.mark.launchers
TRAINER = {"endless": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 3}
TRAINER |= {"logging_steps": 2, "report_to": ["tensorboard"]}
LIGHTNING = {"endless": True, "val_check_interval": 2, "save_every": 3}
ADDS_A_CALLBACK = """
import runpy, sys
from nvres.training.transformers import Callback
import transformers

def train(self, *args, plain=transformers.Trainer.train, **kwargs):
    self.add_callback(Callback(self))
    return plain(self, *args, **kwargs)

transformers.Trainer.train = train
sys.path.insert(0, {!r})
runpy.run_module("with_trainer", run_name="__main__")
"""


@pytest.fixture
def start(nvres_run, tmp_path):
    def start_job(script, settings, *flags, faults=""):
        env = job_environment(tmp_path) | {"FAULTS": faults}
        return nvres_run(script, "--nproc-per-node=2", *flags, args=[json.dumps(settings)], env=env)

    return start_job


def logged_by_lightning(folder):
    files = folder.glob("logs/*/*/metrics.csv")
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines())]


def logged_by_transformers(folder):
    """What the script's own callback got, once TensorBoard has the finding too."""
    events = b"".join(path.read_bytes() for path in folder.rglob("events.out.*"))
    return [each["logged"] for each in said(folder, "logged")] * (b"nvres/slow_rank" in events)


@pytest.mark.parametrize(
    ("script", "settings", "logged"),
    [
        (JOBS / "with_trainer.py", TRAINER, logged_by_transformers),
        (JOBS / "with_lightning.py", LIGHTNING, logged_by_lightning),
        pytest.param(
            ADDS_A_CALLBACK.format(str(JOBS)),
            TRAINER,
            logged_by_transformers,
            marks=slow,
        ),
    ],
    ids=["transformers", "lightning", "with a callback"],
)
def test_sections_steps_loss_and_findings(start, tmp_path, script, settings, logged):
    run = start(script, settings)
    (tmp_path / "slow").touch()
    run.until(lambda: any(row.get("nvres/slow_rank/rank") for row in logged(tmp_path)))
    (tmp_path / "slow").unlink()
    rounds.has_all_sections(run)
    assert status()["loss"] > 0
    (tmp_path / "finish").touch()
    assert run.wait() == 0
    rounds.steps_were_counted_once(run, tmp_path)


@slow
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_a_restart_goes_on_from_the_checkpoint_that_the_operator_waited_for(start, script):
    run = start(JOBS / script, {"endless": True})
    rounds.trains(run)
    assert nvres("restart", "--yes", "--when", "checkpoint")[0] == 0
    [restart] = rounds.trains(run, 1)["restarts"]
    assert (restart["steps_lost"], restart["resumed_from"]) == (0, "checkpoint")


def test_a_fit_that_sigterm_ended_has_not_finished(start):
    run = start(
        JOBS / "with_lightning.py", {"devices": 1}, "--nproc-per-node=1", faults="term:0:forward:5"
    )
    assert run.wait() == 1
    last = final_status(run)
    assert last["state"] == "failed"
    assert "ended by SIGTERM after step 5" in last["outcome"]


@slow
def test_every_lost_step_is_counted(command):
    settings = {"max_steps": 100, "save_steps": 50}
    script = """
        test -d out/checkpoint-50 && settings=$2 || settings=$1
        for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank python "$0" "$settings" & done
        wait
    """
    both = map(json.dumps, [settings, settings | {"resume": True}])
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = ("sh", "-c", script, JOBS / "with_trainer.py", *both)
    run = command(
        "nvres", "exec", "--max-restarts=1", "--", *words, env=env | {"FAULTS": "kill:1:forward:91"}
    )
    assert run.wait() == 0
    [restart] = final_status(run)["restarts"]
    assert (restart["resumed_step"], restart["steps_lost"]) == (50, 40)


@slow
def test_nothing_collective_is_added_while_a_rank_is_without_nvres(command, tmp_path):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    script = ("python", JOBS / "with_trainer.py", "{}")
    under = ("nvres", "exec", "--keep-progress", "--")
    first = command(*under, *script, env=env | {"RANK": "0", "LOCAL_RANK": "0"})
    second = command(*script, env=env | {"RANK": "1", "LOCAL_RANK": "1"})
    assert (first.wait(), second.wait()) == (0, 0)
    assert "only 1 of 2 ranks have nvres on" in first.output


def test_keep_progress_says_that_it_cannot_serve_a_plain_loop(nvres_run, tmp_path):
    env = job_environment(tmp_path) | {"TEST_PORT": "0"}
    run = nvres_run(JOBS / "plain.py", "--nproc-per-node=2", "--keep-progress", env=env)
    rounds.trains(run)
    assert run.output.count("In this loop a fault costs the steps since") == 1


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ('"""Doc."""\nimport os, torch\nfrom transformers import Trainer as T', 1),
        ("import accelerate\nimport os\nos.environ['HF_HOME'] = '.'\nimport transformers", 1),
        ("import trouble\nimport transformers", 0),
        ("import unsloth\nimport transformers", 0),
        ("import lightning", 0),
        ("import transformers as", 0),
    ],
)
def test_only_imports_before_the_scripts_own_code_are_preloaded(
    tmp_path, monkeypatch, source, found
):
    monkeypatch.syspath_prepend(JOBS)
    (tmp_path / "train.py").write_text(source)
    assert len(leading_imports(tmp_path / "train.py")) == found


@slow
def test_the_packages_that_are_preloaded_read_no_variable_of_a_rank():
    script = f"""
import os, torch.distributed.fsdp, torch.distributed.checkpoint, torch._dynamo
read, get = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: read.add(name) or get(self, name)
import {", ".join(PACKAGES)}
from transformers import Trainer
from trl import SFTTrainer
print(sorted(name for name in read if "RANK" in name or "WORLD" in name or "MASTER" in name))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


@slow
def test_the_manuals_lightning_recipe_survives_a_kill_in_the_first_epoch(nvres_run, tmp_path):
    manual = (ROOT / "docs/training.md").read_text()
    recipe = manual[manual.index("from nvres.training.lightning") :].partition("```")[0]
    script = f"""
import sys
sys.path.insert(0, {str(JOBS)!r})
import lightning, torch, with_lightning
from lightning.pytorch.callbacks import ModelCheckpoint

class Model(with_lightning.Model):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 120

torch.distributed.init_process_group("gloo")
model, loader = Model(), with_lightning.loader(1000)
model.configure_optimizers = lambda: torch.optim.SGD(model.parameters())
{recipe}"""
    env = job_environment(tmp_path) | {"FAULTS": "kill:0:forward:110"}
    run = nvres_run(script, "--max-restarts=1", args=["{}"], env=env)
    assert run.wait() == 0
    assert [each["start"] for each in said(tmp_path, "start")] == [0, 100]
