import pytest

from nvres.link.outbox import Outbox
from nvres.rank import faults, identity
from nvres.wire.errors import UsageError
from tests.support.scripts import results, script


@pytest.fixture
def identify(monkeypatch):
    def under(**variables):
        monkeypatch.setattr("os.environ", variables)
        monkeypatch.setattr(identity.groups, "default_group", lambda: None)
        return identity.identify(last_resort=True)

    return under


def test_torchruns_variables_beat_slurms_which_beat_a_world_of_one(identify):
    slurm = {"SLURM_JOB_ID": "9", "SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}
    found = [identify(**slurm, RANK="5", WORLD_SIZE="8"), identify(**slurm), identify()]
    assert [(who.rank, who.world_size) for who in found] == [(5, 8), (3, 4), (0, 1)]
    assert [who.single_node for who in found] == [False, False, True]


def test_ranks_of_one_launch_share_a_key_that_no_other_launch_has(identify):
    def key(rank="0", port="29500", **more):
        return identify(
            RANK=rank, WORLD_SIZE="2", MASTER_ADDR="n1", MASTER_PORT=port, **more
        ).job_key

    assert key() == key(rank="1")
    assert len({key(), key(port="1"), key(SLURM_JOB_ID="9"), key(TORCHELASTIC_RUN_ID="x")}) == 4


MASTER = {"MASTER_ADDR": "n1", "MASTER_PORT": "29500"}
NAMED = {"NVRES_COLLECTOR": "n1:7411", "NVRES_JOB": "llama"}
HALF, ALL = {"SLURM_STEP_NUM_TASKS": "2"}, {"SLURM_STEP_NUM_TASKS": "4"}
HETEROGENEOUS = {"SLURM_HET_SIZE": "2", "SLURM_JOB_ID_HET_GROUP_0": "8"}


@pytest.fixture
def in_slurm_jobs(identify):
    """One rank of four in each of two Slurm jobs of one node."""

    def pair(variables):
        shared = {"WORLD_SIZE": "4", "SLURM_JOB_NUM_NODES": "1", **variables}
        return [identify(**shared, RANK=rank, SLURM_JOB_ID=job) for rank, job in ("08", "39")]

    return pair


@pytest.mark.parametrize(
    "variables",
    [
        MASTER,
        MASTER | HALF,
        MASTER | ALL | {"TORCHELASTIC_RUN_ID": "none"},
        MASTER | ALL | HETEROGENEOUS,
        ALL | HETEROGENEOUS,
        HALF | NAMED,
    ],
)
def test_several_slurm_jobs_can_be_one_job_on_several_nodes(in_slurm_jobs, variables):
    first, second = in_slurm_jobs(variables)
    assert first.job_key == second.job_key and not first.single_node


def test_slurm_jobs_that_each_hold_all_ranks_are_two_jobs(in_slurm_jobs, identify, monkeypatch):
    def are_apart(variables):
        first, second = in_slurm_jobs(variables)
        return first.job_key != second.job_key and first.single_node

    assert all(map(are_apart, [MASTER | ALL, ALL, ALL | NAMED, NAMED, HALF]))
    clusters = [in_slurm_jobs(MASTER | {"SLURM_CLUSTER_NAME": name})[0] for name in "ab"]
    assert clusters[0].job_key != clusters[1].job_key
    local = MASTER | {"MASTER_ADDR": "localhost"}
    assert not are_apart(local)
    monkeypatch.setattr(identity, "may_stand_alone", lambda: False)
    assert are_apart(local)


def test_ranks_of_two_slurm_jobs_restart_together(start_job):
    source = 'import os\nos.environ["SLURM_JOB_ID"] = os.environ["RANK"]\n'
    job = start_job(source + script("if at.is_(1): raise ValueError", "barrier_timeout=30"), 2)
    assert job.wait() == [0, 0]
    assert results(job) == {0: [1, 0, 2], 1: [1, 1, 2]}


def test_senseless_numbers_are_named(identify):
    with pytest.raises(UsageError, match="RANK='4' and WORLD_SIZE='4'"):
        identify(RANK="4", WORLD_SIZE="4")


def test_the_outbox_repeats_only_what_was_lost():
    outbox = Outbox()
    outbox.add("a")
    outbox.add("b")
    assert [(p.sequence, p.body) for p in outbox.due()] == [(1, "a"), (2, "b")]
    outbox.acknowledge(1)
    assert outbox.due() == []
    outbox.acknowledge(1)
    assert [(p.sequence, p.body) for p in outbox.due()] == [(2, "b")]


def test_only_a_collectives_error_is_secondary():
    closed = RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
    assert faults.describe(closed, 0).secondary
    assert not faults.describe(ConnectionResetError("Connection reset by peer"), 0).secondary
