"""A real job that goes back says so everywhere, with the exact number."""

import json
import re

from tests.support.cli import final_status, nvres

_NUMBERED = """
import os, signal, nvres
from pathlib import Path
from nvres.inprocess import CallWrapper, Wrapper
from tests.support.jobs import idle, say

def train(generation, first, last):
    for number in range(first, last + 1):
        nvres.step(number=number)
    say(trained=generation)
"""


def lost_events():
    events = map(json.loads, nvres("events", "--json")[1].splitlines())
    return [(each["generation"], each["steps_lost"]) for each in events if each["kind"] == "lost"]


def test_new_processes_know_the_last_step_of_one_that_was_killed(nvres_run):
    script = """
generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
train(generation, *[(1, 17), (11, 25), (1, 2)][generation])
if generation == 0:
    os.kill(os.getpid(), signal.SIGKILL)
elif generation == 1:
    idle()
"""
    run = nvres_run(_NUMBERED + script, "--max-restarts=1")
    run.until(lambda: len(run.said("trained")) == 2)
    code, out, _ = nvres("restart", "--yes")
    assert code == 0 and "It went back to step 0, and lost 25 steps: " in out
    assert run.wait() == 0
    assert re.findall(r"nvres: went back to step (\d+), and lost (\d+) steps", run.output) == [
        ("10", "7"),
        ("0", "25"),
    ]
    restarts = final_status(run)["restarts"]
    assert [(each["step"], each["steps_lost"]) for each in restarts] == [(17, 7), (25, 25)]
    assert lost_events() == [(1, 7), (2, 25)]
    run.until(lambda: json.loads(nvres("report", "--json")[1])["repeated_steps"] == 32)


def test_without_a_launcher_rank_0_tells_of_each_restart_and_each_loss(start_job):
    script = """
@Wrapper()
def main(call: CallWrapper):
    train(call.iteration, *[(1, 17), (18, 20), (11, 11)][call.iteration])
    if call.iteration < 2:
        idle()

main()
"""
    job = start_job(_NUMBERED + script, ranks=2)
    job.until(lambda: len(job.said("trained")) == 2)
    assert nvres("restart", "--yes")[1].endswith("It went on from step 17, and lost no steps.\n")
    job.until(lambda: len(job.said("trained")) == 4)
    answer = json.loads(nvres("restart", "--yes", "--json")[1])
    assert (answer["generation"], answer["resumed_step"], answer["steps_lost"]) == (2, 10, 10)
    assert job.wait() == [0, 0]
    said = re.findall(r"nvres: (restarted|went) (.*?):", job.output)
    assert [words for _, words in said] == [
        "in place for generation 1",
        "in place for generation 2",
        "back to step 10, and lost 10 steps",
    ]
