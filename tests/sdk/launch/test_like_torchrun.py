"""One script under torchrun and under nvres-run."""

import json
import re
import signal
import socket
import sys
import venv
from importlib.metadata import version

import pytest
from torch.distributed.run import get_args_parser

from tests.support.ports import free_port

PROBE = """
import json, os, signal, sys

def marker():
    pass

facts = {
    "rank": os.environ["RANK"],
    "argv": sys.argv,
    "environment": dict(os.environ),
    "first_path": sys.path[0],
    "main": [__name__, __file__, __spec__ and __spec__.name, __package__, sorted(globals())],
    "is_main": sys.modules["__main__"].marker is marker,
    "unbuffered": [sys.stdout.write_through, sys.stderr.write_through],
    "leads_session": os.getsid(0) == os.getpid(),
    "handlers": [str(signal.getsignal(n)) for n in (1, 2, 3, 10, 12, 15, 17)],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}
os.write(1, f"\\nSAID {json.dumps(facts)}\\n".encode())
"""
AWKWARD = ["--nnodes", "7", "--m", "--", "-h", "", "two words", "--no", "${local_rank}", "é\udcff"]
OURS = {
    "NVRES_COLLECTOR",
    "NVRES_JOB",
    "NVRES_WORKER",
    "NVRES_LENT_KEY",
    "NVRES_RANK_OWNER",
}
OURS |= {"TORCH_NCCL_ENABLE_TIMING", "TORCH_FR_BUFFER_SIZE"}
FLAGS = get_args_parser().format_help()
if "--signals-to-handle" not in FLAGS:
    OURS.add("TORCHELASTIC_SIGNALS_TO_HANDLE")
DIFFERENT = {"MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
NO_DNS_ANSWER = "[c10d] The hostname of the client socket cannot be retrieved"
"""Torch's store says this under either launcher."""


def if_known(flag):
    """Older torch has fewer."""
    return [flag] if flag.partition("=")[0] in FLAGS else []


def own_port():
    """Older torchrun takes 29500 otherwise, as do the tests that run beside this one."""
    return f"--master-port={free_port()}"


@pytest.fixture
def torchrun(nvres_run, tmp_path):
    entry = tmp_path / "torchrun.py"
    entry.write_text("from torch.distributed.run import main\nmain()\n")
    return lambda *words, **details: nvres_run(*words, **details, entry=entry)


def facts_of(run):
    assert run.wait() == 0
    found = sorted(run.said("rank"), key=lambda facts: facts["rank"])
    for facts in found:
        environment = facts["environment"]
        assert environment.keys() >= DIFFERENT
        if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
            del facts["handlers"][0]  # Under nohup, only nvres-run leaves it ignored.
        facts["environment"] = {k: v for k, v in environment.items() if k not in OURS | DIFFERENT}
    return found


@pytest.mark.parametrize(
    ("target", "ours"),
    [
        (["./code/probe.py"], []),
        (["./code/probe.py"], ["--no_warm_start"]),
        ([*if_known("--virtual-local-rank"), "-m", "code2.probe"], ["--no-watch"]),
        (["--no_python", sys.executable, "-u", "code/probe.py"], []),
    ],
    ids=["script", "cold", "module", "no-python"],
)
def test_workers_get_the_same_arguments_and_environment(
    torchrun, nvres_run, tmp_path, monkeypatch, target, ours
):
    for folder in ("code", "code2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "probe.py").write_text(PROBE)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    env = {"PET_NPROC_PER_NODE": "2", "PET_ROLE": "trainer", "CUDA_VISIBLE_DEVICES": "3,1"}
    flags = ["--rdzv_backend=c10d", "--rdzv-endpoint", "localhost:0", "--rdzv-id=same", *target]
    arguments = ["--lr", "3", "two words", "${local_rank}"]
    runs = [
        torchrun(None, *flags, args=arguments, env=env),
        nvres_run(None, *ours, *flags, args=arguments, env=env),
    ]
    expected, found = map(facts_of, runs)
    assert len(found) == 2 and found == expected
    others = [line for line in runs[1].output.splitlines() if line and line[:5] != "SAID "]
    printed = [line for line in others if NO_DNS_ANSWER not in line]
    assert printed == ["nvres: watch this job with: nvres-top"]


def test_nodes_of_other_sizes_and_roles_are_numbered_alike(torchrun, nvres_run):
    def job(start):
        common = ["--nnodes=3", own_port()]
        nodes = enumerate([("a", 1), ("b", 2), ("a", 1)])
        flags = [
            [f"--node-rank={n}", f"--role={r}", f"--nproc-per-node={k}"] for n, (r, k) in nodes
        ]
        runs = [start(PROBE, *common, *own) for own in flags]
        return [facts_of(run) for run in runs]

    assert job(nvres_run) == job(torchrun)


@pytest.mark.parametrize("flag", ["--pass-local-rank", "--pass_local_rank"])
def test_the_local_rank_is_passed_as_the_flag_is_spelled(nvres_run, flag):
    found = facts_of(nvres_run(PROBE, "--nproc-per-node=2", flag, args=["x"]))
    spelling = "--local_rank" if "_" in flag else "--local-rank"
    assert [facts["argv"][1:] for facts in found] == [[f"{spelling}={n}", "x"] for n in (0, 1)]


@pytest.mark.parametrize(
    ("flags", "env", "code", "text"),
    [
        (["--pass-local-rank", "--no-python"], {}, 2, "with --no-python, read LOCAL_RANK"),
        (["--hang-timeout=nan"], {}, 2, "not a positive number of seconds"),
        ([], {"PET_NODE_TIMEOUT": "0"}, 2, "not a positive number of seconds"),
        ([], {"PET_NO_WATCH": "yes"}, 1, "must be 0 or 1"),
        (["--nproc-per-node=0"], {}, 1, "--nproc-per-node must be from 1"),
        (["--signals-to-handle=TERM"], {}, 1, "name signals like SIGUSR1"),
        (["--rdzv-backend=other"], {}, 1, "'other' is not registered"),
        ([], {"NVRES_COLLECTOR": "nowhere"}, 1, "is not HOST:PORT"),
        ([], {"NVRES_KEY": "guess"}, 1, "holds no nvres key"),
    ],
)
def test_bad_input_is_refused_in_a_line(nvres_run, flags, env, code, text):
    run = nvres_run("print('started')", *flags, env=env)
    assert run.wait() == code
    assert text in run.output.splitlines()[-1]
    assert "Traceback" not in run.output and "started" not in run.output


def test_a_misspelt_script_uses_no_restart(nvres_run, tmp_path):
    run = nvres_run(None, "--max-restarts=3", "trian.py")
    assert run.wait() == 1
    [line] = run.output.splitlines()
    assert f"there is no {tmp_path}/trian.py" in line


def test_etcd_without_its_client_says_what_to_install(nvres_run, tmp_path):
    entry = tmp_path / "without_etcd.py"
    entry.write_text("import sys, nvres.launch.cli as cli\nsys.modules['etcd'] = None\ncli.main()")
    run = nvres_run("print('started')", "--rdzv-backend=etcd-v2", entry=entry)
    assert run.wait() == 1
    [line] = run.output.splitlines()
    assert "pip install python-etcd" in line


def test_version(nvres_run):
    run = nvres_run(None, "--version")
    assert (run.wait(), run.output) == (0, f"nvres {version('nvres')}\n")


def test_the_scripts_own_arguments_are_untouched(nvres_run):
    run = nvres_run(PROBE + "# --local_rank", "--standalone", "--pass-local-rank", args=AWKWARD)
    [facts] = facts_of(run)
    assert facts["argv"][1:] == ["--local_rank=0", *AWKWARD[:-2], "0", AWKWARD[-1]]


def test_logs_go_where_torchrun_puts_them(torchrun, nvres_run, tmp_path):
    # Not `print`, which writes a line in pieces: torch's tee takes each piece for a line.
    script = r"""
        import os, sys
        rank = os.environ["RANK"]
        sys.stdout.write(f"apple {rank}\npear {rank}\n")
        sys.stderr.write(f"error {rank}\n")
    """
    flags = ["--nproc-per-node=3", "-r", "2", "--tee=1", "--local-ranks-filter=0,2"]
    flags += if_known("--duplicate-stdout-filters=apple")
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[${role_name}/${rank}]"}

    def seen(start, name):
        run = start(script, own_port(), *flags, f"--log-dir={name}", env=env)
        assert run.wait() == 0
        [folder] = (tmp_path / name).iterdir()
        files = (path for path in folder.rglob("*") if path.is_file())
        logs = {str(p.relative_to(folder)): sorted(p.read_text().splitlines()) for p in files}
        return logs, sorted(re.findall(r".*(?:apple|pear|error) \d", run.output))

    logs, console = seen(nvres_run, "ours")
    assert (logs, console) == seen(torchrun, "theirs")
    assert logs["attempt_0/1/stderr.log"] == ["error 1"]
    assert console == [f"[default/{n}]{fruit} {n}" for n in (0, 2) for fruit in ("apple", "pear")]


def test_a_log_prefix_names_the_host(nvres_run):
    template = "${hostname}:${rank}: "
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": template}
    flags = if_known(f"--log-line-prefix-template={template}")
    run = nvres_run(r"import os; os.write(1, b'apple\n')", "--tee=1", *flags, env=env)
    assert run.wait() == 0
    assert f"{socket.gethostname()}:0: apple" in run.output


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["exit3.py"], 1, "rank 0 on {host}: exited with code 3"),
        (["absent.py"], 1, "can't open file"),
        (["--no-python", "absent"], 1, "cannot start absent"),
        (["--nnodes=3:1", "exit3.py"], 1, "--nnodes 3:1 is not N or MIN:MAX"),
        (["--nonsense", "exit3.py"], 2, "unrecognized arguments: --nonsense"),
    ],
)
def test_exit_codes_are_torchruns(torchrun, nvres_run, tmp_path, words, code, text):
    (tmp_path / "exit3.py").write_text("print('started')\nraise SystemExit(3)")
    theirs, ours = torchrun(None, own_port(), *words), nvres_run(None, *words)
    assert (ours.wait(), theirs.wait()) == (code, code)
    assert re.search(text.format(host=r"\S+"), ours.output)
    assert "Traceback" not in ours.output
    assert ours.output.count("started") <= 1, "--max-restarts is 0 by default"


def test_a_traceback_has_only_the_scripts_frames(nvres_run, tmp_path):
    error_file = tmp_path / "error.json"
    run = nvres_run("def f():\n    1 / 0\nf()\n", env={"TORCHELASTIC_ERROR_FILE": str(error_file)})
    assert run.wait() == 1
    in_worker_and_summary = [f"{tmp_path}/train.py"] * 4
    assert re.findall(r'File "(.*)"', run.output) == in_worker_and_summary
    assert "ZeroDivisionError" in json.loads(error_file.read_text())["message"]["message"]


def test_another_python_needs_no_nvres(nvres_run, tmp_path):
    venv.create(tmp_path / "bare")
    env = {"PYTHON_EXEC": str(tmp_path / "bare/bin/python")}
    run = nvres_run("import sys; print('prefix', sys.prefix)", env=env)
    assert run.wait() == 0
    assert f"prefix {tmp_path}/bare" in run.output and "cannot import nvres" in run.output


def test_disabled_it_is_torchrun(nvres_run, home):
    run = nvres_run(PROBE, own_port(), env={"NVRES_DISABLE": "1"})
    assert run.wait() == 0
    assert not OURS & run.said("rank")[0]["environment"].keys()
    assert not home.exists()
