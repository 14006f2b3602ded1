"""`nvres exec` around commands that are not training jobs, or that it cannot watch."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.cli import status

EXEC = ("nvres", "exec", "--")
COUNTS_SIGNALS = """
import signal, sys, time
got = []
for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), lambda n, _: got.append(signal.Signals(n).name))
print("ready", flush=True)
told = 0
while "SIGUSR2" not in got:
    time.sleep(0.01)
    if len(got) > told:
        print("got", (told := len(got)), flush=True)
print(*got)
sys.exit(7)
"""
ALONE = """
import sys, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("trained")
sys.stdin.read()
"""


def test_input_output_descriptors_and_the_exit_code_pass_through(command, tmp_path):
    (tmp_path / "in").write_text("input\n")
    script = "cat; echo error >&2; echo more >&$1; exit 3"
    with (tmp_path / "in").open() as given, (tmp_path / "more").open("w") as more:
        words = ("bash", "-c", script, "bash", more.fileno())
        run = command(*EXEC, *words, stdin=given, pass_fds=[more.fileno()])
    assert (run.wait(), run.output) == (3, "input\nerror\n")
    assert (tmp_path / "more").read_text() == "more\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGPIPE])
def test_it_dies_of_the_signal_that_the_command_died_of(command, number):
    run = command(*EXEC, "sh", "-c", f"kill -{number} $$", preexec_fn=_heed_sigint)
    assert run.wait() == -number


def test_each_signal_arrives_once_whether_sent_to_it_or_to_its_group(command):
    run = command(*EXEC, "python", "-c", COUNTS_SIGNALS, preexec_fn=_heed_sigint)
    run.until(lambda: "ready" in run.output)
    sends = [(os.killpg, "SIGINT"), (os.kill, "SIGTERM"), (os.kill, "SIGUSR1")]
    for count, (send, name) in enumerate(sends, 1):
        send(run.process.pid, getattr(signal, name))
        run.until(lambda n=count: f"got {n}" in run.output)
    run.process.send_signal(signal.SIGUSR2)
    assert run.wait() == 7
    assert run.output.endswith("SIGINT SIGTERM SIGUSR1 SIGUSR2\n")


def _heed_sigint():
    """Tests that a script has started with `&` inherit it as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_killing_it_kills_the_command(command):
    run = command(*EXEC, "sh", "-c", "echo $$; exec sleep 600")
    child = psutil.Process(int(run.until(lambda: run.output)))
    run.process.kill()
    run.until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--", "no-such-program"], 127, "cannot run no-such-program: No such file"),
        (["--", "./train.py"], 126, "for a script, put `python` before it"),
        (["--max-restarts", "-1", "--", "true"], 2, "--max-restarts must be 0 or more"),
        (["--nproc-per-node=2", "--", "true"], 2, "unrecognized arguments: --nproc-per-node"),
        (["--keep-progress", "--"], 2, "give a command"),
    ],
)
def test_bad_command_lines(command, tmp_path, words, code, message):
    (tmp_path / "train.py").touch()
    run = command("nvres", "exec", *words)
    assert run.wait() == code
    assert message in run.output


def test_a_helper_loads_nothing_more_and_the_users_sitecustomize_runs(command, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("IS_OWN = True")
    script = (
        "import sys; print((sys.modules['sitecustomize'].IS_OWN, sys.path, sorted(sys.modules)))"
    )
    env = {"PYTHONPATH": str(tmp_path / "own")}
    plain, under = (command(*first, "python", "-c", script, env=env) for first in ((), EXEC))
    assert (plain.wait(), under.wait()) == (0, 0)
    assert under.output == plain.output
    assert under.output.startswith("(True")


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["python", "-I", "-c", ALONE], "has Python's -I"),
        (["env", "PYTHONPATH=.", "python", "-c", ALONE], "PYTHONPATH was replaced"),
        (["bare/bin/python", "-c", ALONE], "No module named 'nvres'"),
    ],
    ids=["isolated", "path replaced", "no nvres"],
)
def test_one_line_says_why_it_cannot_attach(command, tmp_path, words, why):
    venv.create(tmp_path / "bare", symlinks=True)
    [packages] = tmp_path.glob("bare/lib/*/site-packages")
    for path in Path(torch.__file__).parents[1].iterdir():
        if "nvres" not in path.name:
            (packages / path.name).symlink_to(path)
    run = command(*EXEC, *words, stdin=subprocess.PIPE)
    run.while_running(lambda: "nvres:" in run.output and "trained" in run.output)
    assert status() == {}
    run.process.stdin.close()
    assert run.wait() == 0
    [line] = [line for line in run.output.splitlines() if line != "trained"]
    assert line.startswith("nvres: the command runs without nvres: ")
    assert why in line


def test_disabled_it_becomes_the_command(command):
    script = "import json, os; print(json.dumps([os.getpid(), 'NVRES_EXEC' in os.environ]))"
    run = command(*EXEC, sys.executable, "-c", script, env={"NVRES_DISABLE": "1"})
    assert run.wait() == 0
    assert json.loads(run.output) == [run.process.pid, False]
