"""Commands that start their own ranks: what ends them, and when they are run again."""

import os
import signal

import pytest

from tests.launchers import rounds
from tests.support.cli import final_status, nvres, status
from tests.support.commands import JOBS
from tests.support.ports import free_port

SPAWN = ("python", JOBS / "plain.py", "spawn")
slow = pytest.mark.launchers


def test_an_error_that_spawn_catches_is_the_cause_and_the_exit_code_is_the_commands(command):
    run = command("nvres", "exec", "--", "sh", "-c", '"$@" || exit 9', "sh", *SPAWN)
    rounds.trains(run)
    run.order("raise")
    assert run.wait() == 9
    last = run.output[run.output.rindex("nvres: rank") :]
    assert "rank 1 on " in last
    assert "ValueError: a bad batch" in last
    assert "--max-restarts=0 allows no more" in last
    [death] = final_status(run)["findings"]
    assert (death["ranks"], death["location"]["function"]) == ([1], "disturb")


def test_with_an_exec_for_each_rank_a_restart_is_refused_with_the_way_to_get_one(command):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    words = ("nvres", "exec", "--max-restarts=1", "--", "python", JOBS / "plain.py")
    runs = [command(*words, env=env | {"RANK": rank}) for rank in "01"]
    rounds.trains(runs[0])
    code, _, error = nvres("restart", "--yes")
    assert code != 0
    assert "put it before the whole command" in error
    rounds.kill(1)
    assert [run.wait() for run in runs] == [1, -signal.SIGKILL]
    assert "rank 1 on " in final_status(runs[0])["outcome"]


@slow
def test_a_hang_timeout_runs_it_again_and_ends_what_the_command_left(command, tmp_path):
    script = 'setsid sleep 600 & echo $! >> daemons; "$@"; kill $!'
    flags = ("--max-restarts=1", "--hang-timeout=6")
    run = command("nvres", "exec", *flags, "--", "sh", "-c", script, "sh", *SPAWN)
    rounds.trains(run)
    run.order("hang")
    run.while_running(lambda: "running the command again for generation 1 (1 of 1" in run.output)
    run.withdraw("hang")
    [restart] = rounds.trains(run, 1)["restarts"]
    assert (restart["cause"], restart["ranks"]) == ("hang", [1])
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "daemons").read_text().split()[0]), 0)
    assert "chooses its own ranks" in nvres("restart", "--yes", "--exclude-rank", "1")[2]
    run.order("hang")
    run.wait()
    assert "--max-restarts=1 allows no more" in final_status(run)["outcome"]


@slow
def test_a_command_that_is_told_to_stop_is_not_run_again_and_no_rank_is_blamed(command):
    run = command("nvres", "exec", "--max-restarts=3", "--", *SPAWN)
    rounds.trains(run)
    os.killpg(run.process.pid, signal.SIGTERM)
    assert run.wait() == -signal.SIGTERM
    last = final_status(run)
    assert (last["outcome"], last["findings"]) == ("nvres exec was stopped by SIGTERM", [])
    assert last["restarts"] == []


@slow
@pytest.mark.parametrize(
    "first",
    ['"$@"', f"torchrun --standalone --nproc-per-node=2 {SPAWN[1]}"],
    ids=["spawn", "torchrun"],
)
def test_a_command_of_several_jobs_is_not_run_again(command, first):
    script = f'{first} && rm finish && "$@"'
    run = command("nvres", "exec", "--max-restarts=1", "--", "sh", "-c", script, "sh", *SPAWN)
    earlier = rounds.trains(run)["run"]
    run.order("finish")
    run.while_running(lambda: status().get("run", earlier) != earlier)
    rounds.trains(run)
    assert "runs several jobs" in nvres("restart", "--yes")[2]
    rounds.kill(1)
    assert run.wait() == 1
    assert "running the command again" not in run.output


@slow
def test_a_command_that_fails_before_its_new_ranks_come_ends_the_job(command):
    script = 'mkdir once || exit 4; exec "$@"'
    run = command("nvres", "exec", "--max-restarts=3", "--", "sh", "-c", script, "sh", *SPAWN)
    rounds.trains(run)
    rounds.kill(1)
    assert run.wait() == 4
    assert "the command exited with code 4 before any rank came" in run.output


@slow
def test_a_rank_that_never_joins_is_named(command):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run = command("nvres", "exec", "--", "python", JOBS / "plain.py", env=env | {"RANK": "0"})
    assert run.while_running(lambda: rounds.finding("hang"))["reason"] == "never_joined"


@slow
def test_the_job_after_one_that_was_restarted_is_a_run_of_its_own(command):
    script = '"$@" && rm finish && "$@"'
    run = command("nvres", "exec", "--max-restarts=1", "--", "sh", "-c", script, "sh", *SPAWN)
    rounds.trains(run)
    rounds.kill(1)
    earlier = rounds.trains(run, 1)["run"]
    run.order("finish")
    run.while_running(lambda: status().get("run", earlier) != earlier)
    rounds.trains(run, 0)
    run.order("finish")
    assert run.wait() == 0
    assert run.output.count("running the command again") == 1


@slow
def test_a_rank_that_dies_at_once_is_named_and_restarted(command):
    run = command(
        "nvres", "exec", "--max-restarts=1", "--", *SPAWN, env={"FAULTS": "kill:1:start:0"}
    )
    [restart] = rounds.trains(run, 1)["restarts"]
    assert (restart["cause"], restart["ranks"]) == ("died", [1])
