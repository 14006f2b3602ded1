"""Faults of every kind at random moments leave the weights of an undisturbed run."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.gpu.scenarios import causes, digest, processes, weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SCRIPT = Path(__file__).with_name("under_fire.py")
RANKS = 3
STEP_SECONDS = 0.02
SAVE_EVERY = 10
KINDS = ("exception", "kill", "hang", "operator")
CAUSES = {"exception": "exception", "kill": "died", "hang": "hang", "operator": "operator"}
PLACES = ("start", "forward", "backward", "update", "end")
WRAPPER = {"soft_timeout": 2, "hard_timeout": 8, "termination_grace_time": 0.3}


def plan(seed, count):
    """A fifth of each kind, and a fifth, of all kinds in turn, inside `atomic()`."""
    chance, in_atomic = random.Random(seed), itertools.cycle(KINDS)
    faults = []
    for kind in [*KINDS, "in atomic"] * (count // 5):
        place = "atomic" if kind == "in atomic" else chance.choice(PLACES)
        kind = next(in_atomic) if kind == "in atomic" else kind
        delay = 0 if place == "atomic" else chance.uniform(0, STEP_SECONDS)
        # Mostly once the CPU is ahead, which it can't be in a run's first steps.
        steps = chance.choice((0, 1, 4, 4, 5, 5, 5, 6, 6, 7))
        faults.append((kind, chance.randrange(RANKS), place, steps, delay))
    chance.shuffle(faults)
    return faults


def checkpointed(folder):
    found = {}
    for path in folder.glob("step-*"):
        stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        names = [f"model.{layer}.{name}" for layer in (0, 2) for name in ("weight", "bias")]
        tensors = {name: torch.empty(stored[name].size) for name in names}
        dcp.load(tensors, checkpoint_id=path, no_dist=True)
        found[int(path.name.removeprefix("step-")) - 1] = {digest(tensors.values())}
    return found


@pytest.mark.parametrize("fused", [True, False], ids=["skipped on the device", "waited for"])
def test_ten_faults_change_no_weight(nvres_run, undisturbed, tmp_path, fused):
    come_through(nvres_run, undisturbed, tmp_path, 5 + fused, 10, fused=fused, undo=False)


def test_ten_faults_change_no_weight_with_undo(nvres_run, undisturbed, tmp_path):
    come_through(nvres_run, undisturbed, tmp_path, 7, 10, fused=False, undo=True)


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("seed", "undo"),
    [
        *(pytest.param(n, False, id=f"skipped, {n}") for n in (1, 2, 3)),
        pytest.param(4, True, id="undone"),
    ],
)
def test_fifty_faults_change_no_weight(nvres_run, undisturbed, tmp_path, seed, undo):
    come_through(nvres_run, undisturbed, tmp_path, seed, 50, fused=not undo, undo=undo)


def come_through(nvres_run, undisturbed, tmp_path, seed, count, *, fused, undo):
    faults, folder = plan(seed, count), tmp_path / "checkpoints"
    settings = {
        "faults": faults,
        "wrapper": WRAPPER,
        "steps": 10_000,
        "seconds": STEP_SECONDS,
        "lags": fused or undo,
        "fused": fused,
        "saves": list(range(SAVE_EVERY - 1, 10_000, SAVE_EVERY)),
        "cleans_up": bool(seed % 2),
        "resume": {"directory": str(folder), "every": 2 * SAVE_EVERY, "keep": 1000, "undo": undo},
    }
    flags = f"--nproc-per-node={RANKS}", f"--max-restarts={2 * count}"
    run = nvres_run(SCRIPT, *flags, args=[json.dumps(settings)])
    assert run.wait(800) == 0
    restarts, struck = causes(run), run.said("fault")
    assert [each["fault"] for each in struck] == list(range(count))

    [(last, finished)] = weights(run, "finished").items()
    expected = undisturbed(RANKS, last + 1, fused=fused)
    assert finished == expected[last]
    for kept in (weights(run, "saved"), checkpointed(folder)):
        assert len(kept) >= count // 10
        assert kept == {step: expected[step] for step in kept}

    assert restarts == [
        (CAUSES[kind], [] if kind == "operator" else [rank]) for kind, rank, *_ in faults
    ]
    ended = [rank for kind, rank, *_ in faults if kind in ("kill", "hang")]
    assert processes(run) == [1 + ended.count(rank) for rank in range(RANKS)]
    assert {start["source"] for start in run.said("source") if start["run"]} <= {"memory", "peer"}
    leads = [each["lead"] for each in struck]
    print(f"faults by the CPU's lead in steps: {dict(sorted(Counter(leads).items()))}")
    assert sum(lead >= 2 for lead in leads) >= count / 10 * (fused or undo)
