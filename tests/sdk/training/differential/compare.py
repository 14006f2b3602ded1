"""Runs some seeds' loops both ways, and says how each came out."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.sdk.training.differential.plans import plan
from tests.support.zygote import search_path

RANK = Path(__file__).with_name("rank.py")
PATIENCE_SECONDS = 900


@dataclass
class Outcome:
    seed: int
    wrong: list
    """What differs from the plain script's, or was lost in silence."""
    faults: list
    sources: list
    """For each restart: "memory", "checkpoint" or "fresh"."""
    reasons: list
    """Those that nvres gave for going back."""
    is_guessed: bool
    """nvres said that a rank did not run the end of a step."""


def compare(folder, seeds, ranks):
    env = os.environ | {"PYTHONPATH": search_path(), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {
        "OMP_NUM_THREADS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore",
        "NVRES_HOME": str(folder / "home"),
        "WORLD_SIZE": str(ranks),
    }
    words = list(map(str, seeds))
    plain = [
        subprocess.Popen(
            [sys.executable, RANK, "plain", *words], cwd=folder, env=env | {"RANK": str(rank)}
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(PATIENCE_SECONDS) for process in plain] == [0] * ranks
    finally:
        for process in plain:
            process.kill()
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, "-m", "nvres.launch", *flags, "--max-restarts=1000", RANK, "nvres"]
    with (folder / "output").open("w") as log:
        job = subprocess.Popen([*command, *words], cwd=folder, env=env, stdout=log, stderr=log)
    try:
        code = job.wait(PATIENCE_SECONDS)
    finally:
        job.kill()
    output = (folder / "output").read_text()
    assert code == 0, f"{folder}:\n{output[-3000:]}"
    return [_judge(folder, seed, output) for seed in seeds]


def _judge(folder, seed, output):
    plain, ours = (_records(folder / f"{seed}.{mode}") for mode in ("plain", "nvres"))
    said = "".join(re.findall(rf"LOOP {seed}\n(.*?)(?=LOOP (?!{seed}\n)|\Z)", output, re.DOTALL))
    expected, found = _seen(plain), _seen(ours)
    wrong = [f"{key} differs" for key in expected if found.get(key) != expected[key]]
    starts = {each["run"]: each for each in ours if "source" in each}
    for run, start in list(starts.items())[1:]:
        began = {}
        for each in ours:
            if each.get("run") == run - 1 and "step" in each:
                began[each["rank"]] = each["step"]
        # The step before the last that all began may not have ended on all.
        is_loss = len(began) == len(expected.keys() & {(r, "result") for r in range(8)})
        is_loss = is_loss and start["start"] < min(began.values())
        if is_loss and not re.search(rf"went back to .*step {start['start']}, and lost", said):
            wrong.append(f"it went back to step {start['start']} in silence")
    faults = [(each["rank"], each["fault"], each["line"]) for each in ours if "fault" in each]
    if plan(seed).faults and not faults:
        wrong.append("no fault struck")
    sources = [start["source"].replace("peer", "memory") for start in list(starts.values())[1:]]
    reasons = re.findall(r"and lost .*? steps?: (.*)", said)
    return Outcome(seed, wrong, faults, sources, reasons, "did not run the end of step" in said)


def _records(path):
    return list(map(json.loads, path.read_text().splitlines()))


def _seen(records):
    """Each rank's batches, the last time that it took each, and the digest of its final state."""
    batches = {(each["rank"], each["step"]): each["batch"] for each in records if "batch" in each}
    return batches | {(r["rank"], "result"): r["result"] for r in records if "result" in r}
