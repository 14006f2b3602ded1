"""Faults at random moments leave the weights of an uninterrupted run."""

import itertools
import json
import random

import pytest
import torch

from tests.sdk.training.helpers import SCRIPTS

STEPS = 110
KINDS = ("exception", "operator", "kill")
PLACES = ("forward", "backward", "optimizer", "save")


def plan(seed, count):
    """Every kind in every place, then others at random. Rank 0 is among those killed."""
    chance = random.Random(seed)
    pairs = list(itertools.product(KINDS, PLACES))
    pairs += chance.choices(pairs, k=count - len(pairs))
    chance.shuffle(pairs)
    steps = sorted(chance.sample(range(1, STEPS - 40), count))
    ranks = {kind: itertools.cycle(chance.sample(range(4), 4)) for kind in KINDS}
    return [(*pair, next(ranks[pair[0]]), step) for pair, step in zip(pairs, steps, strict=True)]


@pytest.mark.parametrize(
    ("count", "variant", "tolerance"),
    [
        (20, {"fixed_buckets": True, "outliving": False}, 0),
        (12, {"fixed_buckets": False, "outliving": True}, 1e-5),
    ],
    ids=["made anew, buckets fixed", "made once, buckets rebuilt"],
)
def test_faults_change_no_weight(start_job, nvres_run, tmp_path, count, variant, tolerance):
    def settings(folder, faults):
        return [json.dumps({"folder": str(tmp_path / folder), "faults": faults, **common})]

    common, script = {"steps": STEPS, **variant}, SCRIPTS / "under_fire.py"
    assert start_job(script, args=settings("calm", [])).wait() == [0] * 4
    faults = plan(seed=count, count=count)
    run = nvres_run(script, "--nproc-per-node=4", "--max-restarts=20", args=settings("hit", faults))
    assert run.wait(280) == 0

    expected, weights = (
        [torch.load(tmp_path / f"{folder}-rank{rank}.pt") for rank in range(4)]
        for folder in ("calm", "hit")
    )
    assert sorted(fault["fault"] for fault in run.said("fault")) == list(range(count))
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
    starts = run.said("source")
    assert max(start["generation"] for start in starts) == count
    assert {start["source"] for start in starts if start["generation"]} == {"memory", "peer"}
    for start in starts:
        own = [
            step["began"]
            for step in run.said("began")
            if step["pid"] == start["pid"] and step["generation"] < start["generation"]
        ]
        assert start["start"] >= max(own, default=0), "more than the interrupted step is repeated"
