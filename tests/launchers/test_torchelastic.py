"""Commands that end up in torchelastic, which `nvres exec` hands over to `nvres-run`."""

import signal

import pytest
from torch.distributed import launch, run

from nvres.auto.torchrun import command_line
from nvres.launch.options import parse
from tests.launchers import rounds
from tests.support.cli import final_status
from tests.support.commands import JOBS
from tests.support.ports import free_port

slow = pytest.mark.launchers


@pytest.mark.parametrize(
    "words",
    [
        "train.py",
        "--standalone --nproc-per-node 4 --max-restarts 2 -t 3 -r 1 -m pkg.train --lr 1 -x",
        "--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint a:1 --rdzv-conf a=1,b=2 --no-python ls",
        "--master-port 0 --node-rank 1 --monitor-interval 0.5 --local-ranks-filter 0,1 train.py",
    ],
)
def test_nvres_run_gets_what_torchrun_was_given(words):
    theirs = run.parse_args(words.split())
    ours = vars(parse(command_line(theirs, run.get_args_parser(), ())))
    ours["master_port"] = (
        theirs.master_port if "--master-port" not in words else ours["master_port"]
    )
    assert {name: ours[name] for name in vars(theirs)} == vars(theirs)


def test_our_own_flags_prevail_and_the_old_launcher_passes_the_local_rank():
    theirs = launch.parse_args(["--max-restarts=2", "train.py"])
    ours = parse(command_line(theirs, run.get_args_parser(), ("--max-restarts", "5")))
    assert (ours.max_restarts, ours.pass_local_rank) == (5, "--local-rank")


@pytest.mark.parametrize(
    "launcher",
    [
        "python -m torch.distributed.run",
        pytest.param("torchrun", marks=slow),
        pytest.param("python -m torch.distributed.launch --use-env", marks=slow),
        pytest.param("nvres-run", marks=slow),
    ],
)
def test_a_killed_rank_is_restarted_and_a_signal_stops_the_job(command, launcher):
    flags = ("--standalone", "--nproc-per-node=2", JOBS / "plain.py")
    job = command("nvres", "exec", "--max-restarts=1", "--", *launcher.split(), *flags)
    rounds.trains(job)
    rounds.kill(1)
    assert rounds.trains(job, 1)["restarts"][0]["ranks"] == [1]
    job.process.send_signal(signal.SIGTERM)
    assert job.wait() == 1
    assert final_status(job)["outcome"] == "nvres-run was stopped by SIGTERM"


@slow
def test_on_two_nodes(command):
    meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    words = ("nvres", "exec", "--max-restarts=1", "--", "torchrun", *meeting)
    first, second = (command(*words, f"--node-rank={n}", JOBS / "plain.py") for n in range(2))
    rounds.goes_through_all(first)
    assert second.wait() == 0
