import pytest

from nvres.link import faults, identity
from nvres.link.outbox import Outbox
from nvres.wire.errors import UsageError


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
