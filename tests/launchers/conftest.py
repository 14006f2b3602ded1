"""Runs of the trainers' scripts, with --keep-progress and without nvres."""

import json

import pytest

from tests.launchers.rounds import weights
from tests.support.commands import job_environment


@pytest.fixture
def undisturbed(start_job, tmp_path):
    """The weights that each rank ends with, in processes that never load nvres."""

    def run(script, settings, ranks=2):
        (folder := tmp_path / "plain").mkdir()
        env = job_environment(folder) | {"TORCHELASTIC_RUN_ID": "plain"}
        env |= {"LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
        assert start_job(script, ranks, [json.dumps(settings)], env).wait() == [0] * ranks
        assert len(weights(folder)) == ranks
        return weights(folder)

    return run


@pytest.fixture
def under_faults(nvres_run, tmp_path):
    def run(script, settings, faults, *flags, ranks=2, every=1):
        env = job_environment(tmp_path) | {"FAULTS": faults, "NVRES_SNAPSHOT_EVERY": str(every)}
        flags += ("--keep-progress", f"--max-restarts={len(faults.split())}")
        launcher = nvres_run(
            script, f"--nproc-per-node={ranks}", *flags, args=[json.dumps(settings)], env=env
        )
        assert launcher.wait(250) == 0
        return launcher

    return run
