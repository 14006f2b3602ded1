"""What every launcher is put through: a slow rank, a hang, a kill, and restarts."""

import os
import signal

from tests.support.cli import final_status, nvres, status
from tests.support.commands import JOBS, said


def finding(kind):
    return next((each for each in status().get("findings", ()) if each["kind"] == kind), None)


def trains(run, generation=0):
    """Returns the status once both ranks have taken steps in that generation."""

    def has_steps():
        now = status()
        ranks = now.get("ranks", ()) if now.get("generation") == generation else ()
        is_training = len(ranks) == 2 and all(rank["step"] for rank in ranks)
        return now if is_training and now["state"] == "running" else None

    return run.while_running(has_steps)


def slow_rank_is_named(run):
    run.order("slow")
    assert run.while_running(lambda: finding("slow_rank"))["ranks"] == [1]
    run.while_running(lambda: "nvres: slow rank: rank 1" in run.output)
    run.withdraw("slow")


def hang_is_explained(run):
    run.order("hang")
    hang = run.while_running(lambda: finding("hang"))
    assert (hang["ranks"], hang["reason"]) == ([1], "absent")
    source = (JOBS / "trouble.py").read_text().splitlines()
    assert hang["location"]["file"] == str(JOBS / "trouble.py")
    assert "<- hangs here" in "".join(source[hang["location"]["line"] - 1 :][:2])
    run.while_running(lambda: "nvres: hang" in run.output)
    run.withdraw("hang")
    run.while_running(lambda: not finding("hang"))


def has_all_sections(run):
    """For a job that evaluates and saves every few steps."""
    seen, wanted = set(), {"forward", "backward", "optimizer", "evaluation", "checkpoint"}

    def has_seen_all():
        for rank in status()["ranks"]:
            seen.update(section["name"] for section in rank["sections"] or ())
        return seen >= wanted

    run.while_running(has_seen_all)


def steps_were_counted_once(run, folder):
    """The job's own count, the one that is shown, and how many steps the ranks have timed."""
    steps = said(folder, "steps")[0]["steps"]
    assert final_status(run)["step"] == steps
    assert {each["timed"] for each in said(folder, "timed")} == {steps}
    assert " is off on " not in run.output
    assert "not monitored" not in run.output


def kill(rank):
    os.kill(status()["ranks"][rank]["pid"], signal.SIGKILL)


def goes_through_all(run, *, takes_orders=True):
    """The job must allow one restart. Returns its last status."""
    first = trains(run)
    slow_rank_is_named(run)
    hang_is_explained(run)
    kill(1)
    [restart] = trains(run, generation=1)["restarts"]
    assert (restart["cause"], restart["ranks"], restart["how"]) == ("died", [1], "all_processes")
    code, _, error = nvres("restart", "--yes")
    if takes_orders:
        assert code == 0, error
        assert trains(run, generation=2)["restarts"][-1]["cause"] == "operator"
    else:
        assert code != 0
        assert "Ray Train restarts its own workers" in error
    run.order("finish")
    assert run.wait() == 0
    assert " is off on " not in run.output
    last = final_status(run)
    assert (last["state"], last["run"]) == ("finished", first["run"])
    return last


def weights(folder):
    return {each["rank"]: each["weights"] for each in said(folder, "weights")}


def assert_nothing_lost(run, folder, starts, expected):
    assert sorted({each["start"] for each in said(folder, "start")}) == starts
    assert [each["steps_lost"] for each in final_status(run)["restarts"]] == [0] * (len(starts) - 1)
    assert weights(folder) == expected
    assert "undisturbed run" not in run.output
    assert " is off on " not in run.output
    assert not list(folder.rglob("nvres-progress"))
